// The twins of the kernels in cpu.rs that copy rows.

extern "C" __global__ void TYPED(fill_rows)(Float* y, const Float* values, u64 rows, u64 columns) {
    FOR_EACH_ROW(row, rows) copy_row(y + row * columns, values, columns);
}

extern "C" __global__ void TYPED(look_up)(Float* y, const Float* table, u64 entries, const u32* ids, u64 rows, u64 columns) {
    FOR_EACH_ROW(row, rows) copy_row(y + row * columns, table + below(entries, ids[row]) * columns, columns);
}
