/* Drafters with weights, as config.json describes them. Each appends its layers to the model's. */
#pragma once

#include "tpd/checkpoint.h"

/* Whether the configuration declares a head for multi-token prediction that tpd can run. */
bool drafter_has_mtp(const json_t *config, const Architecture *model);
void drafter_add_mtp(Architecture *model);

bool drafter_is_declared(const json_t *config); /* that of a DFlash folder */
/* Reads a DFlash folder's configuration into a model of its own. */
bool drafter_read_dflash(const json_t *config, Architecture *drafter, Error *error);
/* Fails, and changes nothing, if that was trained for a model of another shape. */
bool drafter_add_dflash(Architecture *model, const Architecture *drafter, Error *error);
