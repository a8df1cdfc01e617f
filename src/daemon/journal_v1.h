/* The migration of the request journal's version 1, whose entries were structs as they lay in memory. */
#pragma once

#include "tpd/checkpoint.h"
#include "tpd/journal.h"

/* Rewrites each entry of version 1 as records, before any is claimed. A kill leaves an entry in one version
 * or the other, and the next process does the rest. */
void journal_v1_migrate(Journal *journal, const Checkpoint *checkpoint);
