/* What every C test includes first: cmocka, with the headers that it needs before it. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

/* cmocka's fail() gives way to the project's; tests use fail_msg(). */
#undef fail
#undef fail_msg
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__))

#include "tpd/base.h"

#define assert_contains(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr(text, part))                                                                             \
            fail_msg("\"%s\" does not contain \"%s\"", text, part);                                          \
    } while (0)

/* For a call that takes `&error`: shows the message when it fails. */
#define assert_succeeds(call, error)                                                                         \
    do {                                                                                                     \
        if (!(call))                                                                                         \
            fail_msg("%s", (error).message);                                                                 \
    } while (0)
