/* The keys in force, from the configuration's files or systemd's credentials. Any one thread at a time. */
#pragma once

#include "api/keys.h"
#include "tpd/daemon.h"

/* What a credential's source holds now. systemd copies that only when a process starts, so `tpd reload`
 * brings it. All zeroes leaves systemd's copy in force. */
typedef struct Credential {
    char *source;
    Buffer text;
} Credential;

void credentials_free(Credential credentials[CREDENTIAL_COUNT]);

/* Fails without API keys if the configuration requires them. Both are to be freed after a failure too. */
bool access_read(const Config *config, const Credential credentials[CREDENTIAL_COUNT], Keys *api_keys,
                 Keys *admin_keys, Error *error);
/* Says whether requests need a key. */
void access_log(const Keys *api_keys);
