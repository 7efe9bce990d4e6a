// The self-test's cases, and what they share. Each case runs in a process of its own.
#pragma once

#include <cublas_v2.h>
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

struct Case {
    const char* name;
    // Part of the violation that must end the case, or null if it must pass.
    const char* report;
    void (*body)();
};

inline std::vector<Case> cases;

#define REJECTS(name, report)                                                 \
    static void name();                                                       \
    static const Case& name##_case = cases.emplace_back(#name, report, name); \
    static void name()
#define PASSES(name) REJECTS(name, nullptr)

#define EXPECT(condition) \
    ((condition) ? void() : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define OK(call) EXPECT((call) == 0)

using Floats = std::vector<float>;

inline float* floats(CUdeviceptr address) { return reinterpret_cast<float*>(address); }

// A current context with two streams.
struct Gpu {
    CUstream a, b;

    explicit Gpu(int device = 0) {
        CUcontext context;
        OK(cuInit(0));
        OK(cuDevicePrimaryCtxRetain(&context, device));
        OK(cuCtxSetCurrent(context));
        OK(cuStreamCreate(&a, CU_STREAM_NON_BLOCKING));
        OK(cuStreamCreate(&b, CU_STREAM_NON_BLOCKING));
    }

    // Ready for use on any stream.
    CUdeviceptr upload(const Floats& values) const {
        CUdeviceptr address;
        OK(cuMemAllocAsync(&address, values.size() * 4, a));
        OK(cuMemcpyHtoDAsync(address, values.data(), values.size() * 4, a));
        OK(cuStreamSynchronize(a));
        return address;
    }

    Floats download(CUdeviceptr address, size_t count) const {
        Floats values(count);
        OK(cuMemcpyDtoHAsync(values.data(), address, count * 4, a));
        return values;
    }
};

inline CUevent record(CUstream stream) {
    CUevent event;
    OK(cuEventCreate(&event, 0));
    OK(cuEventRecord(event, stream));
    return event;
}

// Runs `body` in a child process that dies with this one.
inline pid_t in_child(auto body) {
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    body();
    _exit(0);
}

inline int status_of(pid_t child) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child);
    return status;
}
