/* What a card's entry in a made-up /sys does to its rank's thread, and to the advice about peer access. */
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "unit.h"

#include "tpd/card.h"

static char root[] = "/tmp/tpd-card-XXXXXX";
static const Card cards[] = {{.pci_address = "0000:01:00.0"}, {.pci_address = "0000:c1:00.0"}};

static void write_attribute(const Card *card, const char *name, const char *text) {
    Error error;
    AUTO_FREE char *folder = string_format("%s/sys/bus/pci/devices/%s/iommu_group", root, card->pci_address);
    assert_succeeds(directory_create(folder, &error), error);
    AUTO_FREE char *path = string_format("%s/../%s", folder, name);
    FILE *file = fopen(path, "w");
    assert_true(file && fprintf(file, "%s\n", text) > 0 && fclose(file) == 0);
}

/* The cores that binding leaves the thread, which then has all of its own again. */
static cpu_set_t bound_to(const Card *card) {
    cpu_set_t before, after;
    assert_int_equal(sched_getaffinity(0, sizeof before, &before), 0);
    card_bind_thread(card, root);
    assert_int_equal(sched_getaffinity(0, sizeof after, &after), 0);
    assert_int_equal(sched_setaffinity(0, sizeof before, &before), 0);
    return after;
}

static void a_thread_keeps_those_of_its_cores_that_are_near_the_card(void **state) {
    cpu_set_t all = bound_to(&cards[1]);
    int last = CPU_SETSIZE - 1;
    while (!CPU_ISSET(last, &all))
        last--;
    AUTO_FREE char *ranges = string_format("%d-%d,%d-99999", last + 3, last + 4, last);
    write_attribute(&cards[0], "local_cpulist", ranges);
    cpu_set_t near = bound_to(&cards[0]);
    assert_true(CPU_COUNT(&near) == 1 && CPU_ISSET(last, &near));

    AUTO_FREE char *forbidden = string_format("%d", last + 1);
    const char *useless[] = {forbidden, "", "many"};
    for (size_t i = 0; i < COUNT_OF(useless); i++) {
        write_attribute(&cards[0], "local_cpulist", useless[i]);
        near = bound_to(&cards[0]);
        assert_true(CPU_EQUAL(&near, &all));
    }
}

static void the_iommu_is_named_only_where_it_translates(void **state) {
    write_attribute(&cards[0], "iommu_group/type", "identity");
    assert_contains(cards_advise_on_peers(cards, 2, root), "ACS");
    write_attribute(&cards[1], "iommu_group/type", "DMA-FQ");
    assert_contains(cards_advise_on_peers(cards, 2, root), "iommu=pt");
}

static int make_root(void **state) {
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    return remove(path);
}

static int remove_root(void **state) {
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_thread_keeps_those_of_its_cores_that_are_near_the_card),
        cmocka_unit_test(the_iommu_is_named_only_where_it_translates),
    };
    return cmocka_run_group_tests(tests, make_root, remove_root);
}
