// What all kernels share. They include no header, since NVRTC comes with none.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

constexpr u32 BLOCK = 256, WARP = 32;

// A grid-stride loop over the indices below `count`.
#define FOR_EACH(i, count) \
    for (u64 i = (u64)blockIdx.x * BLOCK + threadIdx.x; i < (count); i += (u64)gridDim.x * BLOCK)

// Neighbouring elements that one instruction loads or stores. A GPU faults if they are not aligned to their size.
template <class T, u32 N> struct alignas(N * sizeof(T)) Pack {
    T at[N];
};

template <u32 N, class... T> __device__ bool start_packs(const T*... addresses) {
    return (((u64)addresses % sizeof(Pack<T, N>) == 0) && ...);
}

// The packs of each operand that a thread loads before it uses any. Full bandwidth needs about 32 KiB of
// loads in flight on each multiprocessor, and one pack of 16-bit floats for each thread is only half of
// that.
constexpr u32 PACKS = 2;

// A thread's K packs of one operand, in registers. In memory they lie WARP packs apart, so a warp's loads coalesce.
template <class T, u32 N, u32 K> struct Operand {
    Pack<T, N>* first;
    Pack<T, N> packs[K];

    // This takes a pack's index. Given the address of the pack's first element, NVRTC would forget that it
    // is aligned, and split its store.
    __device__ Operand(T* start, u64 index) : first((Pack<T, N>*)start + index) {
#pragma unroll
        for (u32 k = 0; k < K; k++) packs[k] = first[k * WARP];
    }

    __device__ void store(u32 k) { first[k * WARP] = packs[k]; }
};

template <class T, u32 N, u32 K> struct Operand<const T, N, K> : Operand<T, N, K> {
    __device__ Operand(const T* start, u64 index) : Operand<T, N, K>(const_cast<T*>(start), index) {}
    __device__ void store(u32) {}
};

template <u32 N, u32 K, class F, class... T> __device__ __forceinline__ void apply(F f, Operand<T, N, K>... operands) {
#pragma unroll
    for (u32 k = 0; k < K; k++) {
#pragma unroll
        for (u32 i = 0; i < N; i++) f(operands.packs[k].at[i]...);
        (operands.store(k), ...);
    }
}

// The number of blocks that share some work, and this block's index among them.
struct BlockGroup {
    u64 block, blocks;
};

// Calls `f` with the elements that the operands have at each index below `n`, and stores those that are not const.
// The compiler drops the load of an operand that `f` only sets.
//
// A pack is 16 bytes of the widest operand, and a *tile* is the packs that a warp takes at a time. The elements before
// the first tile and after the last go one by one, as all do if the operands' packs do not line up.
template <class F, class First, class... T>
__device__ __forceinline__ void map_in(BlockGroup group, u64 n, F f, First* first, T*... others) {
    constexpr u32 N = sizeof(First) == 8 || ((sizeof(T) == 8) || ...) ? 2 : sizeof(First) == 4 || ((sizeof(T) == 4) || ...) ? 4 : 8;
    constexpr u32 TILE = WARP * PACKS * N;
    u64 thread = group.block * BLOCK + threadIdx.x, threads = group.blocks * BLOCK;
    u64 head = -((u64)first / sizeof(First)) % N;
    u64 tiled = head < n && start_packs<N>(first + head, others + head...) ? (n - head) / TILE * TILE : 0;
#pragma unroll 1
    for (u64 pack = thread / WARP * WARP * PACKS + thread % WARP; pack < tiled / N; pack += threads * PACKS) {
        apply(f, Operand<First, N, PACKS>(first + head, pack), Operand<T, N, PACKS>(others + head, pack)...);
    }
#pragma unroll 1
    for (u64 rest = thread; rest < n - tiled; rest += threads) {
        u64 at = rest < head ? rest : rest + tiled;
        apply(f, Operand<First, 1, 1>(first, at), Operand<T, 1, 1>(others, at)...);
    }
}

// `map_in` with all threads of the grid.
template <class F, class... T> __device__ __forceinline__ void map(u64 n, F f, T*... operands) {
    map_in({blockIdx.x, gridDim.x}, n, f, operands...);
}

// A reduction over a block's threads, in a fixed order. Every thread must call it, and every thread gets
// the result.
template <class T, class Combine> __device__ T across_block(T value, Combine combine) {
    __shared__ T values[BLOCK];
    values[threadIdx.x] = value;
    for (u32 half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    }
    __syncthreads();
    T result = values[0];
    // The next call must not overwrite the result before all threads have read it.
    __syncthreads();
    return result;
}

template <class T> __device__ T block_sum(T value) {
    return across_block(value, [](T a, T b) { return a + b; });
}

// A reduction over each warp's threads, in a fixed order. Every thread of the block must call it, and gets its own
// warp's result.
template <class Combine> __device__ f32 across_warp(f32 value, Combine combine) {
    __shared__ f32 values[BLOCK];
    values[threadIdx.x] = value;
    __syncthreads();
    const f32* warp = values + threadIdx.x / WARP * WARP;
    f32 result = warp[0];
    for (u32 lane = 1; lane < WARP; lane++) result = combine(result, warp[lane]);
    // The next call must not overwrite the values before all threads have read them.
    __syncthreads();
    return result;
}

__device__ f32 warp_sum(f32 value) {
    return across_warp(value, [](f32 a, f32 b) { return a + b; });
}

// Gives each warp whole rows. All warps of a block go round equally often, as `across_warp` needs, so `row` may be
// past the last. Such a warp must not touch that row.
#define FOR_EACH_ROW_BY_WARP(row, rows)                                                                             \
    for (u64 row = ((u64)blockIdx.x * BLOCK + threadIdx.x) / WARP; row - threadIdx.x / WARP < (rows); \
         row += (u64)gridDim.x * (BLOCK / WARP))

// A warp's loop over the indices below `count`.
#define FOR_EACH_IN_WARP(i, count) for (u64 i = threadIdx.x % WARP; i < (count); i += WARP)
