/* Every projection is taken to be quantised, unless one of quantization_config's lists says otherwise. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/hf_config.h"
#include "checkpoint/implied_tensors.h"

typedef struct Rule {
    pcre2_code *modules;
    DataType type;
} Rule;

struct ImpliedTensors {
    const Architecture *architecture;
    Rule *rules; /* the first that matches counts */
    size_t rule_count;
    size_t rule_capacity;
};

static bool add_pattern(ImpliedTensors *implied, const char *pattern, DataType type, Error *error) {
    int code;
    size_t offset;
    pcre2_code *modules = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &code, &offset, NULL);
    if (!modules)
        return fail(error, ERROR_INVALID, "quantization_config: %s is not a regular expression", pattern);
    implied->rules =
        array_reserve(implied->rules, &implied->rule_capacity, implied->rule_count + 1, sizeof(Rule));
    implied->rules[implied->rule_count++] = (Rule){modules, type};
    return true;
}

/* An entry is "re:" and a pattern, the class Linear, or a part of a module's name that ends with a word. */
static bool add_list(ImpliedTensors *implied, const json_t *list, DataType type, Error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        if (!entry)
            continue;
        AUTO_FREE char *pattern = strncmp(entry, "re:", 3) == 0  ? string_format("^(?:%s)", entry + 3)
                                  : strcmp(entry, "Linear") == 0 ? string_copy("^")
                                                                 : string_format("(?:%s)\\b", entry);
        if (!add_pattern(implied, pattern, type, error))
            return false;
    }
    return true;
}

static bool add_rules(ImpliedTensors *implied, const json_t *settings, Error *error) {
    static const char *const exclusions[] = {"modules_to_not_convert", "ignored_layers", "ignore"};
    DataType plain = implied->architecture->stored_type;
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        if (!add_list(implied, json_member(settings, exclusions[i]), plain, error))
            return false;

    const char *key;
    const json_t *value;
    json_object_foreach (json_member(settings, "dynamic"), key, value)
        if (strncmp(key, "-:", 2) == 0 && !add_pattern(implied, key + 2, plain, error))
            return false;
    json_object_foreach (json_member(settings, "config_groups"), key, value) {
        const json_t *weights = json_member(value, "weights");
        DataType type = json_integer_value(json_member(weights, "num_bits")) == 8 ? TYPE_FP8 : TYPE_INT4;
        if (weights && !add_list(implied, json_member(value, "targets"), type, error))
            return false;
    }
    return json_member(settings, "config_groups") ||
           add_pattern(implied, "^",
                       implied->architecture->quantisation.types >> TYPE_FP8 & 1 ? TYPE_FP8 : TYPE_INT4,
                       error);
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
    if (!architecture->quantisation.method ||
        add_rules(implied, hf_config_quantisation_settings(config), error))
        return implied;
    implied_tensors_free(implied);
    return NULL;
}

void implied_tensors_free(ImpliedTensors *implied) {
    if (!implied)
        return;
    for (size_t i = 0; i < implied->rule_count; i++)
        pcre2_code_free(implied->rules[i].modules);
    free(implied->rules);
    free(implied);
}

static DataType implied_type(const ImpliedTensors *implied, const char *name) {
    const char *suffix = strstr(name, ".weight");
    if (!suffix || !strstr(name, "proj"))
        return implied->architecture->stored_type;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    size_t i = 0;
    while (i < implied->rule_count &&
           pcre2_match(implied->rules[i].modules, (PCRE2_SPTR)name, suffix - name, 0, 0, match, NULL) < 0)
        i++;
    pcre2_match_data_free(match);
    return i < implied->rule_count ? implied->rules[i].type : implied->architecture->stored_type;
}

StoredMatrix implied_matrix(const ImpliedTensors *implied, const char *name, MatrixShape shape) {
    const Quantisation *quantisation = &implied->architecture->quantisation;
    DataType type = implied_type(implied, name);
    int block = type == TYPE_FP8 ? quantisation->block_columns : quantisation->schemes[0].group;
    return (StoredMatrix){
        .type = type,
        .has_order = type == TYPE_INT4 && quantisation->has_order,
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
