/* What config.json and generation_config.json say. */
#pragma once

#include "tpd/checkpoint.h"

/* The settings of the language model: text_config, or else all. */
const json_t *description_text(const json_t *config);
const json_t *description_quantisation_settings(const json_t *config); /* or NULL */

/* Fills in all but `stored_type`, which only the tensors know. */
bool description_architecture(const json_t *config, Architecture *architecture, Error *error);
/* `generation` is an empty object for a model without that file. */
bool description_generation(const json_t *config, const json_t *generation, int vocabulary,
                            GenerationDefaults *defaults, Error *error);

/* Parts of description_architecture(). RoPE turns `usual_share` of a head; a family where that is 1 has no
 * other choice. */
bool description_rope(const json_t *config, double usual_share, Architecture *model, Error *error);
bool description_quantisation(const json_t *config, Quantisation *quantisation, Error *error);
