/* How a block of the sampler exchanges messages with the same block of every other rank, through their
 * mailboxes.
 *
 * In a turn, each writes a message into each mailbox, says so, and waits until all the others have. Two sets
 * of slots alternate: nobody can be two turns ahead, since ending a turn takes everyone's message. All ranks
 * take the same turns on a channel in the same order. */
#pragma once

#include "collective.h"
#include "device/cuda/kernels/common/common.cuh"

/* Make it after the PDL wait. Every thread of the block takes part. */
struct Channel {
    const Peers &peers;
    const int index;
    unsigned turn; /* the last that has ended */

    __device__ Channel(const Peers &all, int channel)
        : peers(all), index(channel), turn(__ldcg(&own()->sent[channel])) {
    }

    /* Where this turn's message for a peer goes. */
    template <typename Packed> __device__ Packed *to(int peer) const {
        return slot<Packed>(peers.mailboxes[peer], turn + 1, peers.seats[peer]);
    }

    /* The message that a peer sent in the last turn. Read it past L1. */
    template <typename Packed> __device__ const Packed *from(int peer) const {
        return slot<Packed>(own(), turn, peer);
    }

    __device__ void end_turn() {
        turn++;
        __syncthreads();
        if (int peer = threadIdx.x; peer < peers.count) {
            announce(&peers.mailboxes[peer]->received[index][peers.seats[peer]]);
            await(&own()->received[index][peer]);
        } else if (threadIdx.x == blockDim.x - 1) {
            own()->sent[index] = turn;
        }
        __syncthreads();
    }

  private:
    __device__ Mailbox *own() const {
        return peers.mailboxes[peers.rank];
    }

    template <typename Packed> __device__ Packed *slot(Mailbox *mailbox, unsigned of_turn, int sender) const {
        static_assert(sizeof(Packed) == sizeof(uint4));
        size_t number = (index * 2 + of_turn % 2) * peers.count + sender;
        return reinterpret_cast<Packed *>(mailbox + 1) + number * peers.slot_packs;
    }

    __device__ void announce(unsigned *flag) const {
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(turn) : "memory");
    }

    __device__ void await(const unsigned *flag) const {
        for (unsigned spins = 1;; spins++) {
            unsigned seen;
            asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
            if ((int)(seen - turn) >= 0 || (spins % 256 == 0 && has_given_up(peers)))
                return;
        }
    }
};
