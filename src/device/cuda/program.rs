//! The library's kernels as one program.
//!
//! The layers' sources lie in `nn`, each beside its CPU twin, and `nn` launches them. They are listed here so that a GPU
//! can load all kernels when it is opened.

use super::Program;

/// The sources that are compiled once for each element type. In them `Float` is that type, and `TYPED(name)` is the
/// kernel's name for it. `FIRST_TYPE` guards what must be declared only once.
macro_rules! typed_sources {
    () => {
        concat!(
            include_str!("../../nn/rows.cu"),
            include_str!("../../nn/activation.cu"),
            include_str!("../../nn/norm.cu"),
            include_str!("../../nn/rotary.cu"),
            include_str!("../../nn/dropout.cu"),
            include_str!("../../nn/attention/attention.cu"),
        )
    };
}

macro_rules! names {
    ($($plain:literal),+; $($typed:literal),+ $(,)?) => {
        &[$($plain),+, $($typed, concat!($typed, "_bf16")),+]
    };
}

#[rustfmt::skip]
pub(crate) static KERNELS: Program = Program {
    name: "kernels.cu",
    source: concat!(
        include_str!("kernels.cu"),
        include_str!("../../nn/layers.cu"),
        include_str!("../../nn/math.cu"),
        include_str!("../../nn/token_loss.cu"),
        "#define FIRST_TYPE\n#define Float f32\n#define TYPED(name) name\n",
        typed_sources!(),
        "#undef FIRST_TYPE\n#undef Float\n#undef TYPED\n#define Float bf16\n#define TYPED(name) name##_bf16\n",
        typed_sources!(),
    ),
    kernels: names![
        "draw_constant", "draw_uniform", "draw_normal", "sum_squares", "add_sums",
        "average_over_samples", "clip", "mark_non_finite", "adamw", "sgd",
        "cast_f32_f32", "cast_f64_f64", "cast_i64_i64", "cast_bf16_f32", "cast_f32_bf16", "cast_f16_f32",
        "cast_f32_f16", "cast_i32_i64", "cast_i64_i32", "cast_u8_i64", "cast_i64_u8",
        "add_rows", "add_to_table", "squared_error", "cross_entropy", "summarize_scores", "token_losses",
        "rotary_table";
        "add", "scale", "fill_rows", "look_up", "relu", "relu_backward", "silu", "silu_backward",
        "gelu", "gelu_backward", "gelu_tanh", "gelu_tanh_backward", "swiglu", "swiglu_backward",
        "row_norm", "norm_backward", "norm_weight_sums", "rotate", "dropout",
        "swap_axes", "softmax", "softmax_backward",
    ],
};
