// The driver's state. Nothing here is ever destroyed, because the engine's thread outlives `main`.
#pragma once

#include <poll.h>

#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>

#include "kernel_abi.h"
#include "runtime.h"

namespace stand_in {

// Handles are serial numbers that are never reused, so a stale one is always recognised.
template <class Handle, class Value>
class Handles {
public:
    Handle add(Value value) {
        live.emplace(++last, std::move(value));
        return reinterpret_cast<Handle>(last);
    }

    Value& get(const char* call, Handle handle) {
        auto found = live.find(reinterpret_cast<uintptr_t>(handle));
        if (found == live.end()) violation("%s: handle %p was destroyed or never made", call, handle);
        return found->second;
    }

    void remove(Handle handle) { live.erase(reinterpret_cast<uintptr_t>(handle)); }

private:
    std::map<uintptr_t, Value> live;
    uintptr_t last = 0x100;
};

struct Operation {
    const char* call;
    Step step;
    Clock clock, after;
    Microseconds due;
};

struct Stream {
    size_t index;
    int device;
    CUstream handle;
    bool joins_null_stream, destroyed;
    Clock clock;
    std::deque<Operation> queue;
    uint64_t finished = 0;
    // The head of the queue waits for a wake-up.
    bool stalled = false;
    uint64_t priority = 0;
    Microseconds delay = 0;
};

struct Device {
    int physical;
    int retained = 0;
    size_t allocated = 0;
    // The default memory pool: what is allocated from it, what it has freed and not released, and how much of the two
    // together a synchronization leaves it.
    size_t pool_used = 0, pool_idle = 0;
    uint64_t release_threshold = 0;
    // What was freed since the last synchronization. A trim cannot release it.
    size_t pool_unseen = 0;
    Stream* null_stream = nullptr;
};

class Driver final : public Runtime {
public:
    // devices.cc
    int current_device(const char* call) override;
    CUuuid uuid(int device) override;
    void require_current(const char* call, int device);

    // streams.cc
    Stream& open_stream(int device, bool joins_null_stream);
    Stream& stream(const char* call, int device, CUstream handle);
    Clock position(const char* call, int device, CUstream stream) override;
    void synchronize_device(int device);

    // engine.cc
    void lock() override { mutex.lock(); }
    void unlock() override { mutex.unlock(); }
    void start_engine();
    Clock enqueue(const char* call, int device, CUstream stream, Step step, const Clock& after = {}) override;
    void spawn(Microseconds not_before, Step step) override;
    bool query(const Clock& point) override;
    void block_until(const std::function<bool()>& done) override;
    void synchronize(Clock point);
    void wake_on(int fd, short events) override;
    void wake_at(Microseconds time) override;

    // memory.cc
    void release_pools();

    // arena.cc
    void access(const void* address, size_t bytes, Access kind) override;

    std::vector<Device> devices;
    std::vector<std::unique_ptr<Stream>> streams;
    Handles<CUstream, Stream*> stream_handles;
    // What the host has seen finish. It precedes all later work, whichever thread saw it.
    Clock host;
    // The stream whose first operation is executing.
    Stream* running = nullptr;

private:
    struct Task {
        Microseconds not_before;
        Step step;
    };

    [[noreturn]] void run_engine();
    bool run_tasks();
    bool run_streams();
    Stream* pick_stream();
    bool reached(const Clock& point, const Stream* except = nullptr) const;
    void sleep();

    std::mutex mutex;
    std::condition_variable_any progressed;
    std::list<Task> tasks;
    // The work that the host has queried or waited for, which is no longer held back.
    Clock wanted;
    std::vector<pollfd> watched;
    Microseconds next_wake = 0;
    bool asleep = false;
    int doorbell = -1;
};

inline Driver& driver = *new Driver;

// devices.cc
size_t device_capacity();
int driver_version();
bool has_memory_pools();
constexpr int compute_capability = 90;

// arena.cc
struct Allocation {
    struct Use {
        uintptr_t begin, end;
        Access kind;
        const char* call;
        size_t stream;
        CUstream handle;
        uint64_t tick;
    };

    static constexpr int pinned = -1;

    uintptr_t begin, end;
    int device;
    // `usable` follows the stream, while `freed` is set by the host's call.
    bool usable = false, freed = false;
    bool pooled = false;
    std::vector<Use> uses;
};

constexpr size_t arena_bytes = size_t(1) << 40;
inline uintptr_t arena_begin;
inline bool in_arena(uintptr_t address) { return address - arena_begin < arena_bytes; }

void reserve_arena();
void open_arena_to_this_thread();
// Null when the arena is used up.
Allocation* allocate(size_t bytes, int device);
void poison(Allocation& allocation);
void release(Allocation& allocation);
// The allocation that the address lies in or just after, or null.
Allocation* find_allocation(uintptr_t address);
// The allocation that lets the running operation touch this range. It is a violation if there is none.
Allocation& checked_allocation(uintptr_t address, size_t bytes, Access kind);

// grid.cc
struct Launch {
    const Kernel* kernel;
    Hooks* hooks;
    Index grid, block;
    std::vector<std::vector<char>> arguments;
};

void run_grid(Launch& launch);

}  // namespace stand_in
