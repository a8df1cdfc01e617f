/* A client of the Hugging Face hub, for one model.
 *
 * ERROR_UNAVAILABLE means that the hub could not be reached or was failing, even after retries.
 * ERROR_INVALID means that it answered, and refused. */
#pragma once

#include "tpd/base.h"

enum {
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
    UNKNOWN_SIZE = -1,
};

typedef struct Hub {
    const char *model; /* ORG/NAME */
    char *endpoint;
    Buffer authorization; /* a header line, or empty */
    int stall_seconds;
    int attempts; /* in a row that bring no new bytes, before a request fails */
} Hub;

/* Reads HF_ENDPOINT, HF_HUB_DOWNLOAD_TIMEOUT, and the token from HF_TOKEN or its file. */
bool hub_open(Hub *hub, const char *model, Error *error);
void hub_close(Hub *hub);

/* Whether `text` is that many hexadecimal digits, and so also safe as a file's name. */
bool hub_is_hash(const char *text, size_t digits);

/* The hub's description of a revision, in which "sha" is a valid commit and "siblings" lists the files. */
json_t *hub_describe_revision(const Hub *hub, const char *revision, Error *error);

typedef struct HubFile {
    const char *commit;
    const char *name;
    char hash[SHA256_DIGITS + 1]; /* SHA-256 for a file in Git LFS, else the SHA-1 of Git's blob */
    int64_t size;                 /* or UNKNOWN_SIZE */
} HubFile;

/* Fills in `hash` and `size`. */
bool hub_describe_file(const Hub *hub, HubFile *file, Error *error);

/* Appends what `descriptor` lacks of the file, showing progress on standard error. It must have O_APPEND. */
bool hub_download(const Hub *hub, const HubFile *file, int descriptor, Error *error);
