/* `tpd serve` whose thread for pictures crashes at each one. The linker sends its picture_make_tiles() here.
 */
#include <stdlib.h>

#include "tpd/image.h"

/* NOLINTBEGIN: the linker chooses the name */
uint8_t *__wrap_picture_make_tiles(const Picture *picture, Error *error);
uint8_t *__wrap_picture_make_tiles(const Picture *picture, Error *error) {
    abort();
}
/* NOLINTEND */
