// Allocation, fills and copies.
#include "driver.h"

namespace stand_in {

static void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

static CUresult allocate_on(const char* call, CUdeviceptr* address, size_t bytes, CUstream stream, Clock& end) {
    int device = driver.current_device(call);
    size_t& allocated = driver.devices[device].allocated;
    Allocation* allocation = bytes <= device_capacity() - allocated ? allocate(bytes, device) : nullptr;
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    allocated += bytes;
    // The driver takes from the pool what any allocation of the same process needs.
    size_t& idle = driver.devices[device].pool_idle;
    idle = std::min(idle, device_capacity() - allocated);
    *address = allocation->begin;
    end = driver.enqueue(call, device, stream, [=] {
        allocation->usable = true;
        driver.access(pointer(allocation->begin), bytes, Access::write);
        poison(*allocation);
        return true;
    });
    return CUDA_SUCCESS;
}

static Allocation& mark_freed(const char* call, uintptr_t address, bool pinned) {
    Allocation* found = find_allocation(address);
    if (!found || found->begin != address || found->freed || pinned != (found->device == Allocation::pinned))
        violation("%s: %#lx was freed already or is not such an allocation", call, address);
    found->freed = true;
    size_t bytes = found->end - found->begin;
    if (!pinned) driver.devices[found->device].allocated -= bytes;
    if (found->pooled) {
        driver.devices[found->device].pool_used -= bytes;
        driver.devices[found->device].pool_idle += bytes;
        driver.devices[found->device].pool_unseen += bytes;
    }
    return *found;
}

static bool is_pageable(const char* call, const void* host) {
    uintptr_t address = reinterpret_cast<uintptr_t>(host);
    Allocation* found = find_allocation(address);
    if (found && found->device != Allocation::pinned) violation("%s: host pointer %p is device memory", call, host);
    return !in_arena(address);
}

static Clock copy(const char* call, void* to, const void* from, size_t bytes, CUstream stream,
                  bool to_pageable = false) {
    return driver.enqueue(call, driver.current_device(call), stream, [=] {
        driver.access(from, bytes, Access::read);
        if (!to_pageable) driver.access(to, bytes, Access::write);
        if (bytes) memcpy(to, from, bytes);
        return true;
    });
}

// A default pool's handle is its device's ordinal plus this.
constexpr uintptr_t first_pool = 0xd000;

static Device& owner_of(const char* call, CUmemoryPool pool) {
    size_t device = reinterpret_cast<uintptr_t>(pool) - first_pool;
    if (device >= driver.devices.size()) violation("%s: %p is no memory pool", call, pool);
    return driver.devices[device];
}

void Driver::release_pools() {
    for (Device& device : devices) {
        size_t room = device.release_threshold - std::min(device.release_threshold, device.pool_used);
        device.pool_idle = std::min(device.pool_idle, room);
        device.pool_unseen = 0;
    }
}

extern "C" {

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
    log_call("cuDeviceGetDefaultMemPool device=%d", device);
    Locked locked(driver);
    if (size_t(device) >= driver.devices.size()) return CUDA_ERROR_INVALID_DEVICE;
    if (!has_memory_pools()) return CUDA_ERROR_NOT_SUPPORTED;
    *pool = reinterpret_cast<CUmemoryPool>(first_pool + device);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        violation("cuMemPoolSetAttribute: attribute %d is not modelled", attribute);
    uint64_t threshold = *static_cast<cuuint64_t*>(value);
    log_call("cuMemPoolSetAttribute release_threshold=%lu", threshold);
    Locked locked(driver);
    owner_of(__func__, pool).release_threshold = threshold;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
    log_call("cuMemPoolTrimTo keep=%zu [free]", keep);
    Locked locked(driver);
    Device& device = owner_of(__func__, pool);
    size_t room = keep - std::min(keep, device.pool_used);
    device.pool_idle = std::min(device.pool_idle, std::max(room, device.pool_unseen));
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    log_call("cuMemGetInfo");
    Locked locked(driver);
    *total = device_capacity();
    const Device& device = driver.devices[driver.current_device("cuMemGetInfo")];
    *free = *total - device.allocated - device.pool_idle;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    log_call("cuMemAllocAsync bytes=%zu stream=%p [alloc]", bytes, stream);
    Locked locked(driver);
    *address = 0;
    if (!has_memory_pools()) return CUDA_ERROR_NOT_SUPPORTED;
    if (!bytes) return CUDA_SUCCESS;
    Device& device = driver.devices[driver.current_device(__func__)];
    size_t idle = device.pool_idle;
    Clock end;
    if (CUresult failure = allocate_on(__func__, address, bytes, stream, end)) return failure;
    find_allocation(*address)->pooled = true;
    device.pool_used += bytes;
    device.pool_idle = idle - std::min(idle, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    log_call("cuMemAlloc bytes=%zu [alloc] [sync]", bytes);
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    Locked locked(driver);
    Clock end;
    CUresult result = allocate_on("cuMemAlloc", address, bytes, nullptr, end);
    driver.synchronize(end);
    return result;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    log_call("cuMemFreeAsync address=%#llx stream=%p [free]", address, stream);
    if (!address) return CUDA_SUCCESS;
    Locked locked(driver);
    Allocation* allocation = &mark_freed(__func__, address, false);
    // A stream other than the null stream implies its context, and cudarc relies on that when a slice is dropped.
    if (!stream) driver.require_current(__func__, allocation->device);
    driver.enqueue(__func__, allocation->device, stream, [=] {
        driver.access(pointer(address), allocation->end - address, Access::write);
        release(*allocation);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    log_call("cuMemFree address=%#llx [free] [sync]", address);
    if (!address) return CUDA_SUCCESS;
    Locked locked(driver);
    Allocation& allocation = mark_freed("cuMemFree", address, false);
    driver.require_current("cuMemFree", allocation.device);
    driver.synchronize_device(allocation.device);
    release(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    log_call("cuMemHostAlloc bytes=%zu [alloc]", bytes);
    Locked locked(driver);
    driver.current_device(__func__);
    *address = nullptr;
    if (!bytes) return CUDA_SUCCESS;
    Allocation* allocation = allocate(bytes, Allocation::pinned);
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    allocation->usable = true;
    poison(*allocation);
    *address = pointer(allocation->begin);
    return CUDA_SUCCESS;
}

// It waits for the whole device, so it hangs behind a stuck collective.
CUresult cuMemFreeHost(void* address) {
    log_call("cuMemFreeHost address=%p [free] [sync]", address);
    if (!address) return CUDA_SUCCESS;
    Locked locked(driver);
    Allocation& allocation = mark_freed(__func__, reinterpret_cast<uintptr_t>(address), true);
    driver.synchronize_device(driver.current_device(__func__));
    release(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    log_call("cuMemsetD8Async bytes=%zu stream=%p", bytes, stream);
    Locked locked(driver);
    driver.enqueue(__func__, driver.current_device(__func__), stream, [=] {
        driver.access(pointer(to), bytes, Access::write);
        if (bytes) memset(pointer(to), value, bytes);
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    log_call("cuMemcpyDtoDAsync bytes=%zu stream=%p", bytes, stream);
    if (to < from + bytes && from < to + bytes) violation("cuMemcpyDtoDAsync: source and destination overlap");
    Locked locked(driver);
    copy("cuMemcpyDtoDAsync", pointer(to), pointer(from), bytes, stream);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    const char* call = "cuMemcpyHtoDAsync";
    Locked locked(driver);
    bool pageable = is_pageable(call, from);
    log_call("%s bytes=%zu stream=%p%s", call, bytes, stream, pageable ? " [sync]" : "");
    if (!pageable) {
        copy(call, pointer(to), from, bytes, stream);
        return CUDA_SUCCESS;
    }
    // The driver may wait for the stream here, but promises only to have read the source. So this orders nothing.
    std::string staged(static_cast<const char*>(from), bytes);
    driver.enqueue(call, driver.current_device(call), stream, [to, staged = std::move(staged)] {
        driver.access(pointer(to), staged.size(), Access::write);
        staged.copy(static_cast<char*>(pointer(to)), staged.size());
        return true;
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    const char* call = "cuMemcpyDtoHAsync";
    Locked locked(driver);
    bool pageable = is_pageable(call, to);
    log_call("%s bytes=%zu stream=%p%s", call, bytes, stream, pageable ? " [sync]" : "");
    Clock end = copy(call, to, pointer(from), bytes, stream, pageable);
    if (pageable) driver.synchronize(end);
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
