/* What the pool tells its page log. */
#pragma once

#include "pool.h"
#include "tpd/page_log.h"

void page_log_published(PageLog *log, int group, int32_t number, const PrefixKey *key);
void page_log_withdrawn(PageLog *log, int group, int32_t number);
/* A published unit has got its first holder, or has lost its last. */
void page_log_used(PageLog *log, int group, int32_t number, bool is_held);
