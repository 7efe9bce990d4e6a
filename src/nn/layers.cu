// The twins of the kernels in cpu.rs that take `f32` alone. Matrices are row-major.

// Gives each block whole rows.
#define FOR_EACH_ROW(row, rows) for (u64 row = blockIdx.x; row < (rows); row += gridDim.x)
#define FOR_EACH_IN_ROW(i, row, columns) \
    for (u64 i = (row) * (columns) + threadIdx.x; i < ((row) + 1) * (columns); i += BLOCK)

// `map_in` with the threads of one block.
template <class F, class... T> __device__ __forceinline__ void map_row(u64 columns, F f, T*... operands) {
    map_in({0, 1}, columns, f, operands...);
}

template <class T> __device__ __forceinline__ void copy_row(T* to, const T* from, u64 columns) {
    map_row(columns, [](T& to, T from) { to = from; }, to, from);
}

// Keeps an index in bounds. The host has checked all indices, but a user's write on another stream could
// change them.
__device__ u64 below(u64 limit, u64 index) { return index < limit ? index : 0; }

// Sums of rows use no atomics, so that their order is fixed. A thread adds up one pack of columns over a *chunk* of at
// most CHUNK rows. A longer sum leaves a partial sum for each chunk, and the next launch adds those up in the same way.

constexpr u32 CHUNK = 32;

// Sums one pack of columns over `row(0)` to `row(count - 1)`. The result is added to that pack of `sum` if
// `adds`, and otherwise replaces it.
template <u32 N, class Row> __device__ __forceinline__ void sum_chunk(f32* sum, bool adds, u64 pack, u32 count, Row row) {
    Pack<f32, N> total = {};
    if (adds) total = ((const Pack<f32, N>*)sum)[pack];
#pragma unroll 4
    for (u32 k = 0; k < count; k++) {
        Pack<f32, N> term = ((const Pack<f32, N>*)row(k))[pack];
#pragma unroll
        for (u32 i = 0; i < N; i++) total.at[i] += term.at[i];
    }
    ((Pack<f32, N>*)sum)[pack] = total;
}

template <u32 N> __device__ __forceinline__ void add_rows_in_packs(f32* sums, const f32* x, u64 rows, u64 columns) {
    u64 packs = columns / N;
    FOR_EACH(i, (rows + CHUNK - 1) / CHUNK * packs) {
        u64 chunk = i / packs, first = chunk * CHUNK;
        auto row = [=](u32 k) { return x + (first + k) * columns; };
        sum_chunk<N>(sums + chunk * columns, rows <= CHUNK, i - chunk * packs, rows - first < CHUNK ? rows - first : CHUNK, row);
    }
}

// Adds the rows to `sums` if they make one chunk. If they make more, it sets a row of `sums` for each.
extern "C" __global__ void add_rows(f32* sums, const f32* x, u64 rows, u64 columns) {
    if (start_packs<4>(sums, x, x + columns)) return add_rows_in_packs<4>(sums, x, rows, columns);
    add_rows_in_packs<1>(sums, x, rows, columns);
}

// An address, with its number of elements or of rows.
template <class T> struct Array {
    T* start;
    u64 len;
};

// As in sum_tree.rs.
struct Chunk {
    u32 first, count, target, is_partial;
};

template <u32 N>
__device__ __forceinline__ void add_to_table_in_packs(Array<f32> table, Array<f32> partial, Array<const f32> x,
                                                      Array<const u32> order, Array<const Chunk> chunks, u64 columns) {
    u64 packs = columns / N;
    FOR_EACH(i, chunks.len * packs) {
        u64 index = i / packs;
        Chunk chunk = chunks.start[index];
        Array<f32> sums = chunk.is_partial ? partial : table;
        auto row = [=](u32 k) { return x.start + below(x.len, order.start[below(order.len, chunk.first + k)]) * columns; };
        sum_chunk<N>(sums.start + below(sums.len, chunk.target) * columns, !chunk.is_partial, i - index * packs,
                   chunk.count < CHUNK ? chunk.count : CHUNK, row);
    }
}

// Sums one level of the tree. `x` may be `partial`: a launch never reads the rows that it sets.
extern "C" __global__ void add_to_table(Array<f32> table, Array<f32> partial, Array<const f32> x,
                                        Array<const u32> order, Array<const Chunk> chunks, u64 columns) {
    if (start_packs<4>(table.start, partial.start, x.start, x.start + columns)) {
        return add_to_table_in_packs<4>(table, partial, x, order, chunks, columns);
    }
    add_to_table_in_packs<1>(table, partial, x, order, chunks, columns);
}

// The losses' sums use no packs, since their order would then depend on where each row starts.

extern "C" __global__ void squared_error(f32* row_losses, f32* dy, const f32* y, const f32* target, u64 rows, u64 columns) {
    f32 weight = 1.0f / (f32)(rows * columns);
    FOR_EACH_ROW(row, rows) {
        f64 sum = 0;
        FOR_EACH_IN_ROW(i, row, columns) {
            f32 error = y[i] - target[i];
            sum += error * error;
            dy[i] = 2.0f * error * weight;
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) row_losses[row] = sum * weight;
    }
}

extern "C" __global__ void cross_entropy(f32* row_losses, f32* dy, const f32* scores, const u32* targets, u64 rows,
                                         u64 columns) {
    f64 weight = 1.0 / (f64)rows;
    FOR_EACH_ROW(row, rows) {
        u64 target = row * columns + below(columns, targets[row]);
        f32 highest = scores[target];
        map_row(columns, [&](f32 score) { highest = fmaxf(highest, score); }, scores + row * columns);
        highest = across_block(highest, [](f32 a, f32 b) { return fmaxf(a, b); });
        // The target's term stays out of the sum, where it would round the other terms away.
        f64 own = expf(scores[target] - highest), others = 0;
        FOR_EACH_IN_ROW(i, row, columns) others += dy[i] = i == target ? 0.0f : expf(scores[i] - highest);
        others = block_sum(others);
        f64 factor = weight / (own + others);
        map_row(columns, [factor = (f32)factor](f32& dy) { dy *= factor; }, dy + row * columns);
        __syncthreads();
        if (threadIdx.x == 0) {
            dy[target] = -others * factor;
            row_losses[row] = (log1p((own - 1.0) + others) + (highest - scores[target])) * weight;
        }
    }
}
