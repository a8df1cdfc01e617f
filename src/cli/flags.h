/* The command-line parser that all commands share. A command describes itself in a table, which is also its
 * --help. Values are written `--name VALUE` or `--name=VALUE`, and point into argv. */
#pragma once

#include "tpd/base.h"

typedef enum FlagKind {
    FLAG_SWITCH,           /* takes no value; sets `on` */
    FLAG_TEXT,             /* sets `text` */
    FLAG_INTEGER,          /* sets `integer`, from `minimum` to `maximum` */
    FLAG_LIST,             /* may be repeated; appends to `list` */
    FLAG_OPERAND,          /* a required word that is no flag, such as ORG/NAME; sets `text` */
    FLAG_OPTIONAL_OPERAND, /* one that may be left out; it comes after the required ones */
} FlagKind;

/* All zeroes is an empty list. The command frees `items`. */
typedef struct FlagList {
    const char **items;
    size_t count;
    size_t capacity;
} FlagList;

/* A target keeps its value, the default, when the flag is not given. */
typedef struct Flag {
    FlagKind kind;
    const char *name;        /* "--config"; for an operand, "ORG/NAME" */
    const char *placeholder; /* "FILE"; "" for a switch or an operand */
    const char *help;
    union {
        bool *on;
        const char **text;
        int *integer;
        FlagList *list;
    };
    int minimum;
    int maximum;
} Flag;

/* Fills in the targets from a command's arguments. --help prints `summary` and the table, and exits 0. */
bool flags_parse(int argc, char **argv, const char *summary, const Flag *flags, size_t flag_count,
                 Error *error);
