/* Whose tile the vision tower works on.
 *
 * The device holds one tile: its activations while the stages run, and then its features. A prompt stops
 * before a tile until that is encoded. The tile keeps the tower for as long as a running sequence is about to
 * read it, so sequences that share an image share the work. What the prefix cache supplies is never encoded.
 */
#pragma once

#include "sequence.h"

typedef struct Encoder {
    EncoderLimits limits;
    int step_tokens;
    ImageDigest digest; /* of the device's tile */
    int tile;
    int stages; /* that planned steps run on it */

    /* For the step being planned. */
    bool is_taken;
    const Sequence *client; /* for which it runs stages */
    const uint8_t *pixels;  /* that the first one reads */
} Encoder;

/* Before each step: once, and then for each running sequence. */
void encoder_begin_step(Encoder *encoder);
void encoder_note(Encoder *encoder, const Sequence *sequence);
/* How far the sequence can go towards `end` in this step, perhaps nowhere. May add stages to the step. */
int encoder_advance(Encoder *encoder, const Sequence *sequence, int end, Step *step);
/* Whether the sequence stands at a tile that is encoded. */
bool encoder_is_ready(const Encoder *encoder, const Sequence *sequence);
/* Once the step has all its rows. `ids` are its sequences' jobs. */
void encoder_end_step(const Encoder *encoder, Step *step, uint64_t *ids);
