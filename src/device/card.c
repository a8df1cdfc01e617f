/* What the kernel's /sys tells of a card's place in the machine. */
#include "tpd/card.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

bool cards_are_alike(const Card *a, const Card *b) {
    return a->capability == b->capability && strcmp(a->name, b->name) == 0;
}

/* "" where there is no such attribute. */
static const char *read_attribute(const Card *card, const char *root, const char *name, Buffer *text) {
    AUTO_FREE char *path = string_format("%s/sys/bus/pci/devices/%s/%s", root, card->pci_address, name);
    return file_read(path, 1 << 16, text, &(Error){0}) ? buffer_string(text) : "";
}

/* Such as "0-15,32-47". */
static cpu_set_t parse_cores(const char *list) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (char *end = NULL;; list = end + 1) {
        unsigned long first = strtoul(list, &end, 10);
        if (end == list)
            return cores;
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long core = first; core <= last && core < CPU_SETSIZE; core++)
            CPU_SET(core, &cores);
        if (*end != ',')
            return cores;
    }
}

void card_bind_thread(const Card *card, const char *root) {
    AUTO_BUFFER text = {0};
    cpu_set_t allowed, near = parse_cores(read_attribute(card, root, "local_cpulist", &text));
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    CPU_AND(&near, &near, &allowed);
    if (CPU_COUNT(&near) > 0)
        (void)sched_setaffinity(0, sizeof near, &near);
}

const char *cards_advise_on_peers(const Card *cards, int count, const char *root) {
    for (int i = 0; i < count; i++) {
        AUTO_BUFFER text = {0};
        if (strncmp(read_attribute(&cards[i], root, "iommu_group/type", &text), "DMA", strlen("DMA")) == 0)
            return "the IOMMU translates the GPUs' addresses, which breaks peer access: boot with iommu=pt, "
                   "or "
                   "set NCCL_P2P_DISABLE=1";
    }
    return "ACS on a PCIe bridge may divert the GPUs' writes: look for SrcValid+ under ACSCtl in \"lspci "
           "-vvv\" "
           "and switch it off, or set NCCL_P2P_DISABLE=1";
}
