// What the driver offers to the other stand-ins: streams that run their work, and checked access to device memory.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <functional>
#include <mutex>
#include <vector>

#include "common.h"

namespace stand_in {

// A vector clock: for each stream, how many of its operations are known to come first. It also names a point in the
// work of the process, which is reached when all those operations have finished.
struct Clock {
    std::vector<uint64_t> ticks;

    uint64_t at(size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }

    void join(const Clock& other) {
        ticks.resize(std::max(ticks.size(), other.ticks.size()));
        for (size_t i = 0; i < other.ticks.size(); i++) ticks[i] = std::max(ticks[i], other.ticks[i]);
    }

    bool covers(const Clock& other) const {
        for (size_t i = 0; i < other.ticks.size(); i++)
            if (at(i) < other.ticks[i]) return false;
        return true;
    }
};

enum class Access { read, write };

// Runs on the engine's thread and must not block. Returns true when finished; otherwise it is called again after a
// wake-up, which it arranges with `wake_on` or `wake_at`.
using Step = std::function<bool()>;

// One lock guards the state of all stand-ins. Every other method needs it, and steps run under it.
class Runtime {
public:
    virtual void lock() = 0;
    virtual void unlock() = 0;

    // The device of the calling thread's context. It is a violation to have none.
    virtual int current_device(const char* call) = 0;
    virtual CUuuid uuid(int device) = 0;

    // What work put on this stream now would be ordered after.
    virtual Clock position(const char* call, int device, CUstream stream) = 0;
    // Puts work on a stream and returns its end. The work is also held until `after`, but that orders no memory.
    virtual Clock enqueue(const char* call, int device, CUstream stream, Step step, const Clock& after = {}) = 0;
    // Runs work that belongs to no stream.
    virtual void spawn(Microseconds not_before, Step step) = 0;

    // Whether the point has been reached. If so the host now knows it, and if not the work is hurried.
    virtual bool query(const Clock& point) = 0;
    // Releases the lock until the engine has made `done` true.
    virtual void block_until(const std::function<bool()>& done) = 0;

    // Called by a step on a stream: checks bounds, lifetime and order, and remembers the access.
    virtual void access(const void* address, size_t bytes, Access kind) = 0;
    // Called by a step: calls the unfinished steps again when this descriptor is ready.
    virtual void wake_on(int fd, short events) = 0;
    // Called from anywhere: calls the unfinished steps again, at that time at the latest.
    virtual void wake_at(Microseconds time) = 0;
};

using Locked = std::lock_guard<Runtime>;

// Found at first use, so that versions and error strings work with no driver, as NVIDIA's do.
inline Runtime* find_runtime() {
    static Runtime* const found = []() -> Runtime* {
        void* driver = dlopen("libcuda.so.1", RTLD_NOW);
        void* entry = driver ? dlsym(driver, "stand_in_runtime") : nullptr;
        return entry ? reinterpret_cast<Runtime* (*)()>(entry)() : nullptr;
    }();
    return found;
}

inline Runtime& runtime() {
    if (!find_runtime()) violation("this call needs the stand-in libcuda.so.1, which is not on the library path");
    return *find_runtime();
}

}  // namespace stand_in
