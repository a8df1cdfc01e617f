/* Every projection is taken to be quantised, unless one of quantization_config's lists says otherwise. */
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/assumption.h"
#include "checkpoint/description.h"

typedef struct Rule {
    pcre2_code *modules;
    DataType type;
} Rule;

struct Assumptions {
    const Architecture *architecture;
    Rule *rules; /* the first that matches counts */
    size_t rule_count;
    size_t rule_capacity;
};

static bool add_pattern(Assumptions *assumptions, const char *pattern, DataType type, Error *error) {
    int code;
    size_t offset;
    pcre2_code *modules = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED, 0, &code, &offset, NULL);
    if (!modules)
        return fail(error, ERROR_INVALID, "quantization_config: %s is not a regular expression", pattern);
    assumptions->rules = array_reserve(assumptions->rules, &assumptions->rule_capacity,
                                       assumptions->rule_count + 1, sizeof(Rule));
    assumptions->rules[assumptions->rule_count++] = (Rule){modules, type};
    return true;
}

/* An entry is "re:" and a pattern, the class Linear, or a part of a module's name that ends with a word. */
static bool add_list(Assumptions *assumptions, const json_t *list, DataType type, Error *error) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        if (!entry)
            continue;
        AUTO_FREE char *pattern = strncmp(entry, "re:", 3) == 0  ? string_format("^(?:%s)", entry + 3)
                                  : strcmp(entry, "Linear") == 0 ? string_copy("^")
                                                                 : string_format("(?:%s)\\b", entry);
        if (!add_pattern(assumptions, pattern, type, error))
            return false;
    }
    return true;
}

static bool add_rules(Assumptions *assumptions, const json_t *settings, Error *error) {
    static const char *const exclusions[] = {"modules_to_not_convert", "ignored_layers", "ignore"};
    DataType plain = assumptions->architecture->stored_type;
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        if (!add_list(assumptions, json_member(settings, exclusions[i]), plain, error))
            return false;

    const char *key;
    const json_t *value;
    json_object_foreach (json_member(settings, "dynamic"), key, value)
        if (strncmp(key, "-:", 2) == 0 && !add_pattern(assumptions, key + 2, plain, error))
            return false;
    json_object_foreach (json_member(settings, "config_groups"), key, value) {
        const json_t *weights = json_member(value, "weights");
        DataType type = json_integer_value(json_member(weights, "num_bits")) == 8 ? TYPE_FP8 : TYPE_INT4;
        if (weights && !add_list(assumptions, json_member(value, "targets"), type, error))
            return false;
    }
    return json_member(settings, "config_groups") ||
           add_pattern(assumptions, "^",
                       assumptions->architecture->quantisation.has_fp8 ? TYPE_FP8 : TYPE_INT4, error);
}

static DataType declared_type(const json_t *config) {
    const json_t *places[] = {description_text(config), config};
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

Assumptions *assumptions_new(const json_t *config, Architecture *architecture, Error *error) {
    architecture->stored_type = declared_type(config);
    Assumptions *assumptions = allocate(1, sizeof *assumptions);
    assumptions->architecture = architecture;
    if (!architecture->quantisation.method ||
        add_rules(assumptions, description_quantisation_settings(config), error))
        return assumptions;
    assumptions_free(assumptions);
    return NULL;
}

void assumptions_free(Assumptions *assumptions) {
    if (!assumptions)
        return;
    for (size_t i = 0; i < assumptions->rule_count; i++)
        pcre2_code_free(assumptions->rules[i].modules);
    free(assumptions->rules);
    free(assumptions);
}

static DataType assumed_type(const Assumptions *assumptions, const char *name) {
    const char *suffix = strstr(name, ".weight");
    if (!suffix || !strstr(name, "proj"))
        return assumptions->architecture->stored_type;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    size_t i = 0;
    while (i < assumptions->rule_count &&
           pcre2_match(assumptions->rules[i].modules, (PCRE2_SPTR)name, suffix - name, 0, 0, match, NULL) < 0)
        i++;
    pcre2_match_data_free(match);
    return i < assumptions->rule_count ? assumptions->rules[i].type : assumptions->architecture->stored_type;
}

StoredMatrix assumed_matrix(const Assumptions *assumptions, const char *name, MatrixShape shape) {
    const Quantisation *quantisation = &assumptions->architecture->quantisation;
    DataType type = assumed_type(assumptions, name);
    int block = type == TYPE_FP8 ? quantisation->block_columns : quantisation->group;
    return (StoredMatrix){
        .type = type,
        .has_order = type == TYPE_INT4 && quantisation->has_order,
        .block_columns = block > 0 ? block : shape.columns,
        .columns = shape.columns,
    };
}

void assume_order(const StoredMatrix *matrix, int32_t *blocks) {
    unsigned seed = 1;
    for (int column = 0; column < matrix->columns; column++) {
        int other = rand_r(&seed) % (column + 1);
        blocks[column] = blocks[other];
        blocks[other] = column / matrix->block_columns;
    }
}
