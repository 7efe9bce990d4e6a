// The twins of the kernels in cpu.rs. Matrices are row-major.

// Gives each block whole rows.
#define FOR_EACH_ROW(row, rows) for (u64 row = blockIdx.x; row < (rows); row += gridDim.x)
#define FOR_EACH_IN_ROW(i, row, columns) \
    for (u64 i = (row) * (columns) + threadIdx.x; i < ((row) + 1) * (columns); i += BLOCK)

__device__ f32 sigmoid(f32 x) { return 1.0f / (1.0f + expf(-x)); }

extern "C" __global__ void fill_rows(f32* y, const f32* row, u64 rows, u64 columns) {
    FOR_EACH(i, rows * columns) y[i] = row[i % columns];
}

// The host has checked all ids, but a user's write on another stream could still land on them.
__device__ u64 below(u64 limit, u32 id) { return id < limit ? id : 0; }

extern "C" __global__ void look_up(f32* y, const f32* table, u64 entries, const u32* ids, u64 rows, u64 columns) {
    FOR_EACH(i, rows * columns) y[i] = table[below(entries, ids[i / columns]) * columns + i % columns];
}

// In these two a thread has a whole column, so that sums need no atomics and keep their order.

extern "C" __global__ void add_to_table(f32* table, u64 entries, const f32* dy, const u32* ids, u64 rows, u64 columns) {
    FOR_EACH(column, columns) {
        for (u64 row = 0; row < rows; row++) {
            table[below(entries, ids[row]) * columns + column] += dy[row * columns + column];
        }
    }
}

extern "C" __global__ void add_rows(f32* sums, const f32* x, u64 rows, u64 columns) {
    FOR_EACH(column, columns) {
        f32 sum = sums[column];
        for (u64 row = 0; row < rows; row++) sum += x[row * columns + column];
        sums[column] = sum;
    }
}

extern "C" __global__ void relu(f32* y, const f32* x, u64 n) {
    FOR_EACH(i, n) y[i] = x[i] < 0.0f ? 0.0f : x[i];
}

extern "C" __global__ void relu_backward(f32* dx, const f32* x, const f32* dy, u64 n) {
    FOR_EACH(i, n) dx[i] = x[i] <= 0.0f ? 0.0f : dy[i];
}

extern "C" __global__ void silu(f32* y, const f32* x, u64 n) {
    FOR_EACH(i, n) y[i] = x[i] * sigmoid(x[i]);
}

extern "C" __global__ void silu_backward(f32* dx, const f32* x, const f32* dy, u64 n) {
    FOR_EACH(i, n) {
        f32 s = sigmoid(x[i]);
        dx[i] = dy[i] * s * (1.0f + x[i] * (1.0f - s));
    }
}

extern "C" __global__ void squared_error(f32* shares, f32* dy, const f32* y, const f32* target, u64 rows, u64 columns) {
    f32 weight = 1.0f / (f32)(rows * columns);
    FOR_EACH_ROW(row, rows) {
        f32 sum = 0;
        FOR_EACH_IN_ROW(i, row, columns) {
            f32 error = y[i] - target[i];
            sum += error * error;
            dy[i] = 2.0f * error * weight;
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) shares[row] = sum * weight;
    }
}

extern "C" __global__ void cross_entropy(f32* shares, f32* dy, const f32* scores, const u32* targets, u64 rows,
                                         u64 columns) {
    f32 weight = 1.0f / (f32)rows;
    FOR_EACH_ROW(row, rows) {
        u64 target = row * columns + below(columns, targets[row]);
        f32 highest = scores[target], sum = 0;
        FOR_EACH_IN_ROW(i, row, columns) highest = fmaxf(highest, scores[i]);
        highest = across_block(highest, [](f32 a, f32 b) { return fmaxf(a, b); });
        FOR_EACH_IN_ROW(i, row, columns) sum += dy[i] = expf(scores[i] - highest);
        sum = block_sum(sum);
        FOR_EACH_IN_ROW(i, row, columns) dy[i] = dy[i] * (weight / sum) - (i == target ? weight : 0.0f);
        if (threadIdx.x == 0) shares[row] = (logf(sum) + (highest - scores[target])) * weight;
    }
}
