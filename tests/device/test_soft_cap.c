/* The soft cap that all backends share, against the library's tanh() in double precision. */
#include <float.h>

#include "device/soft_cap.h"
#include "unit.h"

static void it_is_within_four_roundings_of_tanh(void **state) {
    for (int step = 0; step < 400000; step++) {
        float logit = 1e-6f * expf((float)step / 18000); /* up to 4,000 */
        double exact = 30 * tanh(logit / 30.0);
        assert_true(fabs(soft_capped(logit, 30) - exact) <= 2 * FLT_EPSILON * exact);
        assert_true(soft_capped(-logit, 30) == -soft_capped(logit, 30));
    }
}

static void it_hides_no_overflow(void **state) {
    assert_true(soft_capped(0, 30) == 0 && soft_capped(FLT_MAX, 30) == 30);
    assert_true(soft_capped(INFINITY, 30) == INFINITY && soft_capped(-INFINITY, 30) == -INFINITY);
    assert_true(isnan(soft_capped(NAN, 30)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_is_within_four_roundings_of_tanh),
        cmocka_unit_test(it_hides_no_overflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
