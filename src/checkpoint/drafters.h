/* Drafters with weights, as config.json describes them. Each appends its layers to the model's. */
#pragma once

#include "tpd/checkpoint.h"

/* Whether the configuration declares a head for multi-token prediction that tpd can run. */
bool drafter_has_mtp(const json_t *config, const Architecture *model);
void drafter_add_mtp(Architecture *model);

bool drafter_is_declared(const json_t *config); /* that of a DFlash folder, or of an assistant's */
/* Reads such a configuration into a model of its own. */
bool drafter_read(const json_t *config, Architecture *drafter, Error *error);
/* Fails, and changes nothing, if that was trained for a model of another shape. */
bool drafter_add(Architecture *model, const Architecture *drafter, Error *error);
bool drafter_check_same(const char *key, int drafter, int model, Error *error);

/* ---- assistant.c: the parts of those that are Gemma 4's */

bool assistant_is_declared(const json_t *config);
bool assistant_read(const json_t *config, Architecture *drafter, Error *error);
bool assistant_check_fit(const Architecture *model, const Architecture *drafter, Error *error);
