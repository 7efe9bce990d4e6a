// The twins of the kernels in token_loss.rs. A block takes a row. Between the two, a row keeps its scores, with minus
// infinity for the target's. A target below `first` wraps round, and so is past the row too.

extern "C" __global__ void summarize_scores(f32* summaries, f32* scores, const u32* targets, u64 rows, u64 columns,
                                            u64 first) {
    FOR_EACH_ROW(row, rows) {
        u64 target = targets[row] - first;
        f32* own = scores + row * columns;
        f32 score = target < columns ? own[target] : 0.0f, highest = -3.40282347e38f;
        map_row(columns, [&](f32 other) { highest = fmaxf(highest, other); }, (const f32*)own);
        highest = across_block(highest, [](f32 a, f32 b) { return fmaxf(a, b); });
        // The target's term stays out of the sum, where it would round the other terms away.
        if (threadIdx.x == 0 && target < columns) own[target] = MINUS_INFINITY;
        __syncthreads();
        f64 others = 0;
        map_row(columns, [&](f32 other) { others += expf(other - highest); }, (const f32*)own);
        others = block_sum(others);
        if (threadIdx.x == 0) {
            summaries[3 * row] = highest;
            summaries[3 * row + 1] = others;
            summaries[3 * row + 2] = score;
        }
    }
}

// `weights` may be null.
extern "C" __global__ void token_losses(f32* losses, f32* scores, const u32* targets, const f32* weights,
                                        const f32* summaries, u64 rows, u64 columns, u64 first, u64 parts, f32 z_loss) {
    FOR_EACH_ROW(row, rows) {
        f32 highest = summaries[3 * row];
        for (u64 part = 1; part < parts; part++) highest = fmaxf(highest, summaries[3 * (part * rows + row)]);
        f64 others = 0, gap = highest;
        for (u64 part = 0; part < parts; part++) {
            const f32* summary = summaries + 3 * (part * rows + row);
            others += summary[1] * exp((f64)summary[0] - highest);
            gap -= summary[2];
        }
        f64 own = exp(-gap), log_total = log1p((own - 1.0) + others), log_sum = log_total + highest;
        f64 factor = (weights ? weights[row] : 1.0f) / (own + others);
        f32 scale = (1.0 + 2.0 * z_loss * log_sum) * factor;
        map_row(columns, [=](f32& other) { other = expf(other - highest) * scale; }, scores + row * columns);
        __syncthreads();
        if (threadIdx.x == 0) {
            u64 target = targets[row] - first;
            if (target < columns) scores[row * columns + target] = (2.0 * z_loss * log_sum * own - others) * factor;
            losses[row] = log_total + gap + z_loss * log_sum * log_sum;
        }
    }
}
