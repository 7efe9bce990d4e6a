// The twins of the kernels in rotary.rs.

#ifdef FIRST_TYPE
extern "C" __global__ void rotary_table(f32* table, const f32* frequencies, const u32* positions, u64 rows, u64 pairs) {
    FOR_EACH(i, rows * pairs) {
        u64 row = i / pairs, pair = i % pairs;
        f32 angle = (f32)positions[row] * frequencies[pair];
        table[2 * row * pairs + pair] = cosf(angle);
        table[(2 * row + 1) * pairs + pair] = sinf(angle);
    }
}
#endif

// A warp takes a head.
extern "C" __global__ void TYPED(rotate)(Float* x, const f32* table, u64 rows, u64 heads, u64 pairs, f32 sign) {
    FOR_EACH_ROW_BY_WARP(head, rows * heads) {
        if (head >= rows * heads) break;
        Float* first = x + 2 * head * pairs;
        const f32* cosines = table + 2 * (head / heads) * pairs;
        FOR_EACH_IN_WARP(pair, pairs) {
            f32 a = f32(first[pair]), b = f32(first[pairs + pair]), cosine = cosines[pair], sine = sign * cosines[pairs + pair];
            first[pair] = Float(a * cosine - b * sine);
            first[pairs + pair] = Float(b * cosine + a * sine);
        }
    }
}
