// CUDA's built-ins for the host. It is pasted before each program, after kernel_abi.h, and like NVRTC has no headers.

#define __CUDACC_RTC__ 1
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, on one thread.
#define __shared__ static
// A barrier lets other threads write, which `restrict` would let the compiler ignore.
#define __restrict__

#define threadIdx (stand_in_hooks.thread)
#define blockIdx (stand_in_hooks.block)
#define blockDim (stand_in_hooks.block_size)
#define gridDim (stand_in_hooks.grid_size)

using size_t = decltype(sizeof 0);

extern "C" {

stand_in::Hooks stand_in_hooks;

float sqrtf(float), logf(float), expf(float), sinf(float), cosf(float), tanhf(float), erff(float), fabsf(float);
float floorf(float), rintf(float), powf(float, float), fmaxf(float, float), fminf(float, float);
float fmaf(float, float, float);
double sqrt(double), log(double), exp(double), sin(double), cos(double), fabs(double), pow(double, double);
double fmax(double, double), fmin(double, double), log1p(double);
void* memcpy(void*, const void*, size_t);

// -fsanitize=thread makes the compiler call these before each load and store. No sanitizer is linked in.
#define STAND_IN_HOOK [[gnu::no_sanitize("thread"), gnu::visibility("hidden"), gnu::used]] void
#define STAND_IN_SIZED_HOOKS(n)                                                          \
    STAND_IN_HOOK __tsan_read##n(void* p) { stand_in_hooks.touch(size_t(p), n, false); } \
    STAND_IN_HOOK __tsan_write##n(void* p) { stand_in_hooks.touch(size_t(p), n, true); }
STAND_IN_SIZED_HOOKS(1)
STAND_IN_SIZED_HOOKS(2)
STAND_IN_SIZED_HOOKS(4)
STAND_IN_SIZED_HOOKS(8)
STAND_IN_SIZED_HOOKS(16)
STAND_IN_HOOK __tsan_read_range(void* p, long n) { stand_in_hooks.touch(size_t(p), n, false); }
STAND_IN_HOOK __tsan_write_range(void* p, long n) { stand_in_hooks.touch(size_t(p), n, true); }
STAND_IN_HOOK __tsan_init() {}

// -fsanitize=alignment makes it call this for an access that is not aligned as its type asks.
struct stand_in_mismatch {
    const char* file;
    unsigned line, column;
    const void* type;
    unsigned char log_alignment;
};
STAND_IN_HOOK __ubsan_handle_type_mismatch_v1(void* mismatch, void* p) {
    stand_in_hooks.misaligned(size_t(p), 1ul << static_cast<stand_in_mismatch*>(mismatch)->log_alignment);
}

}  // extern "C"

inline void __syncthreads() { stand_in_hooks.barrier(); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

namespace stand_in {

template <class T>
constexpr bool is_pointer = false;
template <class T>
constexpr bool is_pointer<T*> = true;

template <auto kernel>
struct Entry;
template <class... Parameters, void (*kernel)(Parameters...)>
struct Entry<kernel> {
    template <size_t... i>
    static void run(void* const* arguments) {
        kernel(*static_cast<Parameters*>(arguments[i])...);
    }

    // The last entry keeps the array from being empty.
    static constexpr Parameter parameters[] = {{sizeof(Parameters), is_pointer<Parameters>}..., {}};

    static constexpr Kernel describe(unsigned max_threads = 1024, unsigned = 0) {
        return {run<__integer_pack(sizeof...(Parameters))...>, max_threads, sizeof...(Parameters), parameters};
    }
};

}  // namespace stand_in

#line 1
