/* Loads a rank's slices, one piece of the device's upload memory at a time. One thread copies from the page
 * cache far more slowly than a GPU accepts, so each piece is cut into bands that several readers share. A
 * piece may hold part of one slice, or hundreds of experts. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "model/layout.h"

enum {
    MAX_READERS = 8,
    BAND_BYTES = 1 << 20, /* for less than this, starting a thread costs more than it saves */
};

typedef struct Band {
    const Slice *slice;
    Rectangle part;
} Band;

typedef struct Piece {
    size_t begin; /* in the weights' buffer */
    size_t end;
    char *memory;
    Band *bands; /* in the order of their offsets */
    size_t band_count;
    size_t band_capacity;
    Progress *progress; /* ticks for each band: a slow disk may take long over a whole piece */
} Piece;

/* Its bands are neighbours, so that two readers seldom fault in the same huge page. */
typedef struct Reader {
    const Piece *piece;
    size_t first_band;
    size_t end_band;
    pthread_t thread;
    bool has_thread;
    bool failed;
    Error error;
} Reader;

/* The first row that no piece has had yet. */
typedef struct Cursor {
    const Slice *slice;
    int row;
} Cursor;

static size_t row_offset(const Slice *slice, int row) {
    return slice->offset + row * slice_row_bytes(slice);
}

static void add_bands(Piece *piece, const Slice *slice, IndexRange rows) {
    bool by_columns = slice_is_transposed(slice);
    int64_t count = divide_up((int64_t)(rows.count * slice_row_bytes(slice)), BAND_BYTES);
    int length = by_columns ? slice->columns : rows.count;
    int step = (int)round_up(divide_up(length, count), by_columns ? GROUP_MULTIPLE : 1);
    for (int first = 0; first < length; first += step) {
        int size = MIN(step, length - first);
        Rectangle part = by_columns ? (Rectangle){rows, {first, size}}
                                    : (Rectangle){{rows.first + first, size}, {0, slice->columns}};
        piece->bands =
            array_reserve(piece->bands, &piece->band_capacity, piece->band_count + 1, sizeof(Band));
        piece->bands[piece->band_count++] = (Band){slice, part};
    }
}

/* Makes `piece` the one after itself: as many whole rows as fit, and the zeroes between them. */
static void plan_piece(Piece *piece, Cursor *cursor, const Slice *last) {
    piece->begin = piece->end;
    piece->band_count = 0;
    for (; cursor->slice <= last; *cursor = (Cursor){cursor->slice + 1, 0}) {
        const Slice *slice = cursor->slice;
        size_t used = row_offset(slice, cursor->row) - piece->begin;
        size_t fitting = used < UPLOAD_MAX_BYTES ? (UPLOAD_MAX_BYTES - used) / slice_row_bytes(slice) : 0;
        int count = MIN((int)fitting, slice->rows - cursor->row);
        if (count > 0)
            add_bands(piece, slice, (IndexRange){cursor->row, count});
        cursor->row += count;
        piece->end = MIN(row_offset(slice, cursor->row), piece->begin + UPLOAD_MAX_BYTES);
        if (cursor->row < slice->rows)
            return;
    }
}

static void clear_between_bands(const Piece *piece) {
    size_t covered = piece->begin;
    for (size_t i = 0; i < piece->band_count; i++) {
        const Band *band = &piece->bands[i];
        size_t begin = row_offset(band->slice, band->part.rows.first);
        if (begin > covered)
            memset(piece->memory + (covered - piece->begin), 0, begin - covered);
        covered = row_offset(band->slice, band->part.rows.first + band->part.rows.count);
    }
    memset(piece->memory + (covered - piece->begin), 0, piece->end - covered);
}

static void *run_reader(void *argument) {
    Reader *reader = argument;
    const Piece *piece = reader->piece;
    for (size_t i = reader->first_band; i < reader->end_band && !reader->failed; i++) {
        const Band *band = &piece->bands[i];
        char *rows = piece->memory + (row_offset(band->slice, band->part.rows.first) - piece->begin);
        reader->failed = !slice_read(band->slice, band->part, rows, &reader->error);
        progress_tick(piece->progress);
    }
    return NULL;
}

static int count_readers(size_t bytes) {
    cpu_set_t cores;
    int usable = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_READERS;
    return MAX(MIN(MIN(usable, MAX_READERS), (int)(bytes / BAND_BYTES)), 1);
}

static size_t band_bytes(const Band *band) {
    return band->part.rows.count * slice_row_bytes(band->slice) * band->part.columns.count /
           band->slice->columns;
}

static bool fill_piece(const Piece *piece, Error *error) {
    clear_between_bands(piece);
    Reader readers[MAX_READERS];
    size_t bytes = piece->end - piece->begin, given_bytes = 0, band = 0;
    int count = count_readers(bytes);
    for (int i = 0; i < count; i++) {
        Reader *reader = &readers[i];
        *reader = (Reader){.piece = piece, .first_band = band};
        while (band < piece->band_count && (i + 1 == count || given_bytes < bytes * (i + 1) / count))
            given_bytes += band_bytes(&piece->bands[band++]);
        reader->end_band = band;
        /* This thread is the last reader, and any for which no other thread can be had. */
        reader->has_thread =
            i + 1 < count && thread_start(&reader->thread, "reader", run_reader, reader, &reader->error);
        if (!reader->has_thread)
            run_reader(reader);
    }

    bool succeeded = true;
    for (int i = 0; i < count; i++) {
        if (readers[i].has_thread)
            pthread_join(readers[i].thread, NULL);
        if (readers[i].failed) {
            *error = readers[i].error;
            succeeded = false;
        }
    }
    return succeeded;
}

static bool load_piece(const Model *model, Piece *piece, Error *error) {
    Device *device = model->device;
    piece->memory =
        device->ops->upload_begin(device, model->buffers.weights + piece->begin, piece->end - piece->begin);
    if (piece->memory) {
        bool filled = fill_piece(piece, error);
        device->ops->upload_end(device);
        if (!filled)
            return false;
    }
    if (device->failed)
        *error = device->error;
    return !device->failed;
}

void model_pack(Model *model) {
    Device *device = model->device;
    for (int layer = 0; device->ops->pack && layer < model->architecture->layer_count; layer++) {
        for (Weight which = 0; which < WEIGHT_COUNT; which++) {
            Tensor weight = model_weight(model, layer, which);
            bool is_embedding_again = layer == 0 && which == WEIGHT_HEAD && model->architecture->tied;
            if (weight.rows > 0 && weight.type != TYPE_F32 && !is_embedding_again)
                device->ops->pack(device, weight);
        }
    }
}

bool model_load(Model *model, Progress *progress, LoadObserver *observer, void *context, Error *error) {
    for (int i = 0; i < model->architecture->rope_count; i++)
        device_upload(model->device, model->buffers.weights + model->ropes[i].offset,
                      model->architecture->ropes[i].frequencies, model->ropes[i].columns * sizeof(float));

    const Slice *last = &model->slices[model->slice_count - 1];
    Cursor cursor = {model->slices, 0};
    Piece piece = {.end = model->slices[0].offset, .progress = progress};
    bool loading = true;
    while (loading && cursor.slice <= last) {
        plan_piece(&piece, &cursor, last);
        loading =
            load_piece(model, &piece, error) &&
            (observer(context, piece.end) || fail(error, ERROR_FAULT, "loading the weights was stopped"));
    }
    free(piece.bands);
    if (loading)
        model_pack(model);
    return loading;
}
