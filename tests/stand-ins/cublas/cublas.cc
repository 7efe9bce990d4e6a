// cuBLAS: handles, and plain matrix products of f32 or bf16.
#include <cublas_v2.h>

#include "runtime.h"

// Never freed, so that use after cublasDestroy is recognised.
struct cublasContext {
    int device;
    CUstream stream = nullptr;
    cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
    bool destroyed = false;
};

namespace stand_in {

static float rounded_to_bf16(float value) {
    unsigned bits = __builtin_bit_cast(unsigned, value);
    bits = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_bit_cast(float, bits & 0xffff0000);
}

// Column-major, as stored.
struct Matrix {
    const char* data;
    cudaDataType type;
    size_t rows, columns, leading;

    size_t element() const { return type == CUDA_R_16BF ? 2 : 4; }
    const char* at(size_t i, size_t j) const { return data + (j * leading + i) * element(); }

    float get(size_t i, size_t j) const {
        if (type == CUDA_R_32F) return *reinterpret_cast<const float*>(at(i, j));
        return __builtin_bit_cast(float, unsigned(*reinterpret_cast<const unsigned short*>(at(i, j))) << 16);
    }

    void set(size_t i, size_t j, float value) const {
        void* place = const_cast<char*>(at(i, j));
        if (type == CUDA_R_32F) *static_cast<float*>(place) = value;
        else *static_cast<unsigned short*>(place) = __builtin_bit_cast(unsigned, rounded_to_bf16(value)) >> 16;
    }

    void declare(Access kind) const {
        if (rows == leading) return runtime().access(data, rows * columns * element(), kind);
        for (size_t j = 0; j < columns; j++) runtime().access(at(0, j), rows * element(), kind);
    }
};

struct Product {
    Matrix a, b, c;
    bool transpose_a, transpose_b;
    float alpha, beta;
    // cuBLAS may split a sum and keep its parts in the type of C, unless the math mode forbids that.
    bool rounds_partial_sums;

    bool operator()() const {
        size_t m = c.rows, k = alpha == 0 ? 0 : transpose_a ? a.rows : a.columns;
        if (k) a.declare(Access::read), b.declare(Access::read);
        c.declare(Access::write);

        // With op(A) packed by columns, the inner loop is contiguous in all four cases.
        std::vector<float> packed(m * k), sums(m);
        for (size_t p = 0; p < k; p++)
            for (size_t i = 0; i < m; i++) packed[p * m + i] = transpose_a ? a.get(p, i) : a.get(i, p);
        for (size_t j = 0; j < c.columns; j++) {
            std::fill(sums.begin(), sums.end(), 0.0f);
            for (size_t p = 0; p < k; p++) {
                float factor = transpose_b ? b.get(j, p) : b.get(p, j);
                for (size_t i = 0; i < m; i++) sums[i] += packed[p * m + i] * factor;
                if (rounds_partial_sums)
                    for (float& sum : sums) sum = rounded_to_bf16(sum);
            }
            for (size_t i = 0; i < m; i++) c.set(i, j, alpha * sums[i] + (beta == 0 ? 0 : beta * c.get(i, j)));
        }
        return true;
    }
};

// An operand of a batch, as the caller gives it.
struct Operand {
    const void* data;
    cudaDataType type;
    int leading;
    long long stride;

    Matrix stored(int index, bool transposed, size_t rows, size_t columns) const {
        Matrix matrix = {static_cast<const char*>(data), type, transposed ? columns : rows, transposed ? rows : columns,
                         size_t(leading)};
        matrix.data += index * stride * matrix.element();
        return matrix;
    }
};

static bool overlap(const Matrix& x, const Matrix& y) {
    // Strided matrices may interleave, so only dense ones are compared.
    if (x.rows != x.leading || y.rows != y.leading || !x.columns || !y.columns) return false;
    return x.data < y.at(0, y.columns) && y.data < x.at(0, x.columns);
}

static cublasContext& live(const char* call, cublasHandle_t handle) {
    if (!handle || handle->destroyed) violation("%s: the handle was destroyed or never made", call);
    return *handle;
}

static cublasStatus_t multiply(const char* call, cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                               int m, int n, int k, const void* alpha, Operand a, Operand b, const void* beta, Operand c,
                               int batch, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    Locked locked(runtime());
    cublasContext& context = live(call, handle);
    log_call("%s m=%d n=%d k=%d batch=%d type=%s stream=%p", call, m, n, k, batch, a.type == CUDA_R_16BF ? "bf16" : "f32",
             context.stream);
    if (runtime().current_device(call) != context.device) violation("%s: the handle's device is not current", call);

    bool ta = op_a != CUBLAS_OP_N, tb = op_b != CUBLAS_OP_N;
    if (unsigned(op_a) > CUBLAS_OP_C || unsigned(op_b) > CUBLAS_OP_C || m < 0 || n < 0 || k < 0 || batch < 0 || !alpha ||
        !beta || a.leading < std::max(1, ta ? k : m) || b.leading < std::max(1, tb ? n : k) || c.leading < std::max(1, m))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (compute != CUBLAS_COMPUTE_32F || algorithm != CUBLAS_GEMM_DEFAULT || a.type != b.type ||
        (a.type != CUDA_R_32F && a.type != CUDA_R_16BF) || (c.type != a.type && c.type != CUDA_R_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!m || !n) return CUBLAS_STATUS_SUCCESS;
    if (batch > 1 && c.stride < (n - 1ll) * c.leading + m) violation("%s: the matrices of C overlap", call);

    bool rounds = c.type == CUDA_R_16BF && !(context.math_mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    for (int i = 0; i < batch; i++) {
        Product product = {a.stored(i, ta, m, k), b.stored(i, tb, k, n), c.stored(i, false, m, n), ta, tb,
                           *static_cast<const float*>(alpha), *static_cast<const float*>(beta), rounds};
        if (overlap(product.a, product.c) || overlap(product.b, product.c)) violation("%s: C overlaps A or B", call);
        runtime().enqueue(call, context.device, context.stream, product);
    }
    return CUBLAS_STATUS_SUCCESS;
}

extern "C" {

cublasStatus_t cublasGetProperty(libraryPropertyType type, int* value) {
    if (type != MAJOR_VERSION && type != MINOR_VERSION && type != PATCH_LEVEL) return CUBLAS_STATUS_INVALID_VALUE;
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : type == MINOR_VERSION ? CUBLAS_VER_MINOR : CUBLAS_VER_PATCH;
    return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
    switch (status) {
        case CUBLAS_STATUS_SUCCESS: return "success";
        case CUBLAS_STATUS_NOT_INITIALIZED: return "the library was not initialized";
        case CUBLAS_STATUS_INVALID_VALUE: return "an unsupported value or parameter was passed to the function";
        case CUBLAS_STATUS_NOT_SUPPORTED: return "the requested functionality is not supported";
        default: return "unknown status";
    }
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    log_call("cublasCreate [alloc]");
    if (!find_runtime()) return CUBLAS_STATUS_NOT_INITIALIZED;
    Locked locked(runtime());
    *handle = new cublasContext{runtime().current_device("cublasCreate")};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    log_call("cublasDestroy [free]");
    Locked locked(runtime());
    live("cublasDestroy", handle).destroyed = true;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    log_call("cublasSetStream stream=%p", stream);
    Locked locked(runtime());
    live("cublasSetStream", handle).stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    Locked locked(runtime());
    live("cublasSetMathMode", handle).math_mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
    return multiply("cublasGemmEx", handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, 0}, {b, b_type, ldb, 0}, beta,
                    {c, c_type, ldc, 0}, 1, compute, algorithm);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                                          long long stride_a, const void* b, cudaDataType b_type, int ldb,
                                          long long stride_b, const void* beta, void* c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batch, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algorithm) {
    return multiply("cublasGemmStridedBatchedEx", handle, op_a, op_b, m, n, k, alpha, {a, a_type, lda, stride_a},
                    {b, b_type, ldb, stride_b}, beta, {c, c_type, ldc, stride_c}, batch, compute, algorithm);
}

}  // extern "C"
}  // namespace stand_in
