/* A request's notes in the request journal: what another process cannot derive from the body again. They are
 * a plan, each prompt, and then each of the engine's events, as records (tpd/record.h) that start with their
 * kind. Any thread. */
#pragma once

#include "tpd/record.h"
#include "tpd/sched.h"

/* The values are stored. */
typedef enum NoteKind {
    NOTE_PLAN = 1,
    NOTE_PROMPT = 2,
    NOTE_EVENT = 3,
    NOTE_KEEP_ALIVE = 4, /* one was sent before the stream's first event */
    NOTE_IMAGES = 5,     /* after the prompt that has them; see images.h */
} NoteKind;

/* What was settled when the request was first read: chance, the clock, and the model and defaults then. */
typedef struct Plan {
    int version;    /* of the request journal in which it began. Of its sampling, 1 knows only the seed. */
    uint64_t model; /* checkpoint_content() */
    int64_t created;
    int max_tokens;
    size_t prompt_count;
    Sampling sampling;
    Penalties penalties;
    uint64_t template_digest;
    size_t choices_per_prompt; /* 0 from a process that did not note it */
} Plan;

void notes_write_plan(Buffer *notes, const Plan *plan);
void notes_write_prompt(Buffer *notes, const TokenList *prompt);
/* Not for FINISH_NOT_FINITE. The event's id is left out. */
void notes_write_event(Buffer *notes, size_t choice, const Event *event);
void notes_write_keep_alive(Buffer *notes);

/* False at the end of the notes, or if `notes->left` is not 0, at damage. */
bool notes_next(Record *notes, NoteKind *kind, Record *note);
Plan notes_read_plan(Record note);
size_t notes_read_prompt_length(Record note);
/* The notes have passed their checksum, but the engine trusts what it is given. So these two check. */
bool notes_read_prompt(Record note, int vocabulary, TokenList *prompt);
bool notes_read_event(Record note, int vocabulary, size_t *choice, Event *event);
