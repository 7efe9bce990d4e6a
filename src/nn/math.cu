// What the kernels of both element types share.

#define MINUS_INFINITY __uint_as_float(0xff800000)

__device__ f32 sigmoid(f32 x) { return 1.0f / (1.0f + expf(-x)); }

__device__ f32 silu_slope(f32 x) {
    f32 s = sigmoid(x);
    return s * (1.0f + x * (1.0f - s));
}

// The normal distribution's function.
__device__ f32 normal_cdf(f32 x) { return 0.5f * (1.0f + erff(x * 0.70710678f)); }

__device__ f32 gelu_slope(f32 x) { return normal_cdf(x) + x * 0.39894228f * expf(-0.5f * x * x); }

// What GELU's approximation has in its place. (1 + tanh(u)) / 2 is sigmoid(2u).
__device__ f32 gelu_tanh_cdf(f32 x) { return sigmoid(1.59576912f * x * (1.0f + 0.044715f * x * x)); }

__device__ f32 gelu_tanh_slope(f32 x) {
    f32 share = gelu_tanh_cdf(x);
    return share + x * share * (1.0f - share) * 1.59576912f * (1.0f + 3.0f * 0.044715f * x * x);
}

// A row is normalised as `(x - mean) * scale`.
struct Moments {
    f32 mean, scale;
};

// Every thread of the block must call it, with its warp's row. A warp with no row passes a `count` of 0.
template <class T> __device__ Moments moments_of(const T* x, u64 count, f32 eps, bool centred) {
    f32 sum = 0, squares = 0;
    if (centred) {
        FOR_EACH_IN_WARP(i, count) sum += f32(x[i]);
        sum = warp_sum(sum);
    }
    f32 mean = sum / (f32)count;
    FOR_EACH_IN_WARP(i, count) squares += (f32(x[i]) - mean) * (f32(x[i]) - mean);
    return {mean, 1.0f / sqrtf(warp_sum(squares) / (f32)count + eps)};
}

// A batch of blocks of attention scores, one for each key head. As `ScoreBlock` in cuda/attention.rs.
struct ScoreBlock {
    u64 key_heads, group, first_query, queries, all_queries, first_key, keys, row_step;

    __device__ u64 rows() const { return key_heads * queries * group; }

    // The query of a row, among all queries.
    __device__ u64 query(u64 row) const { return first_query + row / group % queries; }

    // Where the log-sum of a row is kept.
    __device__ u64 place(u64 row) const { return (row / (queries * group) * all_queries + query(row)) * group + row % group; }
};

// The keys that a query sees.
struct Visible {
    u32 start, end;

    __device__ bool contains(u64 key) const { return start <= key && key < end; }
};
