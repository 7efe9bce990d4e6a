// What a compiled module and the driver share. It is also pasted before each program, so it includes nothing.
#ifndef STAND_IN_KERNEL_ABI
#define STAND_IN_KERNEL_ABI

namespace stand_in {

struct Index {
    unsigned x, y, z;
};

// A module exports this struct as `stand_in_hooks`, and the driver fills it in.
struct Hooks {
    Index thread, block, block_size, grid_size;
    void (*barrier)();
    void (*touch)(unsigned long address, unsigned long bytes, bool write);
    void (*misaligned)(unsigned long address, unsigned long alignment);
};

struct Parameter {
    unsigned bytes;
    bool pointer;
};

// A module exports this struct for each kernel, as `stand_in_kernel_<name>`.
struct Kernel {
    void (*run)(void* const* arguments);
    unsigned max_threads, parameter_count;
    const Parameter* parameters;
};

// An image is this line, a line with the architecture, and the path of the module.
constexpr char image_header[] = "// stand-in image\n";

}  // namespace stand_in

#endif
