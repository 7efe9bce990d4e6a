// The GPU versions of the kernels in ../cpu.rs, with the same operations in the same order.

__device__ u64 random_bits(u64 key, u64 index) {
    u64 x = key + (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

__device__ f32 unit(u64 bits) { return (f32)(((u32)bits & 0xffffff) + 1) / (1 << 24); }

extern "C" __global__ void draw_constant(f32* values, u64 n, f32 value, u64, u64) {
    FOR_EACH(i, n) values[i] = value;
}

extern "C" __global__ void draw_uniform(f32* values, u64 n, f32 bound, u64 key, u64 first) {
    FOR_EACH(i, n) values[i] = (2.0f * unit(random_bits(key, first + i)) - 1.0f) * bound;
}

extern "C" __global__ void draw_normal(f32* values, u64 n, f32 deviation, u64 key, u64 first) {
    FOR_EACH(i, n) {
        u64 bits = random_bits(key, first + i);
        values[i] = sqrtf(-2.0f * logf(unit(bits))) * cosf(6.28318530717958647692f * unit(bits >> 32)) * deviation;
    }
}

extern "C" __global__ void add(f32* __restrict__ sum, const f32* __restrict__ term, u64 n) {
    map(n, [](f32& sum, f32 term) { sum += term; }, sum, term);
}

extern "C" __global__ void scale(f32* values, u64 n, f32 factor) {
    map(n, [=](f32& value) { value *= factor; }, values);
}

// A sum of squares takes two launches, because atomic adds would make its order vary.
extern "C" __global__ void sum_squares(f64* __restrict__ sums, const f32* __restrict__ values, u64 n) {
    f64 sum = 0;
    map(n, [&](f32 value) { sum += (f64)value * value; }, values);
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

extern "C" __global__ void add_sums(f64* __restrict__ total, const f64* __restrict__ sums, u64 n) {
    f64 sum = 0;
    FOR_EACH(i, n) sum += sums[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) *total += sum;
}

struct GradientStats {
    f64 norm, scale, samples, squares;
};

// In the next two kernels, only the first thread does anything.

extern "C" __global__ void average_over_samples(GradientStats* stats) {
    if (threadIdx.x == 0) stats->scale = 1.0 / stats->samples;
}

extern "C" __global__ void clip(GradientStats* stats, f32 max_norm) {
    if (threadIdx.x != 0) return;
    stats->norm = sqrt(stats->squares) * stats->scale;
    f64 factor = fmin(max_norm / (stats->norm + 1e-6), 1.0);
    stats->scale = isfinite(stats->norm) ? stats->scale * factor : (f64)__uint_as_float(0x7fc00000);
}

// Unsigned, so that a negative number is out of range.
struct Piece {
    u64 start, end, slot;
};

// `stats` begins with a `GradientStats`. Each block takes whole pieces, and all threads that write a slot write 1.
extern "C" __global__ void mark_non_finite(f64* stats, u64 slots, const f32* gradient, u64 n, const Piece* pieces,
                                           u64 count) {
    if (isfinite(((const GradientStats*)stats)->squares)) return;
    for (u64 index = blockIdx.x; index < count; index += gridDim.x) {
        Piece piece = pieces[index];
        if (piece.start > piece.end || piece.end > n) continue;
        if (piece.slot < sizeof(GradientStats) / sizeof(f64) || piece.slot >= slots) continue;
        bool found = false;
        for (u64 i = piece.start + threadIdx.x; i < piece.end; i += BLOCK) found |= !isfinite(gradient[i]);
        if (found) stats[piece.slot] = 1.0;
    }
}

// In both optimizers a `stored_scale` that is not null takes the place of the step's `gradient_scale`.
// If it is NaN, they change nothing.

struct AdamWStep {
    f32 gradient_scale, decay, one_minus_beta1, beta2, one_minus_beta2, step_size, correction, eps;
};

extern "C" __global__ void adamw(f32* __restrict__ weights, const f32* __restrict__ gradient, f32* __restrict__ mean,
                                 f32* __restrict__ variance, u64 n, AdamWStep s, const f64* __restrict__ stored_scale) {
    if (stored_scale && isnan(*stored_scale)) return;
    if (stored_scale) s.gradient_scale = *stored_scale;
    auto update = [=](f32& w, f32 g, f32& m, f32& v) {
        g *= s.gradient_scale;
        m += (g - m) * s.one_minus_beta1;
        v = v * s.beta2 + g * g * s.one_minus_beta2;
        w = w * s.decay - s.step_size * m / (sqrtf(v) * s.correction + s.eps);
    };
    map(n, update, weights, gradient, mean, variance);
}

struct SgdStep {
    f32 gradient_scale, lr, weight_decay, momentum, intake;
    bool nesterov;
};

// With no momentum, `velocity` is null.
extern "C" __global__ void sgd(f32* __restrict__ weights, const f32* __restrict__ gradient, f32* __restrict__ velocity,
                               u64 n, SgdStep s, const f64* __restrict__ stored_scale) {
    if (stored_scale && isnan(*stored_scale)) return;
    if (stored_scale) s.gradient_scale = *stored_scale;
    auto slope = [=](f32 w, f32 g) { return g * s.gradient_scale + w * s.weight_decay; };
    if (!velocity) return map(n, [=](f32& w, f32 g) { w -= s.lr * slope(w, g); }, weights, gradient);
    auto update = [=](f32& w, f32 g, f32& v) {
        g = slope(w, g);
        v = v * s.momentum + g * s.intake;
        w -= s.lr * (s.nesterov ? g + v * s.momentum : v);
    };
    map(n, update, weights, gradient, velocity);
}

// The 16-bit floats. Both round to the nearest, and a tie to the even one.

struct bf16 {
    u16 bits;

    bf16() = default;

    __device__ explicit bf16(f32 value) {
        u32 x = __float_as_uint(value);
        bits = value != value ? (x >> 16) | 0x40 : (x + 0x7fff + (x >> 16 & 1)) >> 16;
    }

    __device__ explicit operator f32() const { return __uint_as_float((u32)bits << 16); }
};

struct f16 {
    u16 bits;

    f16() = default;

    __device__ explicit f16(f32 value) {
        u32 x = __float_as_uint(value) & 0x7fffffff;
        u32 size = x > 0x7f800000    ? 0x7e00
                   : x >= 0x477ff000 ? 0x7c00
                   // Beside 0.5 an f32 has the spacing of the subnormal f16s, so the sum does the rounding.
                   : x < 0x38800000 ? __float_as_uint(fabsf(value) + 0.5f) - 0x3f000000
                                    : (x - 0x38000000 + 0xfff + (x >> 13 & 1)) >> 13;
        bits = (__float_as_uint(value) >> 16 & 0x8000) | size;
    }

    __device__ explicit operator f32() const {
        u32 moved = (u32)(bits & 0x7fff) << 13;
        // The factor moves the exponent's bias from 15 to 127, and normalises subnormals.
        u32 size = moved >= 0x0f800000 ? moved | 0x7f800000 : __float_as_uint(__uint_as_float(moved) * 0x1p112f);
        return __uint_as_float((u32)(bits & 0x8000) << 16 | size);
    }
};

extern "C" __global__ void add_bf16(bf16* __restrict__ sum, const bf16* __restrict__ term, u64 n) {
    map(n, [](bf16& sum, bf16 term) { sum = bf16(f32(sum) + f32(term)); }, sum, term);
}

extern "C" __global__ void scale_bf16(bf16* values, u64 n, f32 factor) {
    map(n, [=](bf16& value) { value = bf16(f32(value) * factor); }, values);
}

// `to = from / divisor`, worked out in the wider type. `to` may be `from`.
#define CAST(From, To, Wide)                                                                                       \
    extern "C" __global__ void cast_##From##_##To(To* to, const From* from, u64 n, f64 divisor) {                  \
        bool divides = divisor != 1;                                                                               \
        map(n, [=](To& to, From from) { to = To(divides ? Wide(from) / Wide(divisor) : Wide(from)); }, to, from); \
    }

CAST(f32, f32, f32)
CAST(f64, f64, f64)
CAST(i64, i64, i64)
CAST(bf16, f32, f32)
CAST(f32, bf16, f32)
CAST(f16, f32, f32)
CAST(f32, f16, f32)
CAST(i32, i64, i64)
CAST(i64, i32, i64)
CAST(u8, i64, i64)
CAST(i64, u8, i64)
