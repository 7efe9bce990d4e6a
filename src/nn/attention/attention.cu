// The kernels between the products of gpu.rs. A warp takes a row.

// Copies `[outer, middle, width]` to `[middle, outer, width]`.
extern "C" __global__ void TYPED(swap_axes)(Float* to, const Float* from, u64 outer, u64 middle, u64 width) {
    FOR_EACH_ROW_BY_WARP(row, outer * middle) {
        if (row >= outer * middle) break;
        Float* moved = to + (row % middle * outer + row / middle) * width;
        FOR_EACH_IN_WARP(i, width) moved[i] = from[row * width + i];
    }
}

extern "C" __global__ void TYPED(softmax)(Float* probabilities, f32* log_sums, const f32* scores, const Visible* all_visible,
                                          ScoreBlock block, f32 scale) {
    FOR_EACH_ROW_BY_WARP(row, block.rows()) {
        u64 keys = row < block.rows() ? block.keys : 0, start = row * block.row_step;
        Visible visible = all_visible[block.query(row)];
        auto score = [=](u64 i) { return visible.contains(block.first_key + i) ? scores[start + i] * scale : MINUS_INFINITY; };
        f32 highest = MINUS_INFINITY, sum = 0;
        FOR_EACH_IN_WARP(i, keys) highest = fmaxf(highest, score(i));
        highest = across_warp(highest, [](f32 a, f32 b) { return fmaxf(a, b); });
        FOR_EACH_IN_WARP(i, keys) sum += expf(score(i) - highest);
        sum = warp_sum(sum);
        f32 factor = 1.0f / sum;
        FOR_EACH_IN_WARP(i, keys) probabilities[start + i] = Float(expf(score(i) - highest) * factor);
        if (keys > 0 && threadIdx.x % WARP == 0) log_sums[block.place(row)] = highest + logf(sum);
    }
}

// Rebuilds the probabilities, and turns their gradients into those of `q kᵀ`.
extern "C" __global__ void TYPED(softmax_backward)(Float* probabilities, Float* d_scores, const f32* scores, const f32* d_probabilities,
                                                   const f32* log_sums, const Visible* all_visible, ScoreBlock block,
                                                   f32 scale) {
    FOR_EACH_ROW_BY_WARP(row, block.rows()) {
        u64 keys = row < block.rows() ? block.keys : 0, start = row * block.row_step;
        Visible visible = all_visible[block.query(row)];
        f32 log_sum = keys > 0 ? log_sums[block.place(row)] : 0.0f, mean = 0;
        auto probability = [=](u64 i) {
            return visible.contains(block.first_key + i) ? expf(scores[start + i] * scale - log_sum) : 0.0f;
        };
        FOR_EACH_IN_WARP(i, keys) mean += probability(i) * d_probabilities[start + i];
        mean = warp_sum(mean);
        FOR_EACH_IN_WARP(i, keys) {
            f32 share = probability(i);
            probabilities[start + i] = Float(share);
            d_scores[start + i] = Float(share * (d_probabilities[start + i] - mean) * scale);
        }
    }
}
