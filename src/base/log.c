/* The log. Each entry is one write(2), with no lock and no allocation, so the fault path may use it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tpd/base.h"

/* $JOURNAL_STREAM is inherited even when standard error has been redirected, so compare the two. */
bool log_goes_to_journal(void) {
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    char identity[48];
    snprintf(identity, sizeof identity, "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(identity, stream) == 0;
}

void log_write(LogLevel level, const char *format, ...) {
    char message[2000];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    /* A control character from a file name or a client must not start an entry of its own. */
    for (char *at = message; *at; at++)
        if ((unsigned char)*at < ' ')
            *at = ' ';

    const char *label = level == LEVEL_ERROR ? "error: " : level == LEVEL_WARNING ? "warning: " : "";
    char line[sizeof message + 32];
    int length = log_goes_to_journal() ? snprintf(line, sizeof line, "<%d>%s\n", level, message)
                                       : snprintf(line, sizeof line, "tpd: %s%s\n", label, message);
    ssize_t written = write(STDERR_FILENO, line, length);
    (void)written; /* there is nowhere left to report a failure */
}
