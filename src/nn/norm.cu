// The twins of the kernels in norm.rs. A warp takes a row.

// `bias` may be null.
extern "C" __global__ void TYPED(row_norm)(Float* y, const Float* x, const f32* weight, const f32* bias, u64 rows,
                                           u64 width, f32 eps, bool centred) {
    FOR_EACH_ROW_BY_WARP(row, rows) {
        u64 count = row < rows ? width : 0, start = row * count;
        Moments moments = moments_of(x + start, count, eps, centred);
        FOR_EACH_IN_WARP(i, count) {
            y[start + i] = Float((f32(x[start + i]) - moments.mean) * moments.scale * weight[i] + (bias ? bias[i] : 0.0f));
        }
    }
}

// It also leaves each row's moments, for `norm_weight_sums`.
extern "C" __global__ void TYPED(norm_backward)(Float* dx, Moments* all_moments, const Float* x, const Float* dy,
                                                const f32* weight, u64 rows, u64 width, f32 eps, bool centred) {
    FOR_EACH_ROW_BY_WARP(row, rows) {
        u64 count = row < rows ? width : 0, start = row * count;
        Moments moments = moments_of(x + start, count, eps, centred);
        auto normalised = [=](u64 i) { return (f32(x[start + i]) - moments.mean) * moments.scale; };
        // The parts of the gradient that would only change the row's mean and its length.
        f32 shift = 0, stretch = 0;
        FOR_EACH_IN_WARP(i, count) {
            f32 gradient = f32(dy[start + i]) * weight[i];
            shift += gradient;
            stretch += gradient * normalised(i);
        }
        shift = centred ? warp_sum(shift) / (f32)width : 0.0f;
        stretch = warp_sum(stretch) / (f32)width;
        FOR_EACH_IN_WARP(i, count) {
            dx[start + i] = Float((f32(dy[start + i]) * weight[i] - shift - normalised(i) * stretch) * moments.scale);
        }
        if (count > 0 && threadIdx.x % WARP == 0) all_moments[row] = moments;
    }
}

// Sets a row of `sums` to the weight's gradient from each chunk of rows.
extern "C" __global__ void TYPED(norm_weight_sums)(f32* sums, const Moments* moments, const Float* x, const Float* dy,
                                                   u64 rows, u64 width) {
    FOR_EACH(i, (rows + CHUNK - 1) / CHUNK * width) {
        u64 first = i / width * CHUNK, column = i % width;
        f32 sum = 0;
        for (u64 row = first; row < rows && row < first + CHUNK; row++) {
            sum += f32(dy[row * width + column]) * ((f32(x[row * width + column]) - moments[row].mean) * moments[row].scale);
        }
        sums[i] = sum;
    }
}
