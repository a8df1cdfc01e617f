/* Small files and folders. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tpd/base.h"

bool file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool file_read(const char *path, size_t max_bytes, Buffer *contents, Error *error) {
    AUTO_CLOSE int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return fail(error, ERROR_INVALID, "cannot open %s: %m", path);

    char block[32768];
    for (size_t total = 0;;) {
        ssize_t length = read(file, block, sizeof block);
        if (length < 0 && errno == EINTR)
            continue;
        if (length < 0)
            return fail(error, ERROR_INVALID, "cannot read %s: %m", path);
        total += length;
        if (total > max_bytes)
            return fail(error, ERROR_INVALID, "%s is larger than the limit of %zu bytes", path, max_bytes);
        buffer_append(contents, block, length);
        if (length == 0)
            return true;
    }
}

bool directory_create(const char *path, Error *error) {
    AUTO_FREE char *partial = string_format("%s/", path);
    for (char *slash = strchr(partial + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!file_exists(partial) && mkdir(partial, 0755) < 0 && errno != EEXIST)
            return fail(error, ERROR_UNAVAILABLE, "cannot create %s: %m", partial);
        *slash = '/';
    }
    return true;
}

void descriptor_close(int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}
