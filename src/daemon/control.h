/* How `tpd reload` reaches a daemon: a Unix socket in the abstract namespace, named for the process. Anyone
 * could bind or call that name, so each side checks who the other is. One request, then one answer. */
#pragma once

#include "daemon/access.h"

/* A nonblocking listener, or -1. */
int control_listen(Error *error);
/* A client of root's or of the daemon's own user, or -1. */
int control_accept(int listener);
/* This one waits, for a few seconds at most. Replaces the credentials that the client brings. */
bool control_receive(int client, Credential credentials[CREDENTIAL_COUNT], Error *error);
void control_answer(int client, ReloadOutcome outcome, const char *text);
