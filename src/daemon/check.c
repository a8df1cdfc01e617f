/* What `tpd check` and a reload both check. */
#include "daemon/access.h"
#include "tpd/api.h"
#include "tpd/http.h"
#include "tpd/text.h"

bool daemon_check_keys(const Config *config, Error *error) {
    CLEANUP(keys_free) Keys api_keys = {0};
    CLEANUP(keys_free) Keys admin_keys = {0};
    return access_read(config, (Credential[CREDENTIAL_COUNT]){0}, &api_keys, &admin_keys, error);
}

static bool check_text(const char *folder, Error *error) {
    Tokenizer *tokenizer = tokenizer_load(folder, error);
    if (!tokenizer)
        return false;
    tokenizer_free(tokenizer);

    ChatTemplate *chat = chat_template_load(folder, error);
    if (!chat)
        return false;
    chat_template_free(chat);
    return true;
}

bool daemon_check(const Config *config, const Checkpoint *checkpoint, Error *error) {
    return http_check_address(config->listen, error) && check_text(checkpoint_folder(checkpoint), error);
}
