/* Loads a rank's slices, one piece of the device's upload memory at a time. One thread copies from the page
 * cache far more slowly than a GPU accepts, so several readers fill each piece. */
#include <sched.h>
#include <string.h>

#include "model/layout.h"

enum {
    MAX_READERS = 8,
    MIN_READER_BYTES = 1 << 20, /* below this, starting a thread costs more than it saves */
};

/* Some consecutive rows of a slice, and the thread that reads them. */
typedef struct Reader {
    const Slice *slice;
    IndexRange rows;   /* counted within the slice; may reach into its padding */
    char *destination; /* [rows.count][slice->columns.padded] */
    pthread_t thread;
    bool has_thread;
    bool succeeded;
    Error error;
} Reader;

static size_t row_bytes(const Slice *slice) {
    return slice->columns.padded * type_size(slice->type);
}

static bool read_rows(const Slice *slice, IndexRange rows, char *destination, Error *error) {
    IndexRange columns = slice->columns.own;
    IndexRange stored = {slice->rows.own.first + rows.first,
                         MAX(MIN(rows.count, slice->rows.own.count - rows.first), 0)};
    if (stored.count < rows.count || columns.count < slice->columns.padded)
        memset(destination, 0, rows.count * row_bytes(slice));

    DataType stored_type = checkpoint_tensor_type(slice->tensor);
    if (stored_type == slice->type)
        return checkpoint_read(slice->tensor, stored, columns, destination, slice->columns.padded, error);

    size_t stored_row_bytes = columns.count * type_size(stored_type);
    AUTO_FREE char *scratch = reallocate(NULL, stored.count, stored_row_bytes);
    if (!checkpoint_read(slice->tensor, stored, columns, scratch, columns.count, error))
        return false;
    for (int row = 0; row < stored.count; row++)
        convert_elements(destination + row * row_bytes(slice), slice->type, scratch + row * stored_row_bytes,
                         stored_type, columns.count);
    return true;
}

static void *run_reader(void *argument) {
    Reader *reader = argument;
    reader->succeeded = read_rows(reader->slice, reader->rows, reader->destination, &reader->error);
    return NULL;
}

static int count_readers(size_t bytes) {
    cpu_set_t cores;
    int usable = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_READERS;
    return MAX(MIN(MIN(usable, MAX_READERS), (int)(bytes / MIN_READER_BYTES)), 1);
}

static bool fill_piece(const Slice *slice, IndexRange rows, char *piece, Error *error) {
    Reader readers[MAX_READERS];
    int count = count_readers(rows.count * row_bytes(slice));
    for (int i = 0; i < count; i++) {
        int first = rows.count * i / count, end = rows.count * (i + 1) / count;
        Reader *reader = &readers[i];
        *reader = (Reader){.slice = slice, .rows = {rows.first + first, end - first}};
        reader->destination = piece + first * row_bytes(slice);
        /* This thread takes the last part, and any for which no other thread can be had. */
        reader->has_thread =
            i + 1 < count && thread_start(&reader->thread, "reader", run_reader, reader, &reader->error);
        if (!reader->has_thread)
            run_reader(reader);
    }

    bool succeeded = true;
    for (int i = 0; i < count; i++) {
        if (readers[i].has_thread)
            pthread_join(readers[i].thread, NULL);
        if (!readers[i].succeeded) {
            *error = readers[i].error;
            succeeded = false;
        }
    }
    return succeeded;
}

static bool load_piece(Device *device, const Slice *slice, IndexRange rows, void *destination, Error *error) {
    char *piece = device->ops->upload_begin(device, destination, rows.count * row_bytes(slice));
    if (piece) {
        bool filled = fill_piece(slice, rows, piece, error);
        device->ops->upload_end(device);
        if (!filled)
            return false;
    }
    if (device->failed)
        *error = device->error;
    return !device->failed;
}

bool model_load(Model *model, LoadObserver *observer, void *context, Error *error) {
    Placement frequencies = model->weights[0][WEIGHT_FREQUENCIES];
    device_upload(model->device, model->weight_block + frequencies.offset, model->architecture->frequencies,
                  frequencies.columns * sizeof(float));

    for (const Slice *slice = model->slices; slice < model->slices + model->slice_count; slice++) {
        int piece_rows = (int)(UPLOAD_MAX_BYTES / row_bytes(slice));
        for (int first = 0; first < slice->rows.padded; first += piece_rows) {
            IndexRange rows = {first, MIN(piece_rows, slice->rows.padded - first)};
            size_t offset = slice->offset + first * row_bytes(slice);
            if (!load_piece(model->device, slice, rows, model->weight_block + offset, error))
                return false;
            if (!observer(context, offset + rows.count * row_bytes(slice)))
                return fail(error, ERROR_FAULT, "loading the weights was stopped");
        }
    }
    return true;
}
