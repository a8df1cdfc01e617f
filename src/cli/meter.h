/* A download's progress on standard error: one line that is redrawn on a terminal, an occasional one in a
 * log. */
#pragma once

#include "tpd/base.h"

typedef struct Meter {
    const char *name;
    int64_t first; /* the bytes that were there at the start */
    int64_t total; /* negative if unknown */
    double started;
    double shown; /* when last */
    bool on_terminal;
    bool line_is_open;
} Meter;

Meter meter_start(const char *name, int64_t done, int64_t total);
void meter_show(Meter *meter, int64_t done); /* cheap to call often */
void meter_break_line(Meter *meter);         /* before anything else is printed */
void meter_finish(Meter *meter, int64_t done);
