/* Reads quantization_config. Only weights are quantised here, so what it says of activations and of the KV
 * cache is passed over: they keep their 16 or 32 bits. */
#include <string.h>
#include <strings.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"

enum {
    SCALE_MULTIPLE = 32 /* of the columns that share a scale */
};

/* The first of two spellings that is there. */
static const char *either_key(const json_t *object, const char *key, const char *other) {
    return json_member(object, key) || !json_member(object, other) ? key : other;
}

static const char *text_or(const json_t *object, const char *key, const char *otherwise) {
    const char *text = json_member_string(object, key);
    return text ? text : otherwise;
}

static bool is(const char *text, const char *other) {
    return strcasecmp(text, other) == 0;
}

static bool check_four_bits(const json_t *settings, const char *key, Error *error) {
    int bits = 4;
    return json_read_integer(settings, key, 1, 64, &bits, error) &&
           (bits == 4 ||
            fail(error, ERROR_INVALID, "%d-bit integers are not supported; only 4-bit ones are", bits));
}

static bool read_group(const json_t *settings, const char *key, int *group, Error *error) {
    if (!json_read_integer(settings, key, -1, MODEL_MAX_WIDTH, group, error))
        return false;
    *group = MAX(*group, 0);
    return *group % SCALE_MULTIPLE == 0 ||
           fail(error, ERROR_INVALID, "a %s of %d is not supported; -1 and multiples of %d are", key, *group,
                SCALE_MULTIPLE);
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

static bool read_fp8(const json_t *settings, Quantisation *quantisation, Error *error) {
    const char *format = text_or(settings, "fmt", "e4m3");
    if (!is(format, "e4m3"))
        return fail(error, ERROR_INVALID, "the format %s is not supported; only e4m3 is", format);
    quantisation->types |= 1u << TYPE_FP8;
    return read_block(settings, "weight_block_size", quantisation, error);
}

static bool read_awq(const json_t *settings, Quantisation *quantisation, Error *error) {
    const char *version = text_or(settings, either_key(settings, "version", "format"), "gemm");
    if (is(text_or(settings, "backend", ""), "llm-awq"))
        version = "llm-awq";
    if (!is(version, "gemm"))
        return fail(error, ERROR_INVALID, "the packing %s is not supported; only gemm is", version);
    if (json_is_false(json_member(settings, "zero_point")))
        return fail(error, ERROR_INVALID, "weights without a zero_point are not supported");
    quantisation->types |= 1u << TYPE_INT4;
    quantisation->packing = PACKING_AWQ;
    quantisation->has_zero_points = true;
    quantisation->schemes[0].group = 128;
    return check_four_bits(settings, either_key(settings, "bits", "w_bit"), error) &&
           read_group(settings, either_key(settings, "group_size", "q_group_size"),
                      &quantisation->schemes[0].group, error);
}

/* GPTQModel can give some modules settings of their own. */
static bool check_gptq_exceptions(const json_t *settings, int group, Error *error) {
    const char *modules;
    const json_t *exception;
    json_object_foreach (json_member(settings, "dynamic"), modules, exception) {
        int own_group = group;
        if (!check_four_bits(exception, "bits", error) ||
            !read_group(exception, "group_size", &own_group, error))
            return fail_in(error, "%s", modules);
        if (own_group != group)
            return fail(error, ERROR_INVALID, "%s: several values of group_size are not supported", modules);
    }
    return true;
}

static bool read_gptq(const json_t *settings, Quantisation *quantisation, Error *error) {
    const char *format = text_or(settings, either_key(settings, "checkpoint_format", "format"), "gptq");
    if (json_is_true(json_member(settings, "is_marlin_format")))
        format = "marlin";
    if (!is(format, "gptq") && !is(format, "gptq_v2"))
        return fail(error, ERROR_INVALID, "the packing %s is not supported; gptq and gptq_v2 are", format);
    if (json_member(settings, "rotation") || json_member(settings, "adapter"))
        return fail(error, ERROR_INVALID, "a rotation or an adapter is not supported");
    quantisation->types |= 1u << TYPE_INT4;
    quantisation->packing = is(format, "gptq") ? PACKING_GPTQ : PACKING_GPTQ_V2;
    quantisation->has_zero_points = true; /* even symmetric weights store theirs */
    quantisation->schemes[0].group = 128;
    if (!check_four_bits(settings, "bits", error) ||
        !read_group(settings, "group_size", &quantisation->schemes[0].group, error))
        return false;
    quantisation->has_order = json_is_true(json_member(settings, "desc_act")) &&
                              quantisation->schemes[0].group > 0 &&
                              !json_is_true(json_member(settings, "static_groups"));
    return check_gptq_exceptions(settings, quantisation->schemes[0].group, error);
}

/* ---- compressed-tensors, where each of the config_groups has a scheme for some of the modules */

static bool read_integer_scheme(const json_t *weights, const char *strategy, Quantisation *quantisation,
                                Error *error) {
    int group = 0;
    if (!check_four_bits(weights, "num_bits", error) || !read_group(weights, "group_size", &group, error))
        return false;
    if (!is(strategy, "group") && !is(strategy, "channel"))
        return fail(error, ERROR_INVALID,
                    "the strategy %s is not supported for integers; group and channel are", strategy);
    const char *order = text_or(weights, "actorder", "");
    bool has_order = group > 0 && (is(order, "group") || is(order, "dynamic") ||
                                   json_is_true(json_member(weights, "actorder")));
    bool has_zero_points = json_is_false(json_member(weights, "symmetric"));
    if (quantisation->packing != PACKING_NONE &&
        (group != quantisation->schemes[0].group || has_zero_points != quantisation->has_zero_points ||
         has_order != quantisation->has_order))
        return fail(error, ERROR_INVALID,
                    "several values of group_size, symmetric or actorder are not supported");
    quantisation->types |= 1u << TYPE_INT4;
    quantisation->packing = PACKING_COMPRESSED;
    quantisation->schemes[0].group = group;
    quantisation->has_zero_points = has_zero_points;
    quantisation->has_order = has_order;
    return true;
}

static bool read_float_scheme(const json_t *weights, const char *strategy, Quantisation *quantisation,
                              Error *error) {
    if (json_integer_value(json_member(weights, "num_bits")) != 8 ||
        json_is_false(json_member(weights, "symmetric")))
        return fail(error, ERROR_INVALID, "floats other than symmetric 8-bit ones are not supported");
    if (!is(strategy, "tensor") && !is(strategy, "channel") && !is(strategy, "block"))
        return fail(error, ERROR_INVALID,
                    "the strategy %s is not supported for floats; tensor, channel and block are", strategy);
    quantisation->types |= 1u << TYPE_FP8;
    return read_block(weights, "block_structure", quantisation, error);
}

static bool read_scheme(const json_t *scheme, const char *usual_format, Quantisation *quantisation,
                        Error *error) {
    const json_t *weights = json_member(scheme, "weights");
    if (json_is_object(scheme) && !weights)
        return true;
    const char *format = text_or(scheme, "format", usual_format), *type = text_or(weights, "type", "int");
    json_int_t group = json_integer_value(json_member(weights, "group_size"));
    const char *strategy = text_or(weights, "strategy",
                                   group > 0   ? "group"
                                   : group < 0 ? "channel"
                                               : "tensor");
    if (is(type, "int") && is(format, "pack-quantized"))
        return read_integer_scheme(weights, strategy, quantisation, error);
    if (is(type, "float") && (is(format, "float-quantized") || is(format, "naive-quantized")))
        return read_float_scheme(weights, strategy, quantisation, error);
    return fail(error, ERROR_INVALID,
                "%s weights in the format %s are not supported; pack-quantized and float-quantized ones are",
                type, format);
}

static bool read_compressed(const json_t *settings, Quantisation *quantisation, Error *error) {
    const char *sparsity = text_or(json_member(settings, "sparsity_config"), "format", "dense");
    if (!is(sparsity, "dense"))
        return fail(error, ERROR_INVALID, "the sparse format %s is not supported", sparsity);
    if (json_object_size(json_member(settings, "transform_config")) > 0)
        return fail(error, ERROR_INVALID, "a transform_config is not supported");
    const char *name;
    const json_t *scheme;
    json_object_foreach (json_member(settings, "config_groups"), name, scheme)
        if (!read_scheme(scheme, text_or(settings, "format", "(none)"), quantisation, error))
            return fail_in(error, "%s", name);
    return true;
}

const json_t *hf_config_quantisation_settings(const json_t *config) {
    const json_t *outer = json_member(config, either_key(config, "quantization_config", "quantization"));
    return outer ? outer : json_member(hf_config_text(config), "quantization_config");
}

bool hf_config_quantisation(const json_t *config, Quantisation *quantisation, Error *error) {
    static const struct {
        const char *name;
        bool (*read)(const json_t *settings, Quantisation *quantisation, Error *error);
    } methods[] = {
        {"fp8", read_fp8},
        {"fbgemm_fp8", read_fp8},
        {"awq", read_awq},
        {"gptq", read_gptq},
        {"compressed-tensors", read_compressed},
    };
    const json_t *settings = hf_config_quantisation_settings(config);
    if (!settings)
        return true;
    const char *method =
        text_or(settings, "quant_method",
                json_member(settings, "load_in_4bit") ? "bitsandbytes" : "of an unnamed method");
    AUTO_BUFFER known = {0};
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        if (is(method, methods[i].name)) {
            quantisation->method = methods[i].name;
            return methods[i].read(settings, quantisation, error) ||
                   fail_in(error, "quantisation (%s)", method);
        }
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", methods[i].name);
    }
    return fail(error, ERROR_INVALID, "quantisation (%s) is not supported; these methods are: %s", method,
                known.data);
}
