#include <stdlib.h>

#include "model/order.h"

ColumnOrder *order_new(const StoredMatrix *matrix, const int32_t *blocks, int count) {
    int block_count = (int)divide_up(matrix->shape.columns, matrix->block_columns);
    AUTO_FREE int *sizes = allocate(block_count, sizeof *sizes);
    AUTO_FREE int *next_places = allocate(block_count, sizeof *next_places);
    for (int column = 0; column < count; column++)
        sizes[blocks[column]]++;

    ColumnOrder *order = allocate(1, sizeof *order);
    for (int block = 0; block < block_count; block++) {
        int padded = (int)round_up(sizes[block], GROUP_MULTIPLE);
        next_places[block] = order->width;
        order->width += padded;
        order->group = (int)greatest_common_divisor(order->group, padded);
    }

    order->columns = allocate(order->width, sizeof *order->columns);
    order->blocks = allocate(order->width / order->group, sizeof *order->blocks);
    for (int place = 0; place < order->width; place++)
        order->columns[place] = -1;
    for (int column = 0; column < count; column++) {
        int place = next_places[blocks[column]]++;
        order->columns[place] = column;
        order->blocks[place / order->group] = blocks[column];
    }
    return order;
}

void order_free(ColumnOrder *order) {
    if (!order)
        return;
    free(order->columns);
    free(order->blocks);
    free(order);
}

int order_widest(Share columns, int group) {
    int64_t padding = divide_up(columns.total, group) * (GROUP_MULTIPLE - 1);
    return (int)round_up(MIN(columns.padded + padding, columns.total), GROUP_MULTIPLE);
}
