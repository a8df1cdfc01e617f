/* Conversion between element types, over every 16-bit value and every point at which rounding changes. */
#include <math.h>

#include "unit.h"

#include "tpd/device.h"

enum {
    VALUES = 1 << 16,
    SIGN = 1 << 15,
};

typedef struct Format {
    DataType type;
    int fraction_bits;
    int bias;
    int infinity;
} Format;

static Format f16 = {TYPE_F16, 10, 15, 0x7C00};
static Format bf16 = {TYPE_BF16, 7, 127, 0x7F80};

/* For bits without a sign. Infinity counts as the power of two that it replaces. */
static double value_of(const Format *format, int bits) {
    int exponent = bits >> format->fraction_bits, fraction = bits & ((1 << format->fraction_bits) - 1);
    int significand = exponent > 0 ? fraction + (1 << format->fraction_bits) : fraction;
    return ldexp(significand, MAX(exponent, 1) - format->bias - format->fraction_bits);
}

static int narrowed(const Format *format, float value) {
    uint16_t bits;
    convert_elements(&bits, format->type, &value, TYPE_F32, 1);
    return bits;
}

static void every_value_widens_exactly_and_comes_back(void **state) {
    const Format *format = *state;
    static uint16_t all[VALUES], returned[VALUES];
    static float wide[VALUES];
    for (int i = 0; i < VALUES; i++)
        all[i] = (uint16_t)i;
    convert_elements(wide, TYPE_F32, all, format->type, VALUES);
    convert_elements(returned, format->type, wide, TYPE_F32, VALUES);
    for (int i = 0; i < VALUES; i++) {
        int magnitude = i & ~SIGN;
        if (magnitude > format->infinity) {
            assert_true(isnan(wide[i]) && (returned[i] & ~SIGN) > format->infinity);
            continue;
        }
        double expected = magnitude == format->infinity ? INFINITY : value_of(format, magnitude);
        assert_true(wide[i] == (i & SIGN ? -expected : expected));
        assert_int_equal(returned[i], i);
    }
}

static void narrowing_rounds_to_nearest_even(void **state) {
    const Format *format = *state;
    for (int low = 0; low < format->infinity; low++) {
        float middle = (float)((value_of(format, low) + value_of(format, low + 1)) / 2);
        assert_int_equal(narrowed(format, nextafterf(middle, 0)), low);
        assert_int_equal(narrowed(format, middle), low + low % 2);
        assert_int_equal(narrowed(format, -nextafterf(middle, INFINITY)), SIGN | (low + 1));
    }
    assert_int_equal(narrowed(format, 0x1.fffffep127f), format->infinity);
}

static void a_ragged_count_writes_nothing_beyond_it(void **state) {
    uint16_t ones[40], converted[40] = {0};
    for (int i = 0; i < 40; i++)
        ones[i] = 0x3F80;
    convert_elements(converted, TYPE_F16, ones, TYPE_BF16, 35);
    for (int i = 0; i < 40; i++)
        assert_int_equal(converted[i], i < 35 ? 0x3C00 : 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_value_widens_exactly_and_comes_back, &f16),
        cmocka_unit_test_prestate(every_value_widens_exactly_and_comes_back, &bf16),
        cmocka_unit_test_prestate(narrowing_rounds_to_nearest_even, &f16),
        cmocka_unit_test_prestate(narrowing_rounds_to_nearest_even, &bf16),
        cmocka_unit_test(a_ragged_count_writes_nothing_beyond_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
