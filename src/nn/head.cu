// The twin of the kernel in head.rs. A block takes a row. `weights` may be null.

extern "C" __global__ void token_losses(f32* losses, f32* scores, const u32* targets, const f32* weights, u64 rows,
                                        u64 columns, f32 z_loss) {
    FOR_EACH_ROW(row, rows) {
        u64 target = row * columns + below(columns, targets[row]);
        f32 score = scores[target], highest = score;
        map_row(columns, [&](f32 other) { highest = fmaxf(highest, other); }, (const f32*)scores + row * columns);
        highest = across_block(highest, [](f32 a, f32 b) { return fmaxf(a, b); });
        // The target's term stays out of the sum, where it would round the other terms away.
        if (threadIdx.x == 0) scores[target] = MINUS_INFINITY;
        __syncthreads();
        f64 gap = (f64)highest - score, own = exp(-gap), others = 0;
        map_row(columns, [&](f32 other) { others += expf(other - highest); }, (const f32*)scores + row * columns);
        others = block_sum(others);

        f64 log_total = log1p((own - 1.0) + others), log_sum = log_total + highest;
        f64 factor = (weights ? weights[row] : 1.0f) / (own + others);
        f32 scale = (1.0 + 2.0 * z_loss * log_sum) * factor;
        map_row(columns, [=](f32& other) { other = expf(other - highest) * scale; }, scores + row * columns);
        __syncthreads();
        if (threadIdx.x == 0) {
            scores[target] = (2.0 * z_loss * log_sum * own - others) * factor;
            losses[row] = log_total + gap + z_loss * log_sum * log_sum;
        }
    }
}
