// The twins of the kernels in activation.rs.

extern "C" __global__ void TYPED(relu)(Float* y, const Float* x, u64 n) {
    map(n, [](Float& y, Float x) { y = f32(x) < 0.0f ? Float(0.0f) : x; }, y, x);
}

extern "C" __global__ void TYPED(relu_backward)(Float* dx, const Float* x, const Float* dy, u64 n) {
    map(n, [](Float& dx, Float x, Float dy) { dx = f32(x) <= 0.0f ? Float(0.0f) : dy; }, dx, x, dy);
}

extern "C" __global__ void TYPED(silu)(Float* y, const Float* x, u64 n) {
    map(n, [](Float& y, Float x) { y = Float(f32(x) * sigmoid(f32(x))); }, y, x);
}

extern "C" __global__ void TYPED(silu_backward)(Float* dx, const Float* x, const Float* dy, u64 n) {
    map(n, [](Float& dx, Float x, Float dy) { dx = Float(f32(dy) * silu_slope(f32(x))); }, dx, x, dy);
}

extern "C" __global__ void TYPED(gelu)(Float* y, const Float* x, u64 n) {
    map(n, [](Float& y, Float x) { y = Float(f32(x) * normal_cdf(f32(x))); }, y, x);
}

extern "C" __global__ void TYPED(gelu_backward)(Float* dx, const Float* x, const Float* dy, u64 n) {
    map(n, [](Float& dx, Float x, Float dy) { dx = Float(f32(dy) * gelu_slope(f32(x))); }, dx, x, dy);
}

extern "C" __global__ void TYPED(gelu_tanh)(Float* y, const Float* x, u64 n) {
    map(n, [](Float& y, Float x) { y = Float(f32(x) * gelu_tanh_cdf(f32(x))); }, y, x);
}

extern "C" __global__ void TYPED(gelu_tanh_backward)(Float* dx, const Float* x, const Float* dy, u64 n) {
    map(n, [](Float& dx, Float x, Float dy) { dx = Float(f32(dy) * gelu_tanh_slope(f32(x))); }, dx, x, dy);
}

extern "C" __global__ void TYPED(swiglu)(Float* y, const Float* gate, const Float* up, u64 n) {
    map(n, [](Float& y, Float gate, Float up) { y = Float(f32(gate) * sigmoid(f32(gate)) * f32(up)); }, y, gate, up);
}

extern "C" __global__ void TYPED(swiglu_backward)(Float* d_gate, Float* d_up, const Float* gate, const Float* up,
                                                  const Float* dy, u64 n) {
    auto derive = [](Float& d_gate, Float& d_up, Float gate, Float up, Float dy) {
        d_gate = Float(f32(dy) * f32(up) * silu_slope(f32(gate)));
        d_up = Float(f32(dy) * f32(gate) * sigmoid(f32(gate)));
    };
    map(n, derive, d_gate, d_up, gate, up, dy);
}
