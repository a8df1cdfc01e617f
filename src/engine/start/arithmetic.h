/* When two processes have the same arithmetic, so that one may go on from what the other has computed.
 *
 * They have if these are equal, besides the model and the number of ranks:
 *   - the text of every source that computes or lays out the cache, as arithmetic.mk lists them;
 *   - the compiler, and the flags that it was given;
 *   - Device.arithmetic, which covers what is chosen only at run time.
 *
 * Nobody has to remember to raise a version. A change to a comment in those sources counts as a change of the
 * arithmetic, which costs one prefill; a change to any other source keeps the cache. */
#pragma once

#include "tpd/device.h"

uint64_t arithmetic_of(const Device *device);
