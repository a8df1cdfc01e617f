/* A GPU as a piece of the machine, before it is open. Part of `device`. `root` is "", or where a test keeps
 * its /sys. */
#pragma once

#include "tpd/base.h"

typedef struct Card {
    char name[80];
    int capability; /* 90 for 9.0 */
    size_t bytes;
    bool is_unified;      /* its memory is the host's */
    char uuid[48];        /* as nvidia-smi shows it */
    char pci_address[24]; /* as lspci -D does */
} Card;

bool cards_are_alike(const Card *a, const Card *b);
/* Confines the calling thread to the cores of the card's NUMA node, of those that it may use. Memory that it
 * pins afterwards comes from that node, and threads that it starts stay there. */
void card_bind_thread(const Card *card, const char *root);
/* What to try when these cards claim to reach each other's memory, but writes arrive spoilt or never. */
const char *cards_advise_on_peers(const Card *cards, int count, const char *root);
