/* Activation order. GPTQ may make each group of columns that lie anywhere in a matrix, but products want a
 * group's columns side by side. So a rank sorts its columns by group as they load, and the forward pass puts
 * the product's input in the same order. */
#pragma once

#include "model/share.h"

/* A rank may hold any number of a group's columns, so each group is padded to a multiple of GROUP_MULTIPLE.
 */
typedef struct ColumnOrder {
    int width;        /* with the padding */
    int group;        /* as in a Tensor */
    int32_t *columns; /* [width]: which of the rank's columns goes there, or -1 for padding */
    int32_t *blocks;  /* [width / group]: the stored block whose scale they take */
} ColumnOrder;

/* `blocks` has each of the rank's `count` columns' block; there is one column at least. */
ColumnOrder *order_new(const StoredMatrix *matrix, const int32_t *blocks, int count);
void order_free(ColumnOrder *order);
/* The most that a rank's columns can come to, in any order of groups of this size. */
int order_widest(Share columns, int group);
