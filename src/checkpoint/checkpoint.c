/* An open model folder: its configuration, and the files among which its tensors are found by name. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "checkpoint/drafters.h"
#include "checkpoint/folder.h"
#include "checkpoint/hf_config.h"
#include "checkpoint/implied_tensors.h"
#include "checkpoint/matrix.h"
#include "checkpoint/quantisation.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
#define TEXT_PREFIX "model."
#define NESTED_PREFIX "model.language_model."

/* A dangling symbolic link counts, so that opening it reports the name. */
static bool has_file(const Checkpoint *checkpoint, const char *name) {
    AUTO_FREE char *path = path_of(checkpoint, name);
    struct stat status;
    return lstat(path, &status) == 0;
}

static json_t *read_object(const Checkpoint *checkpoint, const char *name, Error *error) {
    AUTO_FREE char *path = path_of(checkpoint, name);
    json_auto_t *value = json_parse_file(path, error);
    if (value && !json_is_object(value)) {
        error_set(error, ERROR_INVALID, "%s does not hold a JSON object", path);
        return NULL;
    }
    return json_incref(value);
}

/* ---- Weight files. Only those that transformers would read are opened, whatever lies beside them. */

static bool add_file(Checkpoint *checkpoint, const char *name, Error *error) {
    AUTO_FREE char *path = path_of(checkpoint, name);
    for (size_t i = 0; i < checkpoint->file_count; i++)
        if (strcmp(checkpoint->files[i]->path, path) == 0)
            return true;
    TensorFile *file = safetensors_open(path, error);
    if (!file)
        return false;
    checkpoint->files = reallocate(checkpoint->files, checkpoint->file_count + 1, sizeof(TensorFile *));
    checkpoint->files[checkpoint->file_count++] = file;
    return true;
}

static bool add_shards(Checkpoint *checkpoint, Error *error) {
    json_auto_t *index = read_object(checkpoint, INDEX_FILE, error);
    if (!index)
        return false;
    json_t *map = json_member(index, "weight_map");
    if (json_object_size(map) == 0)
        return fail(error, ERROR_INVALID, "%s/" INDEX_FILE " has no weight_map", checkpoint->folder);
    const char *tensor;
    const json_t *value;
    json_object_foreach (map, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || strchr(name, '/'))
            return fail(error, ERROR_INVALID, "%s/" INDEX_FILE " must give a file of that folder for %s",
                        checkpoint->folder, tensor);
        if (!add_file(checkpoint, name, error))
            return false;
    }
    return true;
}

static bool has_match(const Checkpoint *checkpoint, const char *pattern) {
    AUTO_FREE char *path = path_of(checkpoint, pattern);
    glob_t matches = {0};
    bool found = glob(path, GLOB_NOSORT, NULL, &matches) == 0;
    globfree(&matches);
    return found;
}

static bool add_files(Checkpoint *checkpoint, Error *error) {
    static const struct {
        const char *pattern;
        const char *hint;
    } near_misses[] = {
        {"model-*.safetensors", "its shards cannot be used without the index"},
        {"consolidated*", "consolidated files have other tensor names, so download the transformers layout"},
        {"pytorch_model*.bin", "PyTorch pickles are not supported, so convert them to safetensors"},
        {"*.gguf", "GGUF is not supported"},
    };
    if (has_file(checkpoint, SINGLE_FILE))
        return add_file(checkpoint, SINGLE_FILE, error);
    if (has_file(checkpoint, INDEX_FILE))
        return add_shards(checkpoint, error);

    const char *hint = "download the weights with \"tpd pull\"";
    for (size_t i = COUNT_OF(near_misses); i-- > 0;)
        if (has_match(checkpoint, near_misses[i].pattern))
            hint = near_misses[i].hint;
    return fail(error, ERROR_INVALID, "%s has neither " SINGLE_FILE " nor " INDEX_FILE "; %s",
                checkpoint->folder, hint);
}

/* ---- Settings */

/* A model that was turned back into floats often still has its quantiser's file. */
static bool has_only_floats(const char *folder) {
    Checkpoint *own = allocate(1, sizeof *own);
    own->folder = string_copy(folder);
    bool are_floats = add_files(own, &(Error){0});
    for (size_t i = 0; i < own->file_count; i++)
        for (size_t j = 0; j < own->files[i]->tensor_count; j++)
            are_floats &=
                own->files[i]->tensors[j].is_float || !strstr(own->files[i]->tensors[j].name, "weight");
    checkpoint_close(own);
    return are_floats;
}

static json_t *read_config(const Checkpoint *checkpoint, Error *error) {
    json_auto_t *config = read_object(checkpoint, "config.json", error);
    if (!config || !has_file(checkpoint, MODELOPT_FILE) || !quantisation_is_modelopt_or_absent(config) ||
        has_only_floats(checkpoint->folder))
        return json_incref(config);
    json_auto_t *declared = read_object(checkpoint, MODELOPT_FILE, error);
    bool adopted = declared && (quantisation_adopt(config, declared, error) ||
                                fail_in(error, "%s/" MODELOPT_FILE, checkpoint->folder));
    return adopted ? json_incref(config) : NULL;
}

static bool read_configs(Checkpoint *checkpoint, const json_t *config, Error *error) {
    if (drafter_is_declared(config))
        return fail(error, ERROR_INVALID, "%s is a drafter; name it in speculation.model, beside its model",
                    checkpoint->folder);
    if (!hf_config_architecture(config, &checkpoint->architecture, error))
        return fail_in(error, "%s/config.json", checkpoint->folder);
    checkpoint->declares_mtp = drafter_has_mtp(config, &checkpoint->architecture);

    json_auto_t *generation = has_file(checkpoint, "generation_config.json")
                                  ? read_object(checkpoint, "generation_config.json", error)
                                  : json_object();
    if (!generation)
        return false;
    return hf_config_generation(config, generation, checkpoint->architecture.vocabulary,
                                &checkpoint->generation, error) ||
           fail_in(error, "%s", checkpoint->folder);
}

/* ---- Tensors */

/* Without the modules that only wrap a text model. Fine-tuning tools drop them, reorder them and repeat them.
 */
static const char *bare_name(const char *name) {
    static const char *const wrappers[] = {"model.",      "language_model.", "text_model.",
                                           "base_model.", "module.",         "_orig_mod."};
    for (size_t i = 0; i < COUNT_OF(wrappers);) {
        size_t length = strlen(wrappers[i]);
        bool wraps = strncmp(name, wrappers[i], length) == 0;
        name += wraps ? length : 0;
        i = wraps ? 0 : i + 1;
    }
    return name;
}

static void add_alias(Checkpoint *checkpoint, const char *name) {
    AUTO_FREE char *bare = string_copy(bare_name(name));
    char *extra = strstr(bare, ".moe.experts."); /* as some quantisers save Gemma 4's */
    if (extra)
        memmove(extra, extra + strlen(".moe"), strlen(extra + strlen(".moe")) + 1);
    if (!json_object_get(checkpoint->aliases, bare))
        json_object_set_new_nocheck(checkpoint->aliases, bare, json_array());
    json_array_append_new(json_object_get(checkpoint->aliases, bare), json_string_nocheck(name));
}

static void index_tensors(Checkpoint *checkpoint) {
    checkpoint->aliases = json_object();
    checkpoint->places = json_object();
    for (size_t i = checkpoint->file_count; i-- > 0;) {
        json_auto_t *place = json_integer((json_int_t)i);
        for (size_t j = 0; j < checkpoint->files[i]->tensor_count; j++) {
            const char *name = checkpoint->files[i]->tensors[j].name;
            if (!json_object_get(checkpoint->places, name))
                add_alias(checkpoint, name);
            json_object_set_nocheck(checkpoint->places, name, place);
            checkpoint->is_nested |= strncmp(name, NESTED_PREFIX, strlen(NESTED_PREFIX)) == 0;
        }
    }
}

/* The names of the tensors that may be meant by one which the checkpoint lacks. */
static const json_t *aliases_of(const Checkpoint *checkpoint, const char *name) {
    return json_object_get(checkpoint->places, name) ? NULL
                                                     : json_object_get(checkpoint->aliases, bare_name(name));
}

const StoredTensor *checkpoint_find(const Checkpoint *checkpoint, const char *name) {
    const json_t *aliases = aliases_of(checkpoint, name);
    if (json_array_size(aliases) == 1)
        name = json_string_value(json_array_get(aliases, 0));
    const json_t *place = json_object_get(checkpoint->places, name);
    return place ? safetensors_find(checkpoint->files[json_integer_value(place)], name) : NULL;
}

static char *stored_name(const Checkpoint *checkpoint, const char *name) {
    if (checkpoint->is_nested && strncmp(name, TEXT_PREFIX, strlen(TEXT_PREFIX)) == 0)
        return string_format(NESTED_PREFIX "%s", name + strlen(TEXT_PREFIX));
    return string_copy(name);
}

bool checkpoint_has_matrix(const Checkpoint *checkpoint, const char *name) {
    AUTO_FREE char *stored = stored_name(checkpoint, name);
    return matrix_exists(checkpoint, stored);
}

bool checkpoint_matrix(const Checkpoint *checkpoint, const char *name, MatrixShape shape,
                       StoredMatrix *matrix, Error *error) {
    if (checkpoint->architecture.tied && strcmp(name, EMBEDDING_TENSOR) == 0 &&
        checkpoint_has_matrix(checkpoint, HEAD_TENSOR))
        name = HEAD_TENSOR;
    AUTO_FREE char *stored = stored_name(checkpoint, name);
    if (checkpoint->implied) {
        *matrix = implied_matrix(checkpoint->implied, stored, shape);
        return true;
    }
    const json_t *aliases = aliases_of(checkpoint, stored);
    if (json_array_size(aliases) > 1)
        return fail(error, ERROR_INVALID, "%s has both %s and %s, and either could be %s; remove one",
                    checkpoint->folder, json_string_value(json_array_get(aliases, 0)),
                    json_string_value(json_array_get(aliases, 1)), stored);
    return matrix_find(checkpoint, stored, shape, matrix, error);
}

int32_t *checkpoint_read_order(const StoredMatrix *matrix, Error *error) {
    int32_t *blocks = allocate(matrix->shape.columns, sizeof *blocks);
    if (!matrix->order) {
        implied_order(matrix, blocks);
    } else if (!matrix_read_order(matrix, blocks, error)) {
        free(blocks);
        return NULL;
    }
    return blocks;
}

/* The type that holds the most weights. */
static DataType prevailing_type(const Checkpoint *checkpoint) {
    int64_t elements[] = {[TYPE_F32] = 0, [TYPE_F16] = 0, [TYPE_BF16] = 0};
    DataType prevailing = TYPE_F32;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        for (size_t j = 0; j < checkpoint->files[i]->tensor_count; j++) {
            const StoredTensor *tensor = &checkpoint->files[i]->tensors[j];
            if (!tensor->is_float || strstr(tensor->name, "scale"))
                continue;
            elements[tensor->type] += tensor->bytes / (int64_t)type_size(tensor->type);
            if (elements[tensor->type] > elements[prevailing])
                prevailing = tensor->type;
        }
    }
    return prevailing;
}

/* ---- The checkpoint */

static bool open_weights(Checkpoint *checkpoint, Error *error) {
    if (!add_files(checkpoint, error))
        return false;
    index_tensors(checkpoint);
    checkpoint->architecture.stored_type = prevailing_type(checkpoint);
    /* Fine-tuned models store a head of their own and still claim to be tied. Two stored matrices are both
     * used, as transformers uses them when they differ; to learn that they do not would take reading both. */
    if (checkpoint_has_matrix(checkpoint, EMBEDDING_TENSOR) && checkpoint_has_matrix(checkpoint, HEAD_TENSOR))
        checkpoint->architecture.tied = false;
    return checkpoint_identify(checkpoint, error);
}

static bool imply_weights(Checkpoint *checkpoint, const json_t *config, Error *error) {
    checkpoint->is_nested = hf_config_text(config) != config;
    checkpoint->implied = implied_tensors_new(config, &checkpoint->architecture, error);
    return checkpoint->implied || fail_in(error, "%s/config.json", checkpoint->folder);
}

static Checkpoint *open_folder(const char *folder, bool needs_weights, Error *error) {
    Checkpoint *checkpoint = allocate(1, sizeof *checkpoint);
    checkpoint->folder = string_copy(folder);
    bool opens_weights =
        needs_weights || has_file(checkpoint, SINGLE_FILE) || has_file(checkpoint, INDEX_FILE);
    json_auto_t *config = read_config(checkpoint, error);
    if (config && read_configs(checkpoint, config, error) &&
        (opens_weights ? open_weights(checkpoint, error) : imply_weights(checkpoint, config, error)))
        return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

Checkpoint *checkpoint_open(const char *folder, Error *error) {
    return open_folder(folder, true, error);
}

Checkpoint *checkpoint_open_for_planning(const char *folder, Error *error) {
    return open_folder(folder, false, error);
}

bool checkpoint_check_config(const char *folder, Error *error) {
    Checkpoint *checkpoint = allocate(1, sizeof *checkpoint);
    checkpoint->folder = string_copy(folder);
    json_auto_t *config = read_config(checkpoint, error);
    bool is_supported = config && (drafter_is_declared(config) ? drafter_read : hf_config_architecture)(
                                      config, &checkpoint->architecture, error);
    checkpoint_close(checkpoint);
    return is_supported;
}

bool checkpoint_is_drafter(const char *folder) {
    AUTO_FREE char *path = string_format("%s/config.json", folder);
    json_auto_t *config = json_parse_file(path, &(Error){0});
    return drafter_is_declared(config);
}

static void close_folder(Checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        safetensors_close(checkpoint->files[i]);
    implied_tensors_free(checkpoint->implied);
    json_decref(checkpoint->places);
    json_decref(checkpoint->aliases);
    free(checkpoint->without_mtp);
    free(checkpoint->files);
    free(checkpoint->folder);
    free(checkpoint);
}

void checkpoint_close(Checkpoint *checkpoint) {
    close_folder(checkpoint ? checkpoint->drafter : NULL);
    close_folder(checkpoint);
}

/* ---- Its drafter */

/* Fine-tuning and quantising often drop the head, and leave its key in config.json. */
bool checkpoint_has_mtp(const Checkpoint *checkpoint) {
    return checkpoint->declares_mtp &&
           (checkpoint->implied || checkpoint_has_matrix(checkpoint, "mtp.fc.weight"));
}

void checkpoint_add_mtp(Checkpoint *checkpoint) {
    checkpoint->without_mtp = duplicate(checkpoint, 1, sizeof *checkpoint);
    drafter_add_mtp(&checkpoint->architecture);
}

void checkpoint_drop_mtp(Checkpoint *checkpoint) {
    AUTO_FREE Checkpoint *before = checkpoint->without_mtp;
    *checkpoint = *before;
}

const Checkpoint *checkpoint_without_mtp(const Checkpoint *checkpoint) {
    return checkpoint->without_mtp ?: checkpoint;
}

bool checkpoint_add_drafter(Checkpoint *checkpoint, const char *folder, Error *error) {
    Checkpoint *drafter = checkpoint->drafter = allocate(1, sizeof *drafter);
    drafter->folder = string_copy(folder);
    json_auto_t *config = read_config(drafter, error);
    if (!config)
        return false;
    if (!drafter_read(config, &drafter->architecture, error) ||
        !drafter_add(&checkpoint->architecture, &drafter->architecture, error))
        return fail_in(error, "%s/config.json", folder);
    if (!(checkpoint->implied ? imply_weights(drafter, config, error) : open_weights(drafter, error)))
        return false;
    checkpoint->architecture.drafter.tied = drafter->architecture.tied; /* which the tensors decide */
    return true;
}

const Checkpoint *checkpoint_of_drafter(const Checkpoint *checkpoint) {
    return checkpoint->drafter ?: checkpoint;
}

/* ---- What it is */

const char *checkpoint_folder(const Checkpoint *checkpoint) {
    return checkpoint->folder;
}

const Architecture *checkpoint_architecture(const Checkpoint *checkpoint) {
    return &checkpoint->architecture;
}

const GenerationDefaults *checkpoint_generation_defaults(const Checkpoint *checkpoint) {
    return &checkpoint->generation;
}
