// Where device and pinned memory lives, and the checks on each access. Addresses are never reused, so a stale pointer
// cannot land in a newer allocation.
#include <sys/mman.h>

#include "driver.h"

namespace stand_in {

static auto& allocations = *new std::map<uintptr_t, Allocation>;
static uintptr_t arena_next;
// A protection key that only the engine's thread holds, so that the host faults on a device pointer. It is -1, which
// protects nothing, where the CPU has no keys.
static int device_key;

static size_t whole_pages(size_t bytes) {
    static const size_t page = sysconf(_SC_PAGESIZE);
    return (bytes + page - 1) / page * page;
}

static void set_host_access(uintptr_t begin, size_t bytes, bool allowed) {
    if (device_key < 0) return;
    if (pkey_mprotect(reinterpret_cast<void*>(begin), bytes, PROT_READ | PROT_WRITE, allowed ? 0 : device_key))
        violation("pkey_mprotect: %m");
}

void reserve_arena() {
    void* base = mmap(nullptr, arena_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) violation("cannot reserve address space for device memory: %m");
    madvise(base, arena_bytes, MADV_DONTDUMP);
    madvise(base, arena_bytes, MADV_NOHUGEPAGE);
    arena_next = arena_begin = reinterpret_cast<uintptr_t>(base);
    device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    set_host_access(arena_begin, arena_bytes, false);
}

void open_arena_to_this_thread() {
    if (device_key >= 0) pkey_set(device_key, 0);
}

Allocation* allocate(size_t bytes, int device) {
    // The gap keeps an overrun out of the neighbours.
    uintptr_t begin = arena_next + whole_pages(1);
    if (bytes > arena_bytes || !in_arena(begin + bytes)) return nullptr;
    arena_next = begin + whole_pages(bytes);
    if (device == Allocation::pinned) set_host_access(begin, whole_pages(bytes), true);
    return &(allocations[begin] = {begin, begin + bytes, device});
}

// All ones is a NaN in every floating-point type.
void poison(Allocation& allocation) {
    memset(reinterpret_cast<void*>(allocation.begin), 0xff, allocation.end - allocation.begin);
}

void release(Allocation& allocation) {
    uintptr_t begin = allocation.begin;
    size_t bytes = whole_pages(allocation.end - begin);
    if (allocation.device == Allocation::pinned) {
        poison(allocation);
        set_host_access(begin, bytes, false);
    }
    // Without a key, poison is all that tells the host that it reads freed pinned memory.
    if (allocation.device != Allocation::pinned || device_key >= 0)
        madvise(reinterpret_cast<void*>(begin), bytes, MADV_DONTNEED);
    allocations.erase(begin);
}

Allocation* find_allocation(uintptr_t address) {
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    Allocation& candidate = std::prev(after)->second;
    return address <= candidate.end ? &candidate : nullptr;
}

static const char* verb(Access kind) { return kind == Access::write ? "writes" : "reads"; }

Allocation& checked_allocation(uintptr_t address, size_t bytes, Access kind) {
    Allocation* found = find_allocation(address);
    const char* fault = nullptr;
    if (!in_arena(address))
        fault = "is not device memory";
    else if (!found)
        fault = "was freed or is out of bounds";
    else if (bytes > found->end - address)
        fault = "runs out of bounds";
    else if (!found->usable)
        fault = "is unordered with its allocation";
    else if (found->device != Allocation::pinned && found->device != driver.running->device)
        fault = "belongs to another device";
    if (fault)
        violation("%s on stream %p %s %zu bytes at %#lx, which %s", driver.running->queue.front().call,
                  driver.running->handle, verb(kind), bytes, address, fault);
    return *found;
}

// Operations execute in an order that respects their clocks. So an earlier use that this one's clock does not cover is
// unordered with it, and a race is found whichever of the two happened to run first.
void Driver::access(const void* address, size_t bytes, Access kind) {
    if (!bytes) return;
    uintptr_t begin = reinterpret_cast<uintptr_t>(address), end = begin + bytes;
    Allocation& allocation = checked_allocation(begin, bytes, kind);
    const Operation& operation = running->queue.front();
    std::erase_if(allocation.uses, [&](const Allocation::Use& use) {
        if (use.end <= begin || end <= use.begin) return false;
        bool ordered = operation.clock.at(use.stream) >= use.tick;
        if (!ordered && (kind == Access::write || use.kind == Access::write))
            violation(
                "race: %s on stream %p %s bytes %lu..%lu of allocation %#lx, unordered with %s on stream %p, "
                "which %s bytes %lu..%lu",
                operation.call, running->handle, verb(kind), begin - allocation.begin, end - allocation.begin,
                allocation.begin, use.call, use.handle, verb(use.kind), use.begin - allocation.begin,
                use.end - allocation.begin);
        // Whatever would race with the old use also races with this one.
        return ordered && begin <= use.begin && use.end <= end && (kind == Access::write || use.kind == Access::read);
    });
    constexpr size_t remembered = 1024;
    if (allocation.uses.size() == remembered) allocation.uses.erase(allocation.uses.begin());
    allocation.uses.push_back(
        {begin, end, kind, operation.call, running->index, running->handle, running->finished + 1});
}

}  // namespace stand_in
