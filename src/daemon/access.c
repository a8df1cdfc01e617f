/* Which file or credential each kind of key comes from. */
#include "daemon/access.h"

#include <stdlib.h>

const char *const credential_names[CREDENTIAL_COUNT] = {
    [CREDENTIAL_API_KEYS] = "api-keys",
    [CREDENTIAL_ADMIN_KEY] = "admin-key",
};

void credentials_free(Credential credentials[CREDENTIAL_COUNT]) {
    for (Credential *credential = credentials; credential < credentials + CREDENTIAL_COUNT; credential++) {
        free(credential->source);
        buffer_free(&credential->text);
        credential->source = NULL;
    }
}

static bool read_keys(Keys *keys, const char *path, const Credential *credential, Error *error) {
    if (!credential->source || (path && !config_is_credential(path)))
        return keys_read(keys, path, error);
    return config_credential_is_blank(&credential->text) ||
           keys_parse(keys, &credential->text, credential->source, error);
}

bool access_read(const Config *config, const Credential credentials[CREDENTIAL_COUNT], Keys *api_keys,
                 Keys *admin_keys, Error *error) {
    if (!read_keys(api_keys, config->api_key_file, &credentials[CREDENTIAL_API_KEYS], error) ||
        !read_keys(admin_keys, config->admin_key_file, &credentials[CREDENTIAL_ADMIN_KEY], error))
        return false;
    return api_keys->count > 0 || !config->require_api_key ||
           fail(error, ERROR_INVALID,
                "\"require_api_key\" is set, but there is no key; set \"api_key_file\", or give the service "
                "the credential api-keys");
}

void access_log(const Keys *api_keys) {
    if (api_keys->count == 0)
        log_info("requests need no API key");
    else
        log_info("requests need an API key; there %s %zu", api_keys->count == 1 ? "is" : "are",
                 api_keys->count);
}
