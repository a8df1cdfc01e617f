/* The table of configuration keys. */
#pragma once

#include "tpd/config.h"

typedef enum KeyType {
    KEY_STRING,  /* char *, never empty */
    KEY_PATH,    /* a string, in which a leading ~/ is the home directory */
    KEY_BOOLEAN, /* bool */
    KEY_SWITCH,  /* Switch */
    KEY_CHOICE,  /* an enum, whose values are the places of the key's words */
    KEY_INTEGER, /* int */
    KEY_NUMBER,  /* double */
    KEY_DEVICES, /* DeviceList */
    KEY_ORIGINS, /* char *, from a list */
    KEY_NAMES,   /* json_t *, a list of at least one string */
    KEY_OBJECT,  /* json_t *, whose members its reader checks */
} KeyType;

typedef struct ConfigKey {
    const char *name; /* a dot leads into a section: "nccl.library" */
    size_t offset;    /* of its field in Config */
    KeyType type;
    const char *fallback; /* the default, as a flag would spell it; NULL leaves a string unset */
    double minimum;       /* a number may also equal its default: that is how 0 comes to mean "automatic" */
    double maximum;
    const char *const *words; /* of a choice; the list ends in NULL */
} ConfigKey;

extern const ConfigKey config_keys[];
extern const size_t config_key_count;

/* The error names the nearest known key. */
const ConfigKey *config_key_find(const char *name, Error *error);
/* Whether `name` is an object of further keys, such as "watchdog". */
bool config_is_section(const char *name);
