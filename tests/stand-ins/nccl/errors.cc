// Error texts and the version.
#include "comm.h"

namespace stand_in {

// As in NCCL, it is one buffer for the whole process.
static char last_error[256];

ncclResult_t fail(ncclComm* comm, ncclResult_t code, const std::string& reason) {
    snprintf(last_error, sizeof last_error, "%s", reason.c_str());
    if (comm) comm->error = code;
    return code;
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    log_call("ncclGetVersion");
    if (!version) return ncclInvalidArgument;
    *version = setting("STAND_IN_NCCL_VERSION", NCCL_VERSION_CODE);
    return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

const char* ncclGetErrorString(ncclResult_t result) {
    switch (result) {
        case ncclSuccess: return "no error";
        case ncclUnhandledCudaError: return "unhandled cuda error";
        case ncclSystemError: return "unhandled system error";
        case ncclInternalError: return "internal error";
        case ncclInvalidArgument: return "invalid argument";
        case ncclInvalidUsage: return "invalid usage";
        case ncclRemoteError: return "remote process exited or there was a network error";
        case ncclInProgress: return "NCCL operation in progress";
        default: return "unknown result code";
    }
}

}  // extern "C"
}  // namespace stand_in
