/* Host allocations that cannot fail, and the growable containers built on them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tpd/base.h"

static void *require(void *memory) {
    if (!memory) {
        fputs("tpd: out of host memory\n", stderr);
        abort();
    }
    return memory;
}

void *allocate(size_t count, size_t size) {
    return require(calloc(count ? count : 1, size ? size : 1));
}

void *reallocate(void *memory, size_t count, size_t size) {
    return require(reallocarray(memory, count ? count : 1, size ? size : 1));
}

void *duplicate(const void *memory, size_t count, size_t size) {
    void *copy = reallocate(NULL, count, size);
    if (count > 0)
        memcpy(copy, memory, count * size);
    return copy;
}

char *string_copy(const char *text) {
    return require(strdup(text));
}

char *string_format(const char *format, ...) {
    Buffer text = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    return text.data;
}

void *array_reserve(void *array, size_t *capacity, size_t needed, size_t item_size) {
    if (array && needed <= *capacity)
        return array;
    *capacity = MAX(MAX(needed, 8), *capacity * 2);
    return reallocate(array, *capacity, item_size);
}

void free_pointer(void *address_of_pointer) {
    free(*(void **)address_of_pointer);
}

/* Lengthens the buffer and returns where the new bytes go. */
static char *buffer_extend(Buffer *buffer, size_t length) {
    buffer->data = array_reserve(buffer->data, &buffer->capacity, buffer->length + length + 1, 1);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
    return buffer->data + buffer->length - length;
}

void buffer_append(Buffer *buffer, const void *bytes, size_t length) {
    char *room = buffer_extend(buffer, length);
    if (length > 0)
        memcpy(room, bytes, length);
}

void buffer_append_string(Buffer *buffer, const char *text) {
    buffer_append(buffer, text, strlen(text));
}

void buffer_append_byte(Buffer *buffer, char byte) {
    *buffer_extend(buffer, 1) = byte;
}

void buffer_vprintf(Buffer *buffer, const char *format, va_list arguments) {
    char *text = NULL;
    int length = vasprintf(&text, format, arguments);
    buffer_append(buffer, require(length < 0 ? NULL : text), length);
    free(text);
}

void buffer_printf(Buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(buffer, format, arguments);
    va_end(arguments);
}

void buffer_drop_front(Buffer *buffer, size_t length) {
    if (length == 0)
        return;
    buffer->length -= length;
    memmove(buffer->data, buffer->data + length, buffer->length + 1);
}

void buffer_truncate(Buffer *buffer, size_t length) {
    if (length >= buffer->length)
        return;
    buffer->length = length;
    buffer->data[length] = '\0';
}

const char *buffer_string(const Buffer *buffer) {
    return buffer->data ? buffer->data : "";
}

void buffer_free(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}

void token_list_append(TokenList *list, int32_t id) {
    list->ids = array_reserve(list->ids, &list->capacity, list->count + 1, sizeof *list->ids);
    list->ids[list->count++] = id;
}

void token_list_free(TokenList *list) {
    free(list->ids);
    *list = (TokenList){0};
}
