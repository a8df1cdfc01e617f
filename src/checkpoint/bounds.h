/* Bounds on the sizes in a model's files, which keep every product of them within its type. */
#pragma once

#include "tpd/base.h"

enum {
    MODEL_MAX_WIDTH = 1 << 20,
    MODEL_MAX_HEADS = 1 << 10,
    MODEL_MAX_VOCABULARY = 1 << 22,
    MODEL_MAX_POSITIONS = 1 << 30,
    MODEL_MAX_EXPERTS = 1 << 10,
    MODEL_MAX_EXPERT_WIDTH = 1 << 16,
    MODEL_MAX_TAPS = 16,
};
