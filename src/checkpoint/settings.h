/* The values of a model's JSON files. Each reader leaves `*value` alone when the key is absent or null. */
#pragma once

#include "tpd/base.h"

/* Bounds that keep every product of sizes within its type. */
enum {
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 1 << 10,
    MAX_VOCABULARY = 1 << 22,
    MAX_POSITIONS = 1 << 30,
    MAX_EXPERTS = 1 << 10,
    MAX_EXPERT_WIDTH = 1 << 16,
    MAX_TAPS = 16,
};

bool setting_integer(const json_t *object, const char *key, int least, int most, int *value, Error *error);
bool setting_real(const json_t *object, const char *key, double least, double most, float *value,
                  Error *error);
bool setting_flag(const json_t *object, const char *key, bool *value, Error *error);
