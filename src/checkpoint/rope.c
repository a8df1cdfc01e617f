/* RoPE's frequencies, from either spelling of its settings. */
#include <math.h>
#include <string.h>

#include "checkpoint/bounds.h"
#include "checkpoint/hf_config.h"

static bool read_factor(const json_t *rope, const char *key, float *value, Error *error) {
    if (!json_member(rope, key))
        return fail(error, ERROR_INVALID, "RoPE scaling lacks %s", key);
    return json_read_number(rope, key, 1e-6, 1e9, value, error);
}

static bool scale_linearly(const json_t *rope, RopeTable *table, Error *error) {
    float factor = 1;
    if (!read_factor(rope, "factor", &factor, error))
        return false;
    for (int i = 0; i < table->rotary / 2; i++)
        table->frequencies[i] /= factor;
    return true;
}

/* Pairs that turned fewer than `low` times over the original context are slowed by the whole factor, those
 * that turned more than `high` times not at all, and those between in proportion. */
static bool scale_as_llama3(const json_t *rope, const Architecture *model, RopeTable *table, Error *error) {
    float factor = 1, low = 0, high = 0;
    int original = model->max_positions;
    if (!read_factor(rope, "factor", &factor, error) || !read_factor(rope, "low_freq_factor", &low, error) ||
        !read_factor(rope, "high_freq_factor", &high, error) ||
        !json_read_integer(rope, "original_max_position_embeddings", 1, MODEL_MAX_POSITIONS, &original,
                           error))
        return false;
    for (int i = 0; i < table->rotary / 2; i++) {
        double frequency = table->frequencies[i];
        double turns = original * frequency / (2 * M_PI);
        double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        table->frequencies[i] = (float)(frequency * (kept + (1 - kept) / factor));
    }
    return true;
}

static double yarn_growth(double factor, double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * log(factor);
}

static bool read_yarn_amplitude(const json_t *rope, float factor, RopeTable *table, Error *error) {
    float weight = 0, divisor_weight = 0;
    if (!json_read_number(rope, "mscale", 0, 1e3, &weight, error) ||
        !json_read_number(rope, "mscale_all_dim", 0, 1e3, &divisor_weight, error))
        return false;
    if (weight == 0 || divisor_weight == 0) {
        weight = 1;
        divisor_weight = 0;
    }
    table->amplitude = (float)(yarn_growth(factor, weight) / yarn_growth(factor, divisor_weight));
    return json_read_number(rope, "attention_factor", 1e-3, 1e3, &table->amplitude, error);
}

/* The index, with a fraction, of the pair that turns so many times over so many positions. */
static double pair_that_turns(double turns, int positions, double base, int rotary) {
    return rotary * log(positions / (2 * M_PI * turns)) / (2 * log(base));
}

/* Like llama3's, but the proportion is of the pair's index, and the context grows by the factor. */
static bool scale_as_yarn(const json_t *rope, float base, Architecture *model, RopeTable *table,
                          Error *error) {
    int original = model->max_positions;
    float fast = 0, slow = 0;
    bool truncates = true;
    if (!json_read_integer(rope, "original_max_position_embeddings", 1, MODEL_MAX_POSITIONS, &original,
                           error) ||
        !json_read_number(rope, "beta_fast", 0, 1e9, &fast, error) ||
        !json_read_number(rope, "beta_slow", 0, 1e9, &slow, error) ||
        !json_read_boolean(rope, "truncate", &truncates, error))
        return false;
    float factor = (float)model->max_positions / (float)original;
    if (!json_is_null(json_object_get(rope, "factor")) && !read_factor(rope, "factor", &factor, error))
        return false;
    if (base == 1)
        return fail(error, ERROR_INVALID, "yarn needs a rope_theta above 1");

    double first = pair_that_turns(fast > 0 ? fast : 32, original, base, table->rotary);
    double last = pair_that_turns(slow > 0 ? slow : 1, original, base, table->rotary);
    first = fmax(truncates ? floor(first) : first, 0);
    last = fmin(truncates ? ceil(last) : last, table->rotary - 1);
    for (int i = 0; i < table->rotary / 2; i++) {
        double slowed = fmin(fmax((i - first) / (last == first ? 0.001 : last - first), 0), 1);
        table->frequencies[i] = (float)(table->frequencies[i] * (1 - slowed + slowed / factor));
    }
    model->max_positions =
        (int)fmin(fmax(model->max_positions, (double)original * factor), MODEL_MAX_POSITIONS);
    return read_yarn_amplitude(rope, factor, table, error);
}

static bool read_rotary(const json_t *place, int head_size, double usual_share, const char *family,
                        RopeTable *table, Error *error) {
    const json_t *given = json_member(place, "partial_rotary_factor");
    double share = given ? json_number_value(given) : usual_share;
    if (usual_share == 1 && share != 1)
        return fail(error, ERROR_INVALID, "partial_rotary_factor is not supported for %s", family);
    table->rotary = share > 0 && share <= 1 ? (int)(head_size * share) : 0;
    if (table->rotary == 0 || table->rotary % 2 != 0)
        return fail(error, ERROR_INVALID,
                    "partial_rotary_factor must choose an even number of a head's %d elements", head_size);
    return true;
}

/* The frequencies are those of a whole head, but only a share of its pairs turn. */
static bool scale_proportionally(const json_t *rope, RopeTable *table, Error *error) {
    float factor = 1;
    const json_t *given = json_member(rope, "partial_rotary_factor");
    double share = given ? json_number_value(given) : 1;
    if (!(share > 0 && share <= 1))
        return fail(error, ERROR_INVALID, "partial_rotary_factor must be above 0, and at most 1");
    if (!json_read_number(rope, "factor", 1e-6, 1e9, &factor, error))
        return false;
    for (int i = 0; i < table->rotary / 2; i++)
        table->frequencies[i] = i < (int)(share * table->rotary / 2) ? table->frequencies[i] / factor : 0;
    return true;
}

static bool read_query_growth(const json_t *rope, RopeTable *table, Error *error) {
    if (!json_read_number(rope, "llama_4_scaling_beta", 0, 1e3, &table->query_growth, error) ||
        !json_read_integer(rope, "original_max_position_embeddings", 1, MODEL_MAX_POSITIONS,
                           &table->growth_period, error))
        return false;
    return table->query_growth == 0 || table->growth_period > 0 ||
           fail(error, ERROR_INVALID, "llama_4_scaling_beta needs original_max_position_embeddings");
}

static bool read_table(const json_t *config, const json_t *rope, int head_size, RopeDefaults defaults,
                       Architecture *model, Error *error) {
    RopeTable *table = &model->ropes[model->rope_count++];
    const json_t *named = json_member(rope, json_member(rope, "rope_type") ? "rope_type" : "type");
    const char *type = json_is_string(named) ? json_string_value(named) : "(no name)";
    bool is_proportional = strcmp(type, "proportional") == 0;

    float base = defaults.base > 0 ? defaults.base : 10000;
    *table = (RopeTable){.rotary = head_size, .amplitude = 1};
    if (!json_read_number(config, "rope_theta", 1, 1e30, &base, error) ||
        !json_read_number(rope, "rope_theta", 1, 1e30, &base, error) ||
        (defaults.grows_queries && !read_query_growth(rope, table, error)) ||
        (!is_proportional &&
         !read_rotary(json_member(rope, "partial_rotary_factor") ? rope : config, head_size,
                      defaults.share > 0 ? defaults.share : 1, model->family, table, error)))
        return false;
    /* Only images tell the axes apart, and only those of Qwen3.5, whose defaults these are. */
    const json_t *axes = json_member(rope, "mrope_section");
    for (int i = 0; i < 2; i++)
        table->axis_pairs[i] = axes ? (int)json_integer_value(json_array_get(axes, i + 1)) : 11 - i;
    /* In single precision, as the models were trained: far positions magnify the last bit. */
    for (int i = 0; i < table->rotary / 2; i++)
        table->frequencies[i] = 1 / powf(base, (float)(2 * i) / (float)table->rotary);

    if (!named || strcmp(type, "default") == 0)
        return true;
    if (strcmp(type, "linear") == 0)
        return scale_linearly(rope, table, error);
    if (strcmp(type, "llama3") == 0)
        return scale_as_llama3(rope, model, table, error);
    if (strcmp(type, "yarn") == 0)
        return scale_as_yarn(rope, base, model, table, error);
    if (is_proportional)
        return scale_proportionally(rope, table, error);
    return fail(error, ERROR_INVALID,
                "the RoPE type %s is not supported; default, linear, llama3, proportional and yarn are",
                type);
}

bool hf_config_rope(const json_t *config, int head_size, RopeDefaults defaults, Architecture *model,
                    Error *error) {
    json_auto_t *usual = defaults.parameters ? json_loads(defaults.parameters, 0, NULL) : NULL;
    const json_t *rope = json_member(config, "rope_scaling");
    if (!rope || (json_is_object(rope) && json_object_size(rope) == 0))
        rope = json_member(config, "rope_parameters") ?: usual;
    if (rope && !json_is_object(rope))
        return fail(error, ERROR_INVALID, "rope_scaling and rope_parameters must be objects");
    if (defaults.layer_type) {
        rope = json_member(rope, defaults.layer_type);
        if (!json_is_object(rope))
            return fail(error, ERROR_INVALID, "rope_parameters lacks an object %s", defaults.layer_type);
    } else if (json_member(rope, "full_attention") || json_member(rope, "sliding_attention")) {
        return fail(error, ERROR_INVALID, "rope_parameters for each layer type are not supported for %s",
                    model->family);
    }
    return read_table(config, rope, head_size, defaults, model, error);
}
