#include "engine/start/arithmetic.h"

#include <xxhash.h>

uint64_t arithmetic_of(const Device *device) {
    static const char build[] = "arithmetic " TPD_ARITHMETIC " by " __VERSION__;
    return XXH3_64bits_withSeed(build, sizeof build, device->arithmetic);
}
