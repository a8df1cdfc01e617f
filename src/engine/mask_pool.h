/* The threads that run constraints, so that a slow grammar holds up only its own sequence. */
#pragma once

#include "engine/doorbell.h"
#include "tpd/sched.h"

typedef struct MaskPool MaskPool;

/* `ready` rings whenever a mask is. */
MaskPool *mask_pool_new(int vocabulary, Doorbell *ready, Error *error);
void mask_pool_free(MaskPool *pool); /* once every Masker is closed */
/* For one thread at a time. */
MaskMaker *mask_pool_maker(MaskPool *pool);
