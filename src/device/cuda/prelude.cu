// What all kernels share. They include no header, since NVRTC comes with none.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;

constexpr u32 BLOCK = 256;

// Shares the indices below `count` among all threads of the grid, neighbours to neighbours.
#define FOR_EACH(i, count) \
    for (u64 i = (u64)blockIdx.x * BLOCK + threadIdx.x; i < (count); i += (u64)gridDim.x * BLOCK)

// Combines one value from each thread of a block, in a fixed order. All call it, and get the result.
template <class T, class Combine> __device__ T across_block(T value, Combine combine) {
    __shared__ T values[BLOCK];
    values[threadIdx.x] = value;
    for (u32 half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    }
    __syncthreads();
    T result = values[0];
    // The next call must not overwrite it before all have read it.
    __syncthreads();
    return result;
}

template <class T> __device__ T block_sum(T value) {
    return across_block(value, [](T a, T b) { return a + b; });
}
