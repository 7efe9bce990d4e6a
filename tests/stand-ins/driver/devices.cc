// Initialisation, devices, primary contexts and error texts.
#include "driver.h"

namespace stand_in {

// A context's handle is its device's ordinal plus this.
constexpr uintptr_t first_context = 0xc000;
thread_local CUcontext current_context = nullptr;

size_t device_capacity() {
    static const size_t bytes = setting("STAND_IN_MEMORY", 8LL << 30);
    return bytes;
}

int driver_version() { return setting("STAND_IN_DRIVER_VERSION", CUDA_VERSION); }

bool has_memory_pools() { return setting("STAND_IN_MEMORY_POOLS", 1); }

int Driver::current_device(const char* call) {
    if (!current_context) violation("%s: this thread has no current context", call);
    int device = reinterpret_cast<uintptr_t>(current_context) - first_context;
    if (!devices[device].retained) violation("%s: the context of device %d has been released", call, device);
    return device;
}

void Driver::require_current(const char* call, int device) {
    int current = current_device(call);
    if (current != device) violation("%s: needs the context of device %d, but %d is current", call, device, current);
}

CUuuid Driver::uuid(int device) {
    CUuuid id = {"stand-in GPU"};
    id.bytes[15] = devices[device].physical;
    return id;
}

// As in CUDA, the list ends at the first entry that names no GPU, and a repeated entry hides them all.
static std::vector<Device> visible_devices() {
    int count = setting("STAND_IN_GPUS", 8);
    std::vector<Device> visible;
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; !list && i < count; i++) visible.push_back({i});
    while (list) {
        char* end;
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= count) break;
        for (const Device& device : visible)
            if (device.physical == index) return {};
        visible.push_back({int(index)});
        list = *end == ',' ? end + 1 : nullptr;
    }
    return visible;
}

static CUresult with_device(const char* call, CUdevice device, const std::function<void()>& body) {
    log_call("%s device=%d", call, device);
    Locked locked(driver);
    if (driver.devices.empty()) return CUDA_ERROR_NOT_INITIALIZED;
    if (size_t(device) >= driver.devices.size()) return CUDA_ERROR_INVALID_DEVICE;
    body();
    return CUDA_SUCCESS;
}

static int attribute_value(CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return compute_capability / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return compute_capability % 10;
        // Few, so that grids sized by it stay cheap and their stride loops go round.
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 2;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return has_memory_pools();
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'600'000;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 64;
        case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return 0xd;
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return 0xa0 + driver.devices[device].physical;
        case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return 1;
        default: violation("cuDeviceGetAttribute: attribute %d is not modelled", attribute);
    }
}

struct ErrorText {
    CUresult code;
    const char *name, *text;
};

#define ERROR_TEXT(code, text) {code, #code, text}
constexpr ErrorText error_texts[] = {
    ERROR_TEXT(CUDA_SUCCESS, "no error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR_TEXT(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    ERROR_TEXT(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR_TEXT(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(CUDA_ERROR_NOT_READY, "device not ready"),
    ERROR_TEXT(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
};

static CUresult describe(CUresult code, const char* ErrorText::* field, const char** out) {
    *out = nullptr;
    for (const ErrorText& entry : error_texts)
        if (entry.code == code) *out = entry.*field;
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

extern "C" {

CUresult cuGetErrorName(CUresult code, const char** name) { return describe(code, &ErrorText::name, name); }
CUresult cuGetErrorString(CUresult code, const char** text) { return describe(code, &ErrorText::text, text); }

CUresult cuDriverGetVersion(int* version) {
    log_call("cuDriverGetVersion");
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    log_call("cuInit");
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    Locked locked(driver);
    if (!driver.devices.empty()) return CUDA_SUCCESS;
    driver.devices = visible_devices();
    if (driver.devices.empty()) return CUDA_ERROR_NO_DEVICE;
    reserve_arena();
    driver.start_engine();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    return with_device(__func__, 0, [&] { *count = driver.devices.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return with_device(__func__, ordinal, [&] { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    return with_device(__func__, device, [&] { snprintf(name, length, "stand-in GPU"); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    return with_device("cuDeviceGetUuid", device, [&] { *uuid = driver.uuid(device); });
}

// The name that CUDA 12's headers use.
#undef cuDeviceGetUuid
[[gnu::alias("cuDeviceGetUuid_v2")]] CUresult cuDeviceGetUuid(CUuuid*, CUdevice);

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
    return with_device("cuDeviceTotalMem", device, [&] { *bytes = device_capacity(); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return with_device(__func__, device, [&] { *value = attribute_value(attribute, device); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return with_device(__func__, device, [&] {
        Device& state = driver.devices[device];
        if (!state.null_stream) state.null_stream = &driver.open_stream(device, false);
        state.retained++;
        *context = reinterpret_cast<CUcontext>(first_context + device);
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return with_device("cuDevicePrimaryCtxRelease", device, [&] {
        if (--driver.devices[device].retained < 0) violation("cuDevicePrimaryCtxRelease: released too often");
    });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current_context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    Locked locked(driver);
    size_t device = reinterpret_cast<uintptr_t>(context) - first_context;
    if (context && device >= driver.devices.size()) violation("cuCtxSetCurrent: %p is no context", context);
    current_context = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    log_call("cuCtxSynchronize [sync]");
    Locked locked(driver);
    driver.synchronize_device(driver.current_device(__func__));
    driver.release_pools();
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
