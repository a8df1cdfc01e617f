/* Parses a command's flags by its table, and prints the table as help. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/flags.h"

static bool is_operand(const Flag *flag) {
    return flag->kind == FLAG_OPERAND || flag->kind == FLAG_OPTIONAL_OPERAND;
}

static void print_help(const char *command, const char *summary, const Flag *flags, size_t flag_count) {
    printf("usage: tpd %s [FLAG...]", command);
    for (size_t i = 0; i < flag_count; i++)
        if (is_operand(&flags[i]))
            printf(flags[i].kind == FLAG_OPERAND ? " %s" : " [%s]", flags[i].name);
    printf("\n\n%s\n\n", summary);

    for (size_t i = 0; i < flag_count; i++) {
        AUTO_FREE char *form = string_format("%s %s", flags[i].name, flags[i].placeholder);
        printf("  %-22s %s\n", form, flags[i].help);
    }
    printf("  %-22s %s\n", "--help", "Show this text");
}

static const Flag *find_flag(const Flag *flags, size_t flag_count, const char *name, size_t length) {
    for (size_t i = 0; i < flag_count; i++)
        if (strlen(flags[i].name) == length && strncmp(flags[i].name, name, length) == 0)
            return &flags[i];
    return NULL;
}

/* The operand that comes after `filled` others, or NULL. */
static const Flag *find_operand(const Flag *flags, size_t flag_count, size_t filled) {
    for (size_t i = 0; i < flag_count; i++)
        if (is_operand(&flags[i]) && filled-- == 0)
            return &flags[i];
    return NULL;
}

static bool set_integer(const Flag *flag, const char *value, Error *error) {
    char *end;
    errno = 0;
    long number = strtol(value, &end, 10);
    if (errno || end == value || *end || number < flag->minimum || number > flag->maximum)
        return fail(error, ERROR_USAGE, "%s takes a whole number from %d to %d, not \"%s\"", flag->name,
                    flag->minimum, flag->maximum, value);
    *flag->integer = (int)number;
    return true;
}

static void list_append(FlagList *list, const char *value) {
    list->items = array_reserve(list->items, &list->capacity, list->count + 1, sizeof *list->items);
    list->items[list->count++] = value;
}

/* `value` is NULL when none was given. */
static bool set_target(const Flag *flag, const char *value, Error *error) {
    if (flag->kind == FLAG_SWITCH) {
        *flag->on = true;
        return !value || fail(error, ERROR_USAGE, "%s takes no value", flag->name);
    }
    if (!value)
        return fail(error, ERROR_USAGE, "%s needs a value: %s %s", flag->name, flag->name, flag->placeholder);
    if (flag->kind == FLAG_INTEGER)
        return set_integer(flag, value, error);
    if (flag->kind == FLAG_LIST)
        list_append(flag->list, value);
    else
        *flag->text = value;
    return true;
}

bool flags_parse(int argc, char **argv, const char *summary, const Flag *flags, size_t flag_count,
                 Error *error) {
    const char *command = argv[0];
    size_t operand_count = 0;
    for (int at = 1; at < argc; at++) {
        const char *word = argv[at];
        if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(command, summary, flags, flag_count);
            exit(EXIT_SUCCESS);
        }

        bool is_flag = word[0] == '-';
        size_t name_length = strcspn(word, "=");
        const Flag *flag = is_flag ? find_flag(flags, flag_count, word, name_length)
                                   : find_operand(flags, flag_count, operand_count++);
        if (!flag)
            return fail(error, ERROR_USAGE, "%s \"%s\"; see \"tpd %s --help\"",
                        is_flag ? "unknown flag" : "unexpected argument", word, command);

        const char *value = NULL;
        if (!is_flag)
            value = word;
        else if (word[name_length] == '=')
            value = word + name_length + 1;
        else if (flag->kind != FLAG_SWITCH && at + 1 < argc && strncmp(argv[at + 1], "--", 2) != 0)
            value = argv[++at];
        if (!set_target(flag, value, error))
            return false;
    }

    const Flag *missing = find_operand(flags, flag_count, operand_count);
    if (missing && missing->kind == FLAG_OPERAND)
        return fail(error, ERROR_USAGE, "%s is missing; see \"tpd %s --help\"", missing->name, command);
    return true;
}
