/* What `pull`, `status` and `bench` share: libcurl, set up the same way, and bearer tokens. */
#pragma once

#include <curl/curl.h>

#include "tpd/base.h"

/* Call once, before anything else here. libcurl is shut down when the process exits. */
bool transfer_start_library(Error *error);

/* A handle that trusts the authorities in CURL_CA_BUNDLE or SSL_CERT_FILE, if set, follows no redirect, and
 * gives up after `stall_seconds` without a byte. A failure's description goes into `problem`. */
CURL *transfer_new(const char *url, int stall_seconds, char problem[CURL_ERROR_SIZE]);

/* A variable of the environment, or NULL when it is unset or empty. */
const char *transfer_setting(const char *name);

/* Appends the header line for the first word of `text`, or nothing if it has none. */
void transfer_authorization(Buffer *header, const char *text);

/* Appends the message in an error's JSON body, as the hub or OpenAI shape it, after a colon. */
void transfer_append_reason(Buffer *message, const char *body, size_t length);
