// The twin of the kernel in dropout.rs, with the same masks.

extern "C" __global__ void TYPED(dropout)(Float* y, const Float* x, const u64* row_keys, u64 rows, u64 columns, u64 layer_key,
                                          u64 threshold, f32 scale, u64 first_column) {
    FOR_EACH_ROW(row, rows) {
        u64 key = random_bits(row_keys[row], layer_key);
        FOR_EACH_IN_ROW(i, row, columns) {
            y[i] = Float(random_bits(key, first_column + i - row * columns) < threshold ? 0.0f : f32(x[i]) * scale);
        }
    }
}
