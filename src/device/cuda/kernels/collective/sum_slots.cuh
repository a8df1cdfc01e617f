/* How the terms of a sum pass between the ranks' mailboxes. They announce themselves, so no flag follows them
 * and no fence goes before one: a word of zeroes has not come yet, and whoever reads a pack clears it.
 *
 * A row is one turn on its channel, in which every rank hears from every other. So nobody can be two turns
 * ahead, and two sets of slots suffice. */
#pragma once

#include "collective.h"
#include "device/cuda/kernels/common/common.cuh"

/* Make it after the PDL wait. */
class SumSlots {
  public:
    __device__ SumSlots(const Peers &all, int index)
        : peers(all), channel(index), turn(__ldcg(&own()->sums[index])) {
    }

    /* Words travel inverted. The one that would then be zero is two NaNs, and arrives as two others. */
    template <typename T> __device__ void send(int peer, int place, const Pack<T> &values) const {
        const uint4 words = reinterpret_cast<const uint4 &>(values);
        store(slot(peers.mailboxes[peer], peers.seats[peer]) + place,
              {max(~words.x, 1u), max(~words.y, 1u), max(~words.z, 1u), max(~words.w, 1u)});
    }

    /* Waits for COUNT packs at once. from(i) gives the sender of each and its place, or a sender of -1. */
    template <typename T, int COUNT, typename From>
    __device__ __forceinline__ void receive(Pack<T> (&values)[COUNT], From from) const {
        uint4 words[COUNT] = {};
        const uint4 *first = slot(own(), 0);
        auto at = [&](int i) { return first + from(i).x * peers.sum_packs + from(i).y; };
        for (unsigned spins = 1; spins % 256 > 0 || !has_given_up(peers); spins++) {
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                if (from(i).x >= 0)
                    words[i] = load(at(i));
            bool lacks = false;
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                lacks |= from(i).x >= 0 && min(min(words[i].x, words[i].y), min(words[i].z, words[i].w)) == 0;
            if (!lacks)
                break;
        }
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (from(i).x >= 0)
                store(at(i), {});
            reinterpret_cast<uint4 &>(values[i]) = {~words[i].x, ~words[i].y, ~words[i].z, ~words[i].w};
        }
    }

    /* By the whole block, between two rows. Its slots are clear before a peer can learn that it went on. */
    __device__ void next_turn() {
        turn++;
        __threadfence_system();
        __syncthreads();
    }

    /* By one thread, once all others have received their last. The kernel's end does the rest. */
    __device__ void finish() const {
        own()->sums[channel] = turn + 1;
    }

  private:
    const Peers &peers;
    const int channel;
    unsigned turn;

    __device__ Mailbox *own() const {
        return peers.mailboxes[peers.rank];
    }

    __device__ uint4 *slot(Mailbox *mailbox, int sender) const {
        return reinterpret_cast<uint4 *>(mailbox + 1) + peers.first_sum_pack +
               ((channel * 2 + turn % 2) * peers.count + sender) * peers.sum_packs;
    }

    __device__ static void store(const uint4 *target, uint4 words) {
        asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words.x),
                     "r"(words.y), "r"(words.z), "r"(words.w)
                     : "memory");
    }

    __device__ static uint4 load(const uint4 *source) {
        uint4 words;
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                     : "l"(source)
                     : "memory");
        return words;
    }
};
