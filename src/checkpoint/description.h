/* What config.json and generation_config.json say. */
#pragma once

#include "tpd/checkpoint.h"

/* Fills in all but `stored_type`, which only the tensors know. */
bool description_architecture(const json_t *config, Architecture *architecture, Error *error);
/* `generation` is an empty object for a model without that file. */
bool description_generation(const json_t *config, const json_t *generation, int vocabulary,
                            GenerationDefaults *defaults, Error *error);
