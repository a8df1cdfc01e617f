/* Rounding to FP8 on the CPU, which the cache and the activations share. */
#include "rig.h"

static uint8_t to_fp8(double value) {
    uint8_t code;
    convert_elements(&code, TYPE_FP8, &(float){(float)value}, TYPE_F32, 1);
    return code;
}

static void every_code_comes_back_and_ties_go_to_the_even_one(void **state) {
    for (int code = 0; code < 0x7E; code++) {
        double value = small_float(code, 4, 3), next = small_float(code + 1, 4, 3),
               middle = (value + next) / 2;
        float widened;
        convert_elements(&widened, TYPE_F32, &(uint8_t){code | 0x80}, TYPE_FP8, 1);
        assert_true(widened == -value);
        assert_int_equal(to_fp8(-next), (code + 1) | 0x80);
        assert_int_equal(to_fp8(middle * (1 - 0x1p-20)), code);
        assert_int_equal(to_fp8(middle), code + code % 2);
        assert_int_equal(to_fp8(middle * (1 + 0x1p-20)), code + 1);
    }
    assert_int_equal(to_fp8(470), 0x7E);
    assert_int_equal(to_fp8(-INFINITY), 0xFE);
}

static void a_row_s_scale_is_a_power_of_two_that_leaves_nothing_to_saturate(void **state) {
    static const float cases[][2] = {
        {1, 0x1p-7f}, {1.999f, 0x1p-7f}, {448, 2}, {0, 0x1p-107f}, {NAN, INFINITY}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint32_t bits;
        memcpy(&bits, cases[i], sizeof bits);
        assert_true(fp8_row_scale(bits) == cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_code_comes_back_and_ties_go_to_the_even_one),
        cmocka_unit_test(a_row_s_scale_is_a_power_of_two_that_leaves_nothing_to_saturate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
