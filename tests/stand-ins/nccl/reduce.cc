// The arithmetic of one hop of a reduction.
#include <cmath>

#include "comm.h"

namespace stand_in {

template <class T>
static T combine(T x, T y, ncclRedOp_t op) {
    if constexpr (std::is_integral_v<T>) {
        if (op == ncclSum) return T(uint64_t(x) + uint64_t(y));
        if (op == ncclProd) return T(uint64_t(x) * uint64_t(y));
        return op == ncclMin ? std::min(x, y) : std::max(x, y);
    } else {
        if (op == ncclSum) return x + y;
        if (op == ncclProd) return x * y;
        // Like NCCL's, these drop a NaN.
        return op == ncclMin ? std::fmin(x, y) : std::fmax(x, y);
    }
}

// The result of each hop is rounded to the type `Stored`.
template <class Stored, class Computed = Stored>
static void accumulate_as(char* total, const char* operand, size_t bytes, ncclRedOp_t op) {
    for (size_t offset = 0; offset < bytes; offset += sizeof(Stored)) {
        Stored x, y;
        memcpy(static_cast<void*>(&x), total + offset, sizeof x);
        memcpy(static_cast<void*>(&y), operand + offset, sizeof y);
        x = Stored(combine(Computed(x), Computed(y), op));
        memcpy(total + offset, &x, sizeof x);
    }
}

size_t size_of(ncclDataType_t type) {
    switch (type) {
        case ncclInt8:
        case ncclUint8: return 1;
        case ncclFloat16:
        case ncclBfloat16: return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        default: return 0;
    }
}

void accumulate(char* total, const char* operand, size_t bytes, ncclDataType_t type, ncclRedOp_t op) {
    switch (type) {
        case ncclInt8: return accumulate_as<int8_t>(total, operand, bytes, op);
        case ncclUint8: return accumulate_as<uint8_t>(total, operand, bytes, op);
        case ncclInt32: return accumulate_as<int32_t>(total, operand, bytes, op);
        case ncclUint32: return accumulate_as<uint32_t>(total, operand, bytes, op);
        case ncclInt64: return accumulate_as<int64_t>(total, operand, bytes, op);
        case ncclUint64: return accumulate_as<uint64_t>(total, operand, bytes, op);
        case ncclFloat16: return accumulate_as<__half, float>(total, operand, bytes, op);
        case ncclBfloat16: return accumulate_as<__nv_bfloat16, float>(total, operand, bytes, op);
        case ncclFloat32: return accumulate_as<float>(total, operand, bytes, op);
        case ncclFloat64: return accumulate_as<double>(total, operand, bytes, op);
        default: violation("type %d is not modelled", type);
    }
}

}  // namespace stand_in
