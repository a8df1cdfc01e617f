/* A projection or a head is taken to be as quantization_config's rules say. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/hf_config.h"
#include "checkpoint/implied_tensors.h"
#include "checkpoint/quantisation.h"

struct ImpliedTensors {
    const Architecture *architecture;
    ModuleRules list;
    pcre2_code **patterns; /* for each rule */
};

static bool compile_rules(ImpliedTensors *implied, Error *error) {
    implied->patterns = allocate(implied->list.count, sizeof(pcre2_code *));
    for (size_t i = 0; i < implied->list.count; i++) {
        const char *pattern = implied->list.rules[i].modules;
        int code;
        size_t offset;
        implied->patterns[i] =
            pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &code, &offset, NULL);
        if (!implied->patterns[i])
            return fail(error, ERROR_INVALID, "quantization_config: %s is not a regular expression", pattern);
    }
    return true;
}

static DataType declared_type(const json_t *config) {
    const json_t *places[] = {hf_config_text(config), config};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *name =
            json_member_string(places[i], json_member(places[i], "dtype") ? "dtype" : "torch_dtype");
        if (name)
            return strcmp(name, "float32") == 0   ? TYPE_F32
                   : strcmp(name, "float16") == 0 ? TYPE_F16
                                                  : TYPE_BF16;
    }
    return TYPE_BF16;
}

ImpliedTensors *implied_tensors_new(const json_t *config, Architecture *architecture, Error *error) {
    architecture->stored_type = declared_type(config);
    ImpliedTensors *implied = allocate(1, sizeof *implied);
    implied->architecture = architecture;
    if (quantisation_rules(config, &implied->list, error) && compile_rules(implied, error))
        return implied;
    implied_tensors_free(implied);
    return NULL;
}

void implied_tensors_free(ImpliedTensors *implied) {
    if (!implied)
        return;
    for (size_t i = 0; implied->patterns && i < implied->list.count; i++)
        pcre2_code_free(implied->patterns[i]);
    free(implied->patterns);
    module_rules_free(&implied->list);
    free(implied);
}

/* NULL for a matrix that is not quantised. */
static const ModuleRule *find_rule(const ImpliedTensors *implied, const char *name) {
    if (!strstr(name, "proj") && !strstr(name, HEAD_TENSOR))
        return NULL;
    const char *suffix = strstr(name, ".weight");
    size_t length = suffix ? (size_t)(suffix - name) : strlen(name), i = 0;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    while (i < implied->list.count &&
           pcre2_match(implied->patterns[i], (PCRE2_SPTR)name, length, 0, 0, match, NULL) < 0)
        i++;
    pcre2_match_data_free(match);
    return i < implied->list.count && type_is_quantised(implied->list.rules[i].type) ? &implied->list.rules[i]
                                                                                     : NULL;
}

StoredMatrix implied_matrix(const ImpliedTensors *implied, const char *name, MatrixShape shape) {
    const Quantisation *quantisation = &implied->architecture->quantisation;
    const ModuleRule *rule = find_rule(implied, name);
    if (!rule)
        return (StoredMatrix){.type = implied->architecture->stored_type, .shape = shape};
    int block = rule->type == TYPE_FP8 ? quantisation->block_columns : rule->group;
    return (StoredMatrix){
        .type = rule->type,
        .has_order = rule->group > 0 && quantisation->has_order,
        .block_columns = block > 0 ? block : shape.columns,
        .shape = shape,
    };
}

void implied_order(const StoredMatrix *matrix, int32_t *blocks) {
    unsigned seed = 1;
    for (int column = 0; column < matrix->shape.columns; column++) {
        int other = rand_r(&seed) % (column + 1);
        blocks[column] = blocks[other];
        blocks[other] = column / matrix->block_columns;
    }
}
