/* Writes one model's folder in the Hugging Face cache, so that huggingface_hub can share it:
 *
 *   blobs/HASH                 a file's contents, which appear here only once they are verified
 *   blobs/HASH.incomplete      a download to resume
 *   snapshots/COMMIT/NAME      a link to a blob
 *   refs/REVISION              the commit that a branch or tag stood at
 *   ../.locks/FOLDER/HASH.lock held by whoever downloads that blob */
#pragma once

#include "cli/hub.h"

/* Whether a name can be joined to a folder and put in a URL as it is, without leading anywhere else. */
bool hub_cache_is_safe_name(const char *name);

/* Brings one file into the commit's snapshot, unless it is there. */
bool hub_cache_fetch(const char *folder, const Hub *hub, const char *commit, const char *name, Error *error);

bool hub_cache_write_reference(const char *folder, const char *revision, const char *commit, Error *error);
/* The path of the snapshot that a revision last stood for, or NULL. The caller frees it. */
char *hub_cache_snapshot(const char *folder, const char *revision);
