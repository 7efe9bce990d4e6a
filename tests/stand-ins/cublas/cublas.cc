// cuBLAS: handles and a plain single-precision matrix product.
#include <cublas_v2.h>

#include "runtime.h"

// Never freed, so that use after cublasDestroy is recognised.
struct cublasContext {
    int device;
    CUstream stream = nullptr;
    bool destroyed = false;
};

namespace stand_in {

// Column-major, as stored.
struct Matrix {
    const float* data;
    size_t rows, columns, leading;

    void declare(Access kind) const {
        if (rows == leading) return runtime().access(data, rows * columns * sizeof(float), kind);
        for (size_t j = 0; j < columns; j++) runtime().access(data + j * leading, rows * sizeof(float), kind);
    }
};

struct Product {
    Matrix a, b, c;
    bool transpose_a, transpose_b;
    float alpha, beta;

    bool operator()() const {
        size_t m = c.rows, k = alpha == 0 ? 0 : transpose_a ? a.rows : a.columns;
        if (k) a.declare(Access::read), b.declare(Access::read);
        c.declare(Access::write);

        // With op(A) packed by columns, the inner loop is contiguous in all four cases.
        std::vector<float> packed(m * k), sums(m);
        for (size_t p = 0; p < k; p++)
            for (size_t i = 0; i < m; i++)
                packed[p * m + i] = a.data[transpose_a ? i * a.leading + p : p * a.leading + i];
        for (size_t j = 0; j < c.columns; j++) {
            std::fill(sums.begin(), sums.end(), 0.0f);
            for (size_t p = 0; p < k; p++) {
                float factor = b.data[transpose_b ? p * b.leading + j : j * b.leading + p];
                for (size_t i = 0; i < m; i++) sums[i] += packed[p * m + i] * factor;
            }
            float* out = const_cast<float*>(c.data) + j * c.leading;
            for (size_t i = 0; i < m; i++) out[i] = alpha * sums[i] + (beta == 0 ? 0 : beta * out[i]);
        }
        return true;
    }
};

static Matrix stored(const float* data, bool transposed, size_t rows, size_t columns, size_t leading) {
    return transposed ? Matrix{data, columns, rows, leading} : Matrix{data, rows, columns, leading};
}

static bool overlap(const Matrix& x, const Matrix& y) {
    // Strided matrices may interleave, so only dense ones are compared.
    if (x.rows != x.leading || y.rows != y.leading || !x.columns || !y.columns) return false;
    return x.data < y.data + y.rows * y.columns && y.data < x.data + x.rows * x.columns;
}

static cublasContext& live(const char* call, cublasHandle_t handle) {
    if (!handle || handle->destroyed) violation("%s: the handle was destroyed or never made", call);
    return *handle;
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

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const float* alpha, const float* a, int lda, const float* b, int ldb, const float* beta,
                           float* c, int ldc) {
    const char* call = "cublasSgemm";
    Locked locked(runtime());
    cublasContext& context = live(call, handle);
    log_call("%s m=%d n=%d k=%d stream=%p", call, m, n, k, context.stream);
    if (runtime().current_device(call) != context.device) violation("%s: the handle's device is not current", call);

    bool ta = op_a != CUBLAS_OP_N, tb = op_b != CUBLAS_OP_N;
    if (unsigned(op_a) > CUBLAS_OP_C || unsigned(op_b) > CUBLAS_OP_C || m < 0 || n < 0 || k < 0 || !alpha || !beta ||
        lda < std::max(1, ta ? k : m) || ldb < std::max(1, tb ? n : k) || ldc < std::max(1, m))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (!m || !n) return CUBLAS_STATUS_SUCCESS;

    Product product = {
        stored(a, ta, m, k, lda), stored(b, tb, k, n, ldb), stored(c, false, m, n, ldc), ta, tb, *alpha, *beta};
    if (overlap(product.a, product.c) || overlap(product.b, product.c)) violation("%s: C overlaps A or B", call);
    runtime().enqueue(call, context.device, context.stream, product);
    return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
