// Modules and launches. A module is a shared object that the stand-in NVRTC compiled for the host.
#include "driver.h"

namespace stand_in {

struct Module {
    int device;
    void* library;
    Hooks* hooks;
};

struct Function {
    CUmodule module;
    const Kernel* kernel;
    std::string name;
};

static auto& modules = *new Handles<CUmodule, Module>;
// Never removed, because queued work and reports refer to the names.
static auto& functions = *new Handles<CUfunction, Function>;

static Module& own_module(const char* call, CUmodule handle) {
    Module& module = modules.get(call, handle);
    driver.require_current(call, module.device);
    return module;
}

static CUresult check_architecture(const char* name) {
    int wanted;
    if (sscanf(name, "sm_%d", &wanted) == 1) {
        bool runs = wanted / 10 == compute_capability / 10 && wanted <= compute_capability;
        return runs ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    if (sscanf(name, "compute_%d", &wanted) != 1) return CUDA_ERROR_INVALID_IMAGE;
    if (driver_version() < CUDA_VERSION) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    return wanted <= compute_capability ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

static bool fits(Index size, Index limit) {
    return size.x && size.y && size.z && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

extern "C" {

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
    log_call("cuModuleLoadData");
    Locked locked(driver);
    int device = driver.current_device(__func__);
    const char* text = static_cast<const char*>(image);
    if (strncmp(text, image_header, strlen(image_header))) return CUDA_ERROR_INVALID_IMAGE;
    const char *architecture = text + strlen(image_header), *path = strchr(architecture, '\n');
    if (!path) return CUDA_ERROR_INVALID_IMAGE;
    if (CUresult refused = check_architecture(architecture)) return refused;
    void* library = dlopen(path + 1, RTLD_NOW);
    if (!library) violation("cuModuleLoadData: %s", dlerror());
    *handle = modules.add({device, library, static_cast<Hooks*>(dlsym(library, "stand_in_hooks"))});
    return CUDA_SUCCESS;
}

// The code stays mapped for launches that are still queued.
CUresult cuModuleUnload(CUmodule module) {
    log_call("cuModuleUnload");
    Locked locked(driver);
    own_module(__func__, module);
    modules.remove(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    log_call("cuModuleGetFunction name=%s", name);
    Locked locked(driver);
    void* kernel = dlsym(modules.get(__func__, module).library, (std::string("stand_in_kernel_") + name).c_str());
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = functions.add({module, static_cast<const Kernel*>(kernel), name});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
    Locked locked(driver);
    const Function& function = functions.get(__func__, handle);
    const Module& module = own_module(__func__, function.module);
    const Kernel& kernel = *function.kernel;
    log_call("cuLaunchKernel name=%s grid=%u block=%u stream=%p", function.name.c_str(), grid_x, block_x, stream);
    if (extra) violation("cuLaunchKernel: `extra` is not modelled");

    Launch launch = {&kernel, module.hooks, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
    if (!fits(launch.grid, {INT32_MAX, 65535, 65535}) || !fits(launch.block, {1024, 1024, 64}) ||
        block_x * block_y * block_z > std::min(kernel.max_threads, 1024u) || shared_bytes > 48 << 10 ||
        (kernel.parameter_count && !arguments))
        return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < kernel.parameter_count; i++) {
        const char* value = static_cast<const char*>(arguments[i]);
        launch.arguments.emplace_back(value, value + kernel.parameters[i].bytes);
    }
    driver.enqueue(function.name.c_str(), module.device, stream, [launch = std::move(launch)]() mutable {
        run_grid(launch);
        return true;
    });
    return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace stand_in
