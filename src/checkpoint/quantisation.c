/* Reads quantization_config: which types a checkpoint's matrices may have, and which modules have them. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/quantisation.h"

#define PROJECTIONS "proj" /* what a method quantises unless it says otherwise */
#define HEAD "^lm_head$"

enum {
    SCALE_MULTIPLE = 32, /* of the columns that share a scale */
    USUAL_GROUP = 128,
};

/* How some of the matrices are stored. */
typedef IntegerScheme Scheme;
static const Scheme unquantised = {TYPE_BF16, 0};

/* The first of two spellings that is there. */
static const char *either_key(const json_t *object, const char *key, const char *other) {
    return json_member(object, key) || !json_member(object, other) ? key : other;
}

static const char *text_or(const json_t *object, const char *key, const char *otherwise) {
    const char *text = json_member_string(object, key);
    return text ? text : otherwise;
}

static json_int_t integer_or(const json_t *object, const char *key, json_int_t otherwise) {
    return json_is_integer(json_member(object, key)) ? json_integer_value(json_member(object, key))
                                                     : otherwise;
}

static bool is(const char *text, const char *other) {
    return strcasecmp(text, other) == 0;
}

/* ---- Rules */

static void add_rule(ModuleRules *rules, const char *modules, Scheme scheme) {
    rules->rules = array_reserve(rules->rules, &rules->capacity, rules->count + 1, sizeof(ModuleRule));
    rules->rules[rules->count++] = (ModuleRule){string_copy(modules), scheme.type, scheme.group};
}

/* An entry is "re:" and a pattern, the class Linear, or a part of a module's name that ends with a word. In
 * the last, libraries differ on whether "*" or ".*" stands for anything, so both do. */
static void add_entry(ModuleRules *rules, const char *entry, Scheme scheme) {
    AUTO_BUFFER pattern = {0};
    if (strncmp(entry, "re:", 3) == 0) {
        buffer_printf(&pattern, "^(?:%s)", entry + 3);
    } else if (strcmp(entry, "Linear") != 0) {
        buffer_append_string(&pattern, "(?:");
        for (const char *at = entry; *at; at++)
            buffer_printf(&pattern, "%s%c", *at == '*' && (at == entry || at[-1] != '.') ? "." : "", *at);
        buffer_append_string(&pattern, rules->names_leaves ? ")$" : ")(?:\\b|$)");
    }
    add_rule(rules, buffer_string(&pattern), scheme);
}

static void add_entries(ModuleRules *rules, const json_t *list, Scheme scheme) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_is_string(json_array_get(list, i)))
            add_entry(rules, json_string_value(json_array_get(list, i)), scheme);
}

void module_rules_free(ModuleRules *rules) {
    for (size_t i = 0; i < rules->count; i++)
        free(rules->rules[i].modules);
    free_pointer(&rules->rules);
}

/* ---- FP8 and MXFP4 */

static Scheme declare(Quantisation *quantisation, DataType type) {
    quantisation->types |= 1u << type;
    return (Scheme){type, 0};
}

static bool read_block(const json_t *settings, const char *key, Quantisation *quantisation, Error *error) {
    const json_t *block = json_member(settings, key);
    if (!block)
        return true;
    json_int_t rows = json_integer_value(json_array_get(block, 0));
    json_int_t columns = json_integer_value(json_array_get(block, 1));
    if (json_array_size(block) != 2 || MIN(rows, columns) < 1 || MAX(rows, columns) > MODEL_MAX_WIDTH ||
        columns % SCALE_MULTIPLE != 0)
        return fail(error, ERROR_INVALID, "%s must be two sizes, the second a multiple of %d", key,
                    SCALE_MULTIPLE);
    if (quantisation->block_rows > 0 &&
        (rows != quantisation->block_rows || columns != quantisation->block_columns))
        return fail(error, ERROR_INVALID, "several values of %s are not supported", key);
    quantisation->block_rows = (int)rows;
    quantisation->block_columns = (int)columns;
    return true;
}

static bool read_fp8(const json_t *settings, Quantisation *quantisation, ModuleRules *rules, Error *error) {
    const char *format = text_or(settings, "fmt", "e4m3");
    if (!is(format, "e4m3"))
        return fail(error, ERROR_INVALID, "the format %s is not supported; only e4m3 is", format);
    quantisation->has_fp8_activations = true; /* every activation_scheme has them */
    add_rule(rules, PROJECTIONS, declare(quantisation, TYPE_FP8));
    return read_block(settings, "weight_block_size", quantisation, error);
}

static bool read_mxfp4(const json_t *settings, Quantisation *quantisation, ModuleRules *rules, Error *error) {
    (void)settings;
    (void)error;
    add_rule(rules, "\\.experts\\.", declare(quantisation, TYPE_MXFP4));
    return true;
}

/* ---- Integers */

/* A matrix's scheme is told from the shapes of its tensors, which groups that nest keep apart. */
static bool declare_integers(Quantisation *quantisation, Scheme scheme, Error *error) {
    for (int i = 0; i < quantisation->scheme_count; i++) {
        Scheme known = quantisation->schemes[i];
        if (known.type == scheme.type && known.group == scheme.group)
            return true;
        int small = MIN(known.group, scheme.group), large = MAX(known.group, scheme.group);
        if (small != large && (quantisation->has_order || (small > 0 && large % small != 0)))
            return fail(error, ERROR_INVALID, "groups of both %d and %d are not supported%s", small, large,
                        quantisation->has_order ? " in activation order" : "");
    }
    if (quantisation->scheme_count == MAX_INTEGER_SCHEMES)
        return fail(error, ERROR_INVALID, "more than %d pairs of bits and group_size are not supported",
                    MAX_INTEGER_SCHEMES);
    if (quantisation->packing == PACKING_AWQ && scheme.type != TYPE_INT4)
        return fail(error, ERROR_INVALID, "8-bit integers are not supported in AWQ's packing");
    quantisation->schemes[quantisation->scheme_count++] = scheme;
    declare(quantisation, scheme.type);
    return true;
}

/* `scheme` comes with what absent keys mean. */
static bool read_integers(const json_t *settings, const char *bits_key, const char *group_key, Scheme *scheme,
                          Error *error) {
    int bits = (int)type_bits(scheme->type), group = scheme->group;
    if (!json_read_integer(settings, bits_key, 1, 64, &bits, error) ||
        !json_read_integer(settings, group_key, -1, MODEL_MAX_WIDTH, &group, error))
        return false;
    if (bits != 4 && bits != 8)
        return fail(error, ERROR_INVALID, "%d-bit integers are not supported; those of 4 and 8 bits are",
                    bits);
    *scheme = (Scheme){bits == 4 ? TYPE_INT4 : TYPE_INT8, MAX(group, 0)};
    return scheme->group % SCALE_MULTIPLE == 0 ||
           fail(error, ERROR_INVALID, "a %s of %d is not supported; -1 and multiples of %d are", group_key,
                group, SCALE_MULTIPLE);
}

static bool read_awq(const json_t *settings, Quantisation *quantisation, ModuleRules *rules, Error *error) {
    const char *version = text_or(settings, either_key(settings, "version", "format"), "gemm");
    if (is(text_or(settings, "backend", ""), "llm-awq"))
        version = "llm-awq";
    if (!is(version, "gemm"))
        return fail(error, ERROR_INVALID, "the packing %s is not supported; only gemm is", version);
    quantisation->packing = PACKING_AWQ;
    quantisation->has_zero_points = !json_is_false(json_member(settings, "zero_point"));
    Scheme scheme = {TYPE_INT4, USUAL_GROUP};
    if (!read_integers(settings, either_key(settings, "bits", "w_bit"),
                       either_key(settings, "group_size", "q_group_size"), &scheme, error))
        return false;
    add_rule(rules, PROJECTIONS, scheme);
    return declare_integers(quantisation, scheme, error);
}

/* GPTQModel gives some modules settings of their own after "+:", and leaves out those after "-:". */
static bool read_gptq_exceptions(const json_t *settings, Quantisation *quantisation, ModuleRules *rules,
                                 Error *error) {
    const char *modules;
    const json_t *exception;
    json_object_foreach (json_member(settings, "dynamic"), modules, exception) {
        bool is_left_out = strncmp(modules, "-:", 2) == 0;
        Scheme own = is_left_out ? unquantised : quantisation->schemes[0];
        if (!is_left_out && (!read_integers(exception, "bits", "group_size", &own, error) ||
                             !declare_integers(quantisation, own, error)))
            return fail_in(error, "%s", modules);
        add_rule(rules, modules + (is_left_out || strncmp(modules, "+:", 2) == 0 ? 2 : 0), own);
    }
    return true;
}

static bool read_gptq(const json_t *settings, Quantisation *quantisation, ModuleRules *rules, Error *error) {
    const char *format = text_or(settings, either_key(settings, "checkpoint_format", "format"), "gptq");
    if (json_is_true(json_member(settings, "is_marlin_format")))
        format = "marlin";
    if (!is(format, "gptq") && !is(format, "gptq_v2"))
        return fail(error, ERROR_INVALID, "the packing %s is not supported; gptq and gptq_v2 are", format);
    if (json_member(settings, "rotation") || json_member(settings, "adapter"))
        return fail(error, ERROR_INVALID, "a rotation or an adapter is not supported");
    quantisation->packing = is(format, "gptq") ? PACKING_GPTQ : PACKING_GPTQ_V2;
    quantisation->has_zero_points = true; /* even symmetric weights store theirs */
    Scheme scheme = {TYPE_INT4, USUAL_GROUP};
    if (!read_integers(settings, "bits", "group_size", &scheme, error))
        return false;
    quantisation->has_order = json_is_true(json_member(settings, "desc_act")) && scheme.group > 0 &&
                              !json_is_true(json_member(settings, "static_groups"));
    if (!declare_integers(quantisation, scheme, error) ||
        !read_gptq_exceptions(settings, quantisation, rules, error))
        return false;
    add_rule(rules, json_is_true(json_member(settings, "lm_head")) ? PROJECTIONS "|" HEAD : PROJECTIONS,
             scheme);
    return true;
}

/* ---- AutoRound, which borrows the others' packings */

/* For the whole model, or for one module of extra_config. */
static bool read_rounding(const json_t *settings, Quantisation *quantisation, Scheme *scheme, Error *error) {
    const char *type = text_or(settings, "data_type", "int");
    if (strncmp(type, "int", 3) != 0)
        return fail(error, ERROR_INVALID, "the data_type %s is not supported; only int is", type);
    if (integer_or(settings, "act_bits", 16) < 16)
        return fail(error, ERROR_INVALID, "act_bits below 16 are not supported");
    return read_integers(settings, "bits", "group_size", scheme, error) &&
           declare_integers(quantisation, *scheme, error);
}

static bool read_auto_round(const json_t *settings, Quantisation *quantisation, ModuleRules *rules,
                            Error *error) {
    const char *format =
        text_or(settings, either_key(settings, "packing_format", "backend"), "auto_round:auto_gptq");
    quantisation->packing = is(format, "auto_round:auto_gptq")                               ? PACKING_GPTQ
                            : is(format, "auto_round:auto_awq")                              ? PACKING_AWQ
                            : is(format, "auto_round") || is(format, "auto_round:gptqmodel") ? PACKING_GPTQ_V2
                                                                                             : PACKING_NONE;
    if (quantisation->packing == PACKING_NONE)
        return fail(error, ERROR_INVALID,
                    "the packing %s is not supported; auto_round is, alone or with :auto_gptq, :gptqmodel or "
                    ":auto_awq",
                    format);
    if (json_object_size(json_member(settings, "rotation_config")) > 0)
        return fail(error, ERROR_INVALID, "a rotation_config is not supported");
    quantisation->has_zero_points = true;
    Scheme usual = {TYPE_INT4, USUAL_GROUP};
    if (!read_rounding(settings, quantisation, &usual, error))
        return false;

    const char *modules;
    const json_t *exception;
    json_object_foreach (json_member(settings, "extra_config"), modules, exception) {
        Scheme own = integer_or(exception, "bits", 0) >= 16 ? unquantised : usual;
        if (type_is_quantised(own.type) && !read_rounding(exception, quantisation, &own, error))
            return fail_in(error, "%s", modules);
        add_entry(rules, modules, own);
    }
    add_rule(rules, PROJECTIONS, usual);
    return true;
}

/* ---- compressed-tensors, where each of the config_groups has a scheme for some of the modules */

static bool read_packed_scheme(const json_t *weights, const char *strategy, Quantisation *quantisation,
                               Scheme *scheme, Error *error) {
    *scheme = (Scheme){TYPE_INT4, 0};
    if (!read_integers(weights, "num_bits", "group_size", scheme, error))
        return false;
    if (!is(strategy, "group") && !is(strategy, "channel"))
        return fail(error, ERROR_INVALID,
                    "the strategy %s is not supported for integers; group and channel are", strategy);
    const char *order = text_or(weights, "actorder", "");
    bool has_order = scheme->group > 0 && (is(order, "group") || is(order, "dynamic") ||
                                           json_is_true(json_member(weights, "actorder")));
    bool has_zero_points = json_is_false(json_member(weights, "symmetric"));
    if (quantisation->packing != PACKING_NONE &&
        (has_zero_points != quantisation->has_zero_points || has_order != quantisation->has_order))
        return fail(error, ERROR_INVALID, "several values of symmetric or actorder are not supported");
    quantisation->packing = PACKING_COMPRESSED;
    quantisation->has_zero_points = has_zero_points;
    quantisation->has_order = has_order;
    return declare_integers(quantisation, *scheme, error);
}

/* FP8, or integers that are stored a byte each. */
static bool check_byte_scheme(const json_t *weights, const char *strategy, Quantisation *quantisation,
                              Error *error) {
    if (integer_or(weights, "num_bits", 8) != 8 || json_is_false(json_member(weights, "symmetric")))
        return fail(error, ERROR_INVALID,
                    "weights other than symmetric 8-bit ones are not supported in bytes");
    if (!is(strategy, "tensor") && !is(strategy, "channel") && !is(strategy, "block"))
        return fail(error, ERROR_INVALID,
                    "the strategy %s is not supported for bytes; tensor, channel and block are", strategy);
    return read_block(weights, "block_structure", quantisation, error);
}

static bool check_fp4_block(const json_t *settings, int block, Error *error) {
    return integer_or(settings, "group_size", block) == block ||
           fail(error, ERROR_INVALID, "a group_size other than %d is not supported for these floats", block);
}

static bool read_scheme(const json_t *group, const char *usual_format, Quantisation *quantisation,
                        Scheme *scheme, Error *error) {
    const json_t *weights = json_member(group, "weights"), *inputs = json_member(group, "input_activations");
    const char *format = text_or(group, "format", usual_format), *type = text_or(weights, "type", "int");
    json_int_t size = integer_or(weights, "group_size", 0);
    const char *strategy = text_or(weights, "strategy", size > 0 ? "group" : size < 0 ? "channel" : "tensor");
    bool is_float = is(type, "float"), is_naive = is(format, "naive-quantized");
    if (is(type, "int") && is(format, "pack-quantized"))
        return read_packed_scheme(weights, strategy, quantisation, scheme, error);
    if (is(type, "int") && (is(format, "int-quantized") || is_naive)) {
        *scheme = declare(quantisation, TYPE_INT8);
        return check_byte_scheme(weights, strategy, quantisation, error);
    }
    if (is_float && (is(format, "float-quantized") || is_naive)) {
        *scheme = declare(quantisation, TYPE_FP8);
        quantisation->has_fp8_activations |=
            is(text_or(inputs, "type", "int"), "float") && integer_or(inputs, "num_bits", 8) == 8;
        return check_byte_scheme(weights, strategy, quantisation, error);
    }
    if (is_float && (is(format, "nvfp4-pack-quantized") || is(format, "mxfp4-pack-quantized"))) {
        *scheme = declare(quantisation, is(format, "nvfp4-pack-quantized") ? TYPE_NVFP4 : TYPE_MXFP4);
        return check_fp4_block(weights, fp4_block(scheme->type), error);
    }
    return fail(error, ERROR_INVALID,
                "%s weights in the format %s are not supported; these formats are: pack-quantized, "
                "int-quantized, float-quantized, nvfp4-pack-quantized, mxfp4-pack-quantized",
                type, format);
}

static bool read_compressed(const json_t *settings, Quantisation *quantisation, ModuleRules *rules,
                            Error *error) {
    const char *sparsity = text_or(json_member(settings, "sparsity_config"), "format", "dense");
    if (!is(sparsity, "dense"))
        return fail(error, ERROR_INVALID, "the sparse format %s is not supported", sparsity);
    if (json_object_size(json_member(settings, "transform_config")) > 0)
        return fail(error, ERROR_INVALID, "a transform_config is not supported");
    const char *name;
    const json_t *group;
    json_object_foreach (json_member(settings, "config_groups"), name, group) {
        Scheme scheme;
        if (json_is_object(group) && !json_member(group, "weights"))
            continue;
        if (!read_scheme(group, text_or(settings, "format", "(none)"), quantisation, &scheme, error))
            return fail_in(error, "%s", name);
        add_entries(rules, json_member(group, "targets"), scheme);
    }
    return true;
}

/* ---- ModelOpt, which names an algorithm for the whole model or for each module */

static bool read_algorithm(const json_t *settings, const char *modules, Quantisation *quantisation,
                           ModuleRules *rules, Error *error) {
    static const struct {
        const char *name;
        DataType type;
    } algorithms[] = {
        {"FP8", TYPE_FP8},
        {"FP8_PER_CHANNEL_PER_TOKEN", TYPE_FP8},
        {"NVFP4", TYPE_NVFP4},
        {"W4A16_NVFP4", TYPE_NVFP4},
    };
    const char *name = text_or(settings, "quant_algo", "(none)");
    AUTO_BUFFER known = {0};
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) {
        DataType type = algorithms[i].type;
        if (is(name, algorithms[i].name)) {
            quantisation->has_fp8_activations |= type == TYPE_FP8;
            add_entry(rules, modules, declare(quantisation, type));
            return type != TYPE_NVFP4 || check_fp4_block(settings, NVFP4_BLOCK, error);
        }
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", algorithms[i].name);
    }
    return fail(error, ERROR_INVALID, "the quant_algo %s is not supported; these are: %s", name, known.data);
}

static bool read_modelopt(const json_t *settings, Quantisation *quantisation, ModuleRules *rules,
                          Error *error) {
    if (!json_member(settings, "quant_algo")) /* only its KV cache was quantised */
        return true;
    if (!is(text_or(settings, "quant_algo", ""), "MIXED_PRECISION"))
        return read_algorithm(settings, "Linear", quantisation, rules, error);
    const char *module;
    const json_t *own;
    json_object_foreach (json_member(settings, "quantized_layers"), module, own)
        if (!read_algorithm(own, module, quantisation, rules, error))
            return fail_in(error, "%s", module);
    return true;
}

/* ---- The methods */

static const json_t *find_settings(const json_t *config) {
    const json_t *outer = json_member(config, either_key(config, "quantization_config", "quantization"));
    return outer ? outer : json_member(hf_config_text(config), "quantization_config");
}

bool quantisation_is_modelopt_or_absent(const json_t *config) {
    return is(text_or(find_settings(config), "quant_method", "modelopt"), "modelopt");
}

bool quantisation_adopt(json_t *config, const json_t *modelopt_file, Error *error) {
    json_t *declared = json_member(modelopt_file, "quantization");
    if (!json_is_object(declared))
        return true;
    json_t *settings = json_copy(declared);
    json_object_set_new(settings, "quant_method", json_string("modelopt"));
    json_object_set_new(config, "quantization_config", settings);
    return hf_config_quantisation(config, &(Quantisation){0}, error);
}

static bool read_method(const json_t *config, Quantisation *quantisation, ModuleRules *rules, Error *error) {
    static const char *const exclusions[] = {"modules_to_not_convert", "ignored_layers", "ignore",
                                             "exclude_modules"};
    static const struct {
        const char *name;
        bool (*read)(const json_t *settings, Quantisation *quantisation, ModuleRules *rules, Error *error);
    } methods[] = {
        {"fp8", read_fp8},           {"fbgemm_fp8", read_fp8},        {"awq", read_awq},
        {"gptq", read_gptq},         {"auto-round", read_auto_round}, {"compressed-tensors", read_compressed},
        {"modelopt", read_modelopt}, {"mxfp4", read_mxfp4},
    };
    const json_t *settings = find_settings(config);
    if (!settings)
        return true;
    const char *method = text_or(settings, "quant_method",
                                 json_member(settings, "load_in_4bit") ? "bitsandbytes"
                                 : json_member(settings, "quant_algo") ? "modelopt"
                                                                       : "of an unnamed method");
    rules->names_leaves = is(method, "compressed-tensors");
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        add_entries(rules, json_member(settings, exclusions[i]), unquantised);
    AUTO_BUFFER known = {0};
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (is(method, methods[i].name)) {
            quantisation->method = methods[i].name;
            return methods[i].read(settings, quantisation, rules, error) ||
                   fail_in(error, "quantisation (%s)", method);
        }
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", methods[i].name);
    }
    return fail(error, ERROR_INVALID, "quantisation (%s) is not supported; these methods are: %s", method,
                known.data);
}

bool hf_config_quantisation(const json_t *config, Quantisation *quantisation, Error *error) {
    CLEANUP(module_rules_free) ModuleRules unused = {0};
    return read_method(config, quantisation, &unused, error);
}

bool quantisation_rules(const json_t *config, ModuleRules *rules, Error *error) {
    return read_method(config, &(Quantisation){0}, rules, error);
}
