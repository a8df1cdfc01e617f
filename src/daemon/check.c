/* What `tpd check` and a reload both check. */
#include "api/served_model.h"
#include "daemon/access.h"
#include "tpd/api.h"
#include "tpd/http.h"

bool daemon_check_keys(const Config *config, Error *error) {
    CLEANUP(keys_free) Keys api_keys = {0};
    CLEANUP(keys_free) Keys admin_keys = {0};
    return access_read(config, (Credential[CREDENTIAL_COUNT]){0}, &api_keys, &admin_keys, error);
}

bool daemon_check(const Config *config, const Checkpoint *checkpoint, Error *error) {
    if (!http_check_address(config->listen, error))
        return false;
    const char *folder = checkpoint_folder(checkpoint);
    CLEANUP(served_model_free)
    ServedModel model = {.defaults = config->defaults, .tokenizer = tokenizer_load(folder, error)};
    return model.tokenizer && served_model_load_template(&model, folder, config->chat_template, error);
}
