/* What quantization_config says of each module. Only a plan without weights needs that: where there are
 * tensors, they decide. */
#pragma once

#include "tpd/checkpoint.h"

typedef struct ModuleRule {
    char *modules; /* a regular expression, found anywhere in the module's name */
    DataType type; /* one that is not quantised stands for the checkpoint's usual type */
    int group;     /* of integers */
} ModuleRule;

/* The first that matches counts. A module that none matches is not quantised. */
typedef struct ModuleRules {
    ModuleRule *rules;
    size_t count;
    size_t capacity;
    bool names_leaves; /* in the lists, a module's name does not cover the modules within it */
} ModuleRules;

bool quantisation_rules(const json_t *config, ModuleRules *rules, Error *error);
void module_rules_free(ModuleRules *rules);

/* ModelOpt declares its quantisation in a file of its own. Older versions put none of it into config.json. */
#define MODELOPT_FILE "hf_quant_config.json"
bool quantisation_is_modelopt_or_absent(const json_t *config);
/* Makes what that file says the quantization_config of `config`. */
bool quantisation_adopt(json_t *config, const json_t *modelopt_file, Error *error);

static inline bool quantisation_has(const Quantisation *quantisation, DataType type) {
    return quantisation->types >> type & 1;
}
