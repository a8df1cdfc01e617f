/* A constraint that does its work under a name. The engine runs it on threads of its own, also while its job
 * is in no step. */
#include <stdlib.h>

#include "daemon/quarantine.h"

typedef struct NamedConstraint {
    Constraint outer;
    Constraint *inner;
    Quarantine *quarantine;
    uint64_t name;
} NamedConstraint;

static void advance(Constraint *constraint, int32_t token) {
    NamedConstraint *named = (NamedConstraint *)constraint;
    quarantine_enter(named->quarantine, named->name);
    named->inner->advance(named->inner, token);
    quarantine_leave(named->quarantine, named->name);
}

static void write_mask(Constraint *constraint, uint32_t *allowed) {
    NamedConstraint *named = (NamedConstraint *)constraint;
    quarantine_enter(named->quarantine, named->name);
    named->inner->write_mask(named->inner, allowed);
    quarantine_leave(named->quarantine, named->name);
}

static void free_named(Constraint *constraint) {
    NamedConstraint *named = (NamedConstraint *)constraint;
    named->inner->free(named->inner);
    free(named);
}

static Constraint *copy_named(Constraint *constraint) {
    NamedConstraint *copy = duplicate(constraint, 1, sizeof *copy);
    copy->inner = copy->inner->copy(copy->inner);
    return &copy->outer;
}

Constraint *quarantine_watch_constraint(Quarantine *quarantine, uint64_t name, Constraint *constraint) {
    NamedConstraint *named = allocate(1, sizeof *named);
    *named = (NamedConstraint){*constraint, constraint, quarantine, name};
    named->outer.advance = advance;
    named->outer.write_mask = write_mask;
    named->outer.free = free_named;
    named->outer.copy = copy_named;
    return &named->outer;
}
