/* What the GEMM kernels share: finding packed weights, bringing them to shared memory, and split-K. */
#pragma once

#include "device/cuda/kernels/common/tma.cuh"
#include "device/cuda/kernels/math/dequantise.cuh"
#include "device/cuda/kernels/math/epilogue.cuh"

inline bool has_4_bits(const Tensor &weight) {
    return type_bits(weight.type) == 4;
}

inline int chain_count(const Gemm &gemm) {
    int chains = gemm.experts > 0 ? 1 : gemm_chains(gemm.weight.rows, gemm.weight.columns);
    /* Dequantising is the cost of 4 bits, and three chains would load a multiprocessor's four schedulers
     * unevenly. */
    chains += chains == 3 && has_4_bits(gemm.weight);
    return gemm.weight.takes_fp8 ? min(chains, (int)FP8_MAX_CHAINS) : chains;
}

inline int group_count(const Gemm &gemm, int group_rows) {
    return gemm.experts > 0 ? gemm.routes.group_count : blocks_for(gemm.out.rows, group_rows);
}

/* A dense GEMM's rows are grouped as they come. */
__device__ inline RowGroup row_group(const Gemm &gemm, int index, int group_rows) {
    if (gemm.experts == 0)
        return {0, index * group_rows, min(gemm.out.rows - index * group_rows, group_rows)};
    int4 group = __ldcg(reinterpret_cast<const int4 *>(gemm.routes.groups + index));
    return {group.x, group.y, group.z};
}

__device__ inline int source_row(const Gemm &gemm, int row) {
    return gemm.reads_sources ? __ldcg(gemm.routes.sources + row) : row;
}

/* Bands count on through all experts. */
__device__ inline int band_of(const Gemm &gemm, int expert, int tile, int half) {
    return expert * (gemm.weight.rows / BAND_ROWS) + half * tile_count(gemm) + tile;
}

/* The elements or the scales of packed weights: a run of bytes for each band. A box is the same stretch of up
 * to `box_bands` neighbouring bands. What lies beyond a band, or beyond the last band, arrives as zeroes. */
struct Bands {
    const char *data;
    int count;
    int bytes;
    int box_bands;
    int box_bytes;

    /* TMA counts along a band in `unit`s: cores, or the scales of a group. */
    bool map(const Hardware &hardware, CUtensorMap *map, size_t unit, int bands) const {
        return map_tensor(hardware, map, data,
                          {{unit, 1, (int)unit},
                           {bytes / unit, unit, box_bytes / (int)unit},
                           {(size_t)count, (size_t)bytes, bands}},
                          false);
    }

    /* In shared memory, where TMA wants it to start at a multiple of 128. */
    __host__ __device__ int box_size() const {
        return blocks_for(box_bands * box_bytes, 128) * 128;
    }

    /* Without TMA, as one of `warps`. */
    __device__ void copy_box(uint32_t shared, int first_band, int bands, int first_byte, int warp,
                             int warps) const {
        int own = threadIdx.x % WARP * 16;
        const char *source = data + (size_t)(first_band + warp) * bytes + first_byte + own;
        shared += warp * box_bytes + own;
        bool is_inside = first_band + bands <= count && first_byte + box_bytes <= bytes;
#pragma unroll 1
        for (int band = warp; band < bands;
             band += warps, source += (size_t)warps * bytes, shared += warps * box_bytes) {
            int at = 0, end = first_band + band < count ? bytes - first_byte - own : 0;
#pragma unroll 1
            for (; is_inside && at + 2 * WARP * 16 <= box_bytes; at += 2 * WARP * 16) {
                copy_async(shared + at, source + at, true);
                copy_async(shared + at + WARP * 16, source + at + WARP * 16, true);
            }
#pragma unroll 1
            for (; at + own < box_bytes; at += WARP * 16)
                copy_async(shared + at, at < end ? source + at : data, at < end);
        }
    }
};

/* For boxes of one number of tiles. */
struct WeightMaps {
    CUtensorMap elements, scales;
};

/* How a kernel fetches weights: up to so many tiles at a time, and so many columns from a multiple of that
 * number. */
struct WeightBoxes {
    Bands elements, scales;
    Divisor group;

    WeightBoxes() = default;

    WeightBoxes(const Gemm &gemm, int tiles, int columns) : scales(), group() {
        const Tensor &weight = gemm.weight;
        int bands = weight.rows / BAND_ROWS * max(gemm.experts, 1);
        elements = {static_cast<const char *>(weight.data), bands,
                    (int)elements_size(weight.type, BAND_ROWS * weight.columns), tiles,
                    (int)elements_size(weight.type, BAND_ROWS * columns)};
        if (!type_is_quantised(weight.type))
            return;
        bool is_aligned = columns % weight.group == 0 || weight.group % columns == 0;
        int groups = min(blocks_for(columns, weight.group) + !is_aligned, columns / GROUP_MULTIPLE);
        scales = {reinterpret_cast<const char *>(weight.scales), bands,
                  tensor_groups(weight) * BAND_SCALE_BYTES, tiles, groups * BAND_SCALE_BYTES};
        group = Divisor::of(weight.group);
    }

    bool map(const Hardware &hardware, WeightMaps *maps, int tiles) const {
        return elements.map(hardware, &maps->elements, CORE_BYTES, tiles) &&
               (!scales.data || scales.map(hardware, &maps->scales, BAND_SCALE_BYTES, tiles));
    }

    /* In shared memory the upper bands' elements are followed by the lower ones', and then by the scales. */
    __host__ __device__ int scales_offset() const {
        return 2 * elements.box_size();
    }

    __host__ __device__ int size() const {
        return scales_offset() + 2 * scales.box_size();
    }

    /* What tma() brings. */
    __device__ int bytes(int tiles) const {
        return 2 * tiles * (elements.box_bytes + scales.box_bytes);
    }

    /* By one thread. */
    template <int BITS>
    __device__ void tma(const WeightMaps &maps, uint32_t shared, int upper, int lower, int column,
                        Barrier &landed, uint64_t policy) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int band = half ? lower : upper;
            tma_load(shared + half * elements.box_size(), maps.elements,
                     {(int)((unsigned)band_bytes(BITS, column) / CORE_BYTES), band}, landed, policy);
            if constexpr (BITS < 16)
                tma_load(shared + scales_offset() + half * scales.box_size(), maps.scales,
                         {group.divide(column), band}, landed, policy);
        }
    }

    template <int BITS>
    __device__ void copy(uint32_t shared, int upper, int lower, int tiles, int column, int warp,
                         int warps) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int band = half ? lower : upper;
            elements.copy_box(shared + half * elements.box_size(), band, tiles, band_bytes(BITS, column),
                              warp, warps);
            if constexpr (BITS < 16)
                scales.copy_box(shared + scales_offset() + half * scales.box_size(), band, tiles,
                                group.divide(column) * BAND_SCALE_BYTES, warp, warps);
        }
    }
};

/* A warp's view of one tile of those boxes. */
template <typename T, DataType W> class TileReader {
    static constexpr int BITS = BITS_IN<W>;

  public:
    __device__ TileReader(const WeightBoxes &boxes, uint32_t shared, int tile)
        : to_lower(boxes.scales.box_size()), group(boxes.group) {
        int lane = threadIdx.x % WARP, half = lane / 8 % 2;
        cores = shared + half * boxes.elements.box_size() + tile * boxes.elements.box_bytes +
                lane / 16 * CORE_BYTES + lane % 8 * 16;
        scales = shared + boxes.scales_offset() + tile * boxes.scales.box_bytes + lane / 4 * sizeof(uint32_t);
    }

    /* The boxes that lie `offset` bytes on begin at column `first`. The slab is `column` columns into them.
     */
    __device__ void load(Slab<T, W> &slab, uint32_t offset, int first, int column) const {
        load_elements(slab, offset, column);
#pragma unroll
        for (int piece = 0; piece < (IS_FP4<W> ? 1 : slab.PIECES); piece++)
            load_scales(slab.scales[piece], offset, first, column + piece * GROUP_MULTIPLE);
#pragma unroll
        for (int half = 0; W == TYPE_MXFP4 && half < 2; half++) /* a group is two slabs */
            slab.scales[0][half] >>= (first + column) & SLAB_COLUMNS ? 16 : 0;
    }

    __device__ void load_elements(Slab<T, W> &slab, uint32_t offset, int column) const {
#pragma unroll
        for (int i = 0; i < BITS / 4; i++)
            slab.words[i] = load_matrices(cores + offset + band_bytes(BITS, column) + 2 * i * CORE_BYTES);
    }

    __device__ void load_scales(uint32_t (&halves)[2], uint32_t offset, int first, int column) const {
        uint32_t at =
            scales + offset + (group.divide(first + column) - group.divide(first)) * BAND_SCALE_BYTES;
#pragma unroll
        for (int half = 0; BITS < 16 && half < 2; half++)
            asm volatile("ld.shared.u32 %0, [%1];"
                         : "=r"(halves[half])
                         : "r"(at + half * to_lower)
                         : "memory");
    }

    /* Keeps the compiler from working the addresses out later. */
    __device__ void pin() {
        asm volatile("" : "+r"(cores), "+r"(scales));
    }

  private:
    uint32_t cores, scales, to_lower;
    Divisor group;
};

/* What the totals of a lane's two weight rows still lack if those are 4-bit floats. */
template <typename T, DataType W> class RowFactors {
  public:
    __device__ RowFactors(const Gemm &gemm, int expert, int tile) {
        if constexpr (W == TYPE_NVFP4) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int row = band_of(gemm, expert, tile, half) * BAND_ROWS + threadIdx.x % WARP / 4;
                scales[half] = gemm.weight.row_scales[min(row, (expert + 1) * gemm.weight.rows - 1)];
            }
        }
    }

    template <int N> __device__ void apply(float (&totals)[N][4]) const {
        if constexpr (IS_FP4<W>) {
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                totals[i / 4][i % 4] *= scales[i % 4 / 2] * Dequantiser<T, W>::LEFT_OVER;
        }
    }

  private:
    float scales[2] = {1, 1};
};

/* A tile of results in the scratch, for a block's first THREADS. Each stores and loads its own registers. */
template <int THREADS, int N> struct StoredSums {
    float4 *own;

    __device__ StoredSums(SplitScratch scratch, int index)
        : own(reinterpret_cast<float4 *>(scratch.partials) + index * N * THREADS + threadIdx.x) {
    }

    __device__ __forceinline__ void store(const float (&sums)[N][4]) const {
#pragma unroll
        for (int i = 0; i < N; i++)
            own[i * THREADS] = as_four(sums[i]);
    }

    __device__ __forceinline__ void add_to(float (&sums)[N][4]) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            float4 part = __ldcg(own + i * THREADS);
            sums[i][0] += part.x;
            sums[i][1] += part.y;
            sums[i][2] += part.z;
            sums[i][3] += part.w;
        }
    }
};

/* Split-K: several blocks share the chains of a tile of results, and store the sums of each. */
template <int THREADS, int N>
__device__ void store_chain(const float (&sums)[N][4], SplitScratch scratch, int tile, int chain,
                            int chains) {
    StoredSums<THREADS, N>(scratch, tile * chains + chain).store(sums);
}

/* Once the block has stored its `own` chains. True in the one block that goes on, with the totals. */
template <int THREADS, int N>
__device__ bool merge_chains(float (&totals)[N][4], SplitScratch scratch, int tile, int own, int chains) {
    if (!arrives_last(THREADS, scratch.arrivals + tile, own, chains))
        return false;
    clear(totals);
#pragma unroll(N <= 8 ? 4 : 1)
    for (int chain = 0; chain < chains; chain++)
        StoredSums<THREADS, N>(scratch, tile * chains + chain).add_to(totals);
    return true;
}
