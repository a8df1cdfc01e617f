#include "tpd/net.h"
#include "unit.h"

static void splits_hosts_from_ports(void **state) {
    static const struct {
        const char *text;
        HostPort expected;
    } cases[] = {
        {"localhost:8000", {"localhost", 8000}},
        {"[::1]:65535", {"::1", 65535}},
        {":::080", {"::", 80}},
        {":0", {"", 0}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        HostPort address;
        assert_true(net_parse(cases[i].text, &address));
        assert_string_equal(address.host, cases[i].expected.host);
        assert_int_equal(address.port, cases[i].expected.port);
    }
}

static void refuses_what_is_no_host_and_port(void **state) {
    AUTO_FREE char *long_host = string_format("%0256d:80", 0);
    const char *texts[] = {"",      "8000", "host:",   "host:http",      "host:65536", "host:-1",
                           "[::1]", "[:80", "[::1:80", "http://host:80", long_host};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        assert_false(net_parse(texts[i], &(HostPort){0}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(splits_hosts_from_ports),
        cmocka_unit_test(refuses_what_is_no_host_and_port),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
