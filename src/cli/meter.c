/* Prints a download's progress. */
#include "cli/meter.h"

#include <stdio.h>
#include <unistd.h>

Meter meter_start(const char *name, int64_t done, int64_t total) {
    double now = clock_seconds();
    return (Meter){.name = name,
                   .first = done,
                   .total = total,
                   .started = now,
                   .shown = now,
                   .on_terminal = isatty(STDERR_FILENO)};
}

static void append_size(Buffer *line, double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    size_t unit = 0;
    for (; bytes >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1000;
    buffer_printf(line, "%.*f %s", unit > 0, bytes, units[unit]);
}

static void draw(Meter *meter, int64_t done) {
    meter->shown = clock_seconds();
    AUTO_BUFFER line = {0};
    buffer_printf(&line, "%s: ", meter->name);
    append_size(&line, (double)done);
    if (meter->total > done) {
        buffer_append_string(&line, " of ");
        append_size(&line, (double)meter->total);
    }
    double seconds = meter->shown - meter->started;
    if (seconds >= 1 && done > meter->first) {
        buffer_append_string(&line, ", ");
        append_size(&line, (double)(done - meter->first) / seconds);
        buffer_append_string(&line, "/s");
    }
    fprintf(stderr, meter->on_terminal ? "\r%s\033[K" : "%s\n", line.data);
    meter->line_is_open = meter->on_terminal;
}

void meter_show(Meter *meter, int64_t done) {
    if (clock_seconds() - meter->shown >= (meter->on_terminal ? 0.2 : 10))
        draw(meter, done);
}

void meter_break_line(Meter *meter) {
    if (meter->line_is_open)
        fputc('\n', stderr);
    meter->line_is_open = false;
}

void meter_finish(Meter *meter, int64_t done) {
    draw(meter, done);
    meter_break_line(meter);
}
