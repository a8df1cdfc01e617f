/* Names what two hosts disagree about. */
#include "cluster/compatibility.h"

enum {
    MAX_NAMED = 4
};

typedef struct Differences {
    long long host;
    int count;
    Buffer text;
} Differences;

static void append_value(Buffer *text, const json_t *value) {
    AUTO_BUFFER written = {0};
    if (value)
        buffer_append_json(&written, value);
    buffer_printf(text, "%.48s", value ? written.data : "absent");
}

/* Either value may be NULL. The depth is bounded by the parser that read the follower's. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static void compare(Differences *found, const char *name, json_t *leader, json_t *follower) {
    if (json_is_object(leader) && json_is_object(follower)) {
        json_auto_t *both = json_copy(leader);
        json_object_update_missing(both, follower);
        const char *key;
        const json_t *unused;
        json_object_foreach (both, key, unused) {
            AUTO_FREE char *inner = string_format("%s%s%s", name, *name ? ": " : "", key);
            compare(found, inner, json_object_get(leader, key), json_object_get(follower, key));
        }
    } else if (!json_equal(leader, follower) && ++found->count <= MAX_NAMED) {
        buffer_printf(&found->text, "%s%s is ", found->count > 1 ? "; " : "", name);
        append_value(&found->text, follower);
        buffer_printf(&found->text, " on host %lld and ", found->host);
        append_value(&found->text, leader);
        buffer_append_string(&found->text, " on the leader");
    }
}

bool compatibility_check(json_t *leader, json_t *follower, int hosts, Error *error) {
    Differences found = {.host = json_integer_value(json_member(follower, "host"))};
    compare(&found, "", json_member(leader, "terms"), json_member(follower, "terms"));
    if (found.count > MAX_NAMED)
        buffer_printf(&found.text, "; and %d more", found.count - MAX_NAMED);
    AUTO_BUFFER text = found.text;
    if (found.count > 0)
        return fail(error, ERROR_INVALID, "%s", text.data);
    if (found.host < 1 || found.host >= hosts)
        return fail(error, ERROR_INVALID, "its cluster.host must be from 1 to %d", hosts - 1);
    return true;
}
