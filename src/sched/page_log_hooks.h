/* What the pool tells its page log. */
#pragma once

#include "pool.h"
#include "tpd/page_log.h"

typedef enum Use {
    USE_HELD,     /* by its first holder */
    USE_RELEASED, /* by its last */
    USE_SPARE,    /* likewise, and nobody is expected to ask for it */
} Use;

void page_log_published(PageLog *log, int group, int32_t number, const PrefixKey *key);
void page_log_withdrawn(PageLog *log, int group, int32_t number);
void page_log_used(PageLog *log, int group, int32_t number, Use use); /* a published one */
