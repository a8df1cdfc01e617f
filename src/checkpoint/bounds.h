/* Bounds on the sizes in a model's files, which keep every product of them within its type. */
#pragma once

#include "tpd/base.h"

enum {
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 1 << 10,
    MAX_VOCABULARY = 1 << 22,
    MAX_POSITIONS = 1 << 30,
    MAX_EXPERTS = 1 << 10,
    MAX_EXPERT_WIDTH = 1 << 16,
    MAX_TAPS = 16,
};
