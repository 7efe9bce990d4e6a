// Kernels and matrix products.
#include "check.h"

constexpr const char* kernel_source = R"(
struct Pair { float *first, *second; };
template <class F> __device__ __forceinline__ void each(size_t n, F f) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) f(i);
}
#define MAP(name, value) extern "C" __global__ void name(float* __restrict__ x, size_t n) { \
    each(n, [&](size_t i) { x[i] = value; }); }
MAP(root, sqrtf(x[i]))
struct alignas(16) Four { float at[4]; };
extern "C" __global__ void turn(Four* to, const Four* from) {
    Four four = *from;
    *to = {four.at[3], four.at[2], four.at[1], four.at[0]};
}
extern "C" __global__ void ends(Pair pair) { *pair.first = *pair.second = 5; }
extern "C" __global__ void __launch_bounds__(2 * (64)) total(const float* x, size_t n, float* out) {
    __shared__ float sums[128];
    float sum = 0;
    each(n, [&](size_t i) { sum += x[i]; });
    sums[threadIdx.x] = sum;
    for (unsigned half = 64; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}
)";

static CUresult load(CUmodule* module, const char* option) {
    nvrtcProgram program;
    size_t size;
    OK(nvrtcCreateProgram(&program, kernel_source, nullptr, 0, nullptr, nullptr));
    OK(nvrtcCompileProgram(program, 1, &option) || nvrtcGetCUBINSize(program, &size));
    std::vector<char> image(size);
    OK(nvrtcGetCUBIN(program, image.data()) || nvrtcDestroyProgram(&program));
    return cuModuleLoadData(module, image.data());
}

static CUresult launch(const char* name, unsigned grid, unsigned block, CUstream stream, auto... values) {
    CUmodule module;
    CUfunction function;
    OK(load(&module, "--gpu-architecture=sm_90") || cuModuleGetFunction(&function, module, name));
    void* arguments[] = {&values...};
    return cuLaunchKernel(function, grid, 1, 1, block, 1, 1, 0, stream, arguments, nullptr);
}

PASSES(kernels_with_and_without_barriers) {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(1000, 9)), out = gpu.upload({0, 0});
    OK(launch("root", 3, 32, gpu.a, x, 1000ul));
    // Enough launches to see both orders of threads.
    for (int i = 0; i < 8; i++) {
        OK(launch("total", 2, 128, gpu.a, x, 1000ul, out));
        EXPECT(gpu.download(out, 2) == Floats({512 * 3, 488 * 3}));
    }
}

PASSES(disjoint_parts_of_a_buffer_do_not_race) {
    Gpu gpu;
    CUdeviceptr x = gpu.upload({4, 4, 4});
    struct {
        CUdeviceptr first, second;
    } pair = {x, x + 8};
    OK(launch("ends", 1, 1, gpu.a, pair) || launch("root", 1, 32, gpu.b, x + 4, 1ul) || cuCtxSynchronize());
    EXPECT(gpu.download(x, 3) == Floats({5, 2, 5}));
}

REJECTS(kernels_that_share_one_element, "race") {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(100));
    launch("root", 1, 32, gpu.a, x, 51ul);
    launch("root", 1, 32, gpu.b, x + 200, 50ul);
    cuCtxSynchronize();
}

REJECTS(a_kernel_past_the_end, "out of bounds") {
    Gpu gpu;
    launch("root", 1, 32, gpu.a, gpu.upload(Floats(100)), 101ul);
    cuCtxSynchronize();
}

PASSES(aligned_vectors) {
    Gpu gpu;
    CUdeviceptr x = gpu.upload({1, 2, 3, 4, 0, 0, 0, 0});
    OK(launch("turn", 1, 1, gpu.a, x + 16, x));
    EXPECT(gpu.download(x + 16, 4) == Floats({4, 3, 2, 1}));
}

REJECTS(a_misaligned_vector_load, "no multiple of 16") {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(12));
    launch("turn", 1, 1, gpu.a, x, x + 24);
    cuCtxSynchronize();
}

REJECTS(a_misaligned_vector_store, "no multiple of 16") {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(12));
    launch("turn", 1, 1, gpu.a, x + 20, x);
    cuCtxSynchronize();
}

REJECTS(a_misaligned_float, "no multiple of 4") {
    Gpu gpu;
    launch("root", 1, 1, gpu.a, gpu.upload(Floats(2)) + 2, 1ul);
    cuCtxSynchronize();
}

REJECTS(a_kernel_given_host_memory, "not device memory") {
    Gpu gpu;
    float host = 0;
    launch("root", 1, 1, gpu.a, &host, 1ul);
    cuCtxSynchronize();
}

PASSES(bad_launches_images_and_sources_fail) {
    Gpu gpu;
    EXPECT(launch("root", 0, 32, gpu.a, 0ul, 0ul) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(launch("root", 1, 1025, gpu.a, 0ul, 0ul) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(launch("total", 1, 256, gpu.a, 0ul, 0ul, 0ul) == CUDA_ERROR_INVALID_VALUE);
    CUmodule module;
    EXPECT(load(&module, "--gpu-architecture=sm_80") == CUDA_ERROR_NO_BINARY_FOR_GPU);

    nvrtcProgram program;
    size_t size;
    OK(nvrtcCreateProgram(&program, "__global__ void f() { missing(); }", nullptr, 0, nullptr, nullptr));
    EXPECT(nvrtcCompileProgram(program, 0, nullptr) == NVRTC_ERROR_COMPILATION);
    OK(nvrtcGetProgramLogSize(program, &size));
    std::vector<char> log(size);
    OK(nvrtcGetProgramLog(program, log.data()));
    EXPECT(strstr(log.data(), "missing"));
}

// A 2 x 3 matrix times a 3 x 2 one.
static cublasStatus_t multiply(const Gpu& gpu, bool transposed, CUdeviceptr a, int lda, CUdeviceptr b, float beta,
                               CUdeviceptr c) {
    cublasHandle_t handle;
    OK(cublasCreate(&handle) || cublasSetStream(handle, gpu.a));
    cublasOperation_t op = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    float alpha = 2;
    return cublasGemmEx(handle, op, op, 2, 2, 3, &alpha, floats(a), CUDA_R_32F, lda, floats(b), CUDA_R_32F,
                        transposed ? 2 : 3, &beta, floats(c), CUDA_R_32F, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

PASSES(matrix_products) {
    Gpu gpu;
    CUdeviceptr by_rows = gpu.upload({1, 2, 3, 4, 5, 6}), by_columns = gpu.upload({1, 4, 2, 5, 3, 6});
    CUdeviceptr c = gpu.upload(Floats(4, NAN));
    OK(multiply(gpu, false, by_columns, 2, gpu.upload({1, 3, 5, 2, 4, 6}), 0, c));
    EXPECT(gpu.download(c, 4) == Floats({44, 98, 56, 128}));
    OK(multiply(gpu, true, by_rows, 3, by_rows, 1, c));
    EXPECT(gpu.download(c, 4) == Floats({88, 196, 112, 256}));
    EXPECT(multiply(gpu, true, by_rows, 2, by_rows, 1, c) == CUBLAS_STATUS_INVALID_VALUE);
}

REJECTS(a_product_past_the_end, "out of bounds") {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(6));
    multiply(gpu, false, x, 2, x, 0, gpu.upload(Floats(3)));
    cuCtxSynchronize();
}

REJECTS(a_batch_whose_products_overlap, "the matrices of C overlap") {
    Gpu gpu;
    cublasHandle_t handle;
    OK(cublasCreate(&handle));
    float one = 1, *x = floats(gpu.upload(Floats(4))), *c = floats(gpu.upload(Floats(8)));
    cublasGemmStridedBatchedEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 2, &one, x, CUDA_R_32F, 2, 0, x, CUDA_R_32F, 2, 0,
                               &one, c, CUDA_R_32F, 2, 3, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

REJECTS(a_product_onto_its_operand, "C overlaps") {
    Gpu gpu;
    CUdeviceptr x = gpu.upload(Floats(6));
    multiply(gpu, false, x, 2, x, 0, x);
}
