/* A CPU and a GPU side by side, so that a test can run one operation on both and compare. */
#pragma once

#include "tpd/device.h"
#include "unit.h"

typedef enum Side {
    SIDE_CPU,
    SIDE_GPU,
    SIDE_COUNT
} Side;

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name to declare */
#define EACH_SIDE(side) for (int side = 0; side < SIDE_COUNT; side++)

#define ON_BOTH(twins, operation, ...)                                                                       \
    EACH_SIDE (side)                                                                                         \
    (twins)->devices[side]->ops->operation((twins)->devices[side], __VA_ARGS__)

/* One test for each entry of a table. */
#define CASE(test, index)                                                                                    \
    { #test "_" #index, test, NULL, NULL, (void *)(index) }

typedef struct Twins {
    DataType type; /* of the weights, and of the GPU's activations */
    DeviceLimits limits;
    Fault fault;
    CommGroup *groups[SIDE_COUNT];
    Comm *comms[SIDE_COUNT];
    Progress *progress[SIDE_COUNT];
    Device *devices[SIDE_COUNT];
    Step *step;
    int disagreements;
    Sampled results[SIDE_COUNT][STEP_MAX_SEQUENCES];
} Twins;

/* The same values on both sides. */
typedef struct Pair {
    Tensor on[SIDE_COUNT];
} Pair;

typedef enum Role {
    ROLE_ACTIVATION,
    ROLE_WEIGHT,
    ROLE_F32
} Role;

Twins *twins_open(DataType type, DeviceLimits limits);
void twins_close(Twins *twins);
void skip_without_fp8_units(void);
/* True, with a message, for a product of more multiplications than TPD_TEST_LARGEST_PRODUCT. */
bool is_left_out(int rows, int outputs, int depth);

/* Seeded, and uniform between -1 and 1. */
float random_value(void);
void pair_pack(Twins *twins, Pair weight); /* which the next two do for ROLE_WEIGHT */
Pair pair_from(Twins *twins, Role role, int rows, int columns, const float *values);
/* A scale of NAN makes an output in which any element that was not written shows. */
Pair pair_random(Twins *twins, Role role, int rows, int columns, float scale);
/* Gives the first `rows` new values, and makes NaNs of the others. */
void pair_refill(Twins *twins, Pair pair, int rows, float scale);
float *pair_download(Twins *twins, Pair pair, Side side);

void twins_begin_step(Twins *twins);
void twins_finish_step(Twins *twins); /* fills `results` */

/* Each element of the first `rows` is within `roundings` of the GPU's type, at its row's largest magnitude.
 */
void assert_twins_agree(Twins *twins, Pair pair, int rows, float roundings);
/* The same comparison, of the first `columns`. It prints the largest error, and a failure shows only when the
 * twins are closed, so that one run tells of every case. */
PRINTF(6)
void expect_twins_agree(Twins *twins, Pair pair, int rows, int columns, float roundings, const char *name,
                        ...);
