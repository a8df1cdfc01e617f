/* `tpd serve` with constraints that are slow. Every third mask outlasts the engine's patience, and none is
 * made while the file $MASKS_BLOCKED exists. The linker sends the API's engine_submit() here. */
#include <stdlib.h>

#include "tpd/engine.h"

typedef struct SlowConstraint {
    Constraint constraint;
    Constraint *real;
    int masks;
} SlowConstraint;

static void advance(Constraint *constraint, int32_t token) {
    Constraint *real = ((SlowConstraint *)constraint)->real;
    real->advance(real, token);
}

static void write_mask(Constraint *constraint, uint32_t *allowed) {
    SlowConstraint *slow = (SlowConstraint *)constraint;
    if (slow->masks++ % 3 == 0)
        sleep_seconds(0.04);
    for (const char *flag = getenv("MASKS_BLOCKED"); flag && file_exists(flag);)
        sleep_seconds(0.01);
    slow->real->write_mask(slow->real, allowed);
}

static void free_both(Constraint *constraint) {
    Constraint *real = ((SlowConstraint *)constraint)->real;
    real->free(real);
    free(constraint);
}

static Constraint *copy_real(Constraint *constraint) {
    Constraint *real = ((SlowConstraint *)constraint)->real;
    return real->copy(real);
}

/* NOLINTBEGIN: the linker chooses the names */
void __real_engine_submit(Engine *engine, const Job *job);
void __wrap_engine_submit(Engine *engine, const Job *job);
void __wrap_engine_submit(Engine *engine, const Job *job) {
    Job slowed = *job;
    SlowConstraint slow = {
        {.advance = advance, .write_mask = write_mask, .free = free_both, .copy = copy_real},
        job->constraint,
        0};
    if (job->constraint)
        slowed.constraint = duplicate(&slow, 1, sizeof slow);
    __real_engine_submit(engine, &slowed);
}
/* NOLINTEND */
