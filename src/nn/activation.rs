//! Functions of one element at a time. Their CUDA twins are in `activation.cu`.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Matrix;
use super::convert::in_f32;
#[cfg(feature = "cuda")]
use super::cuda;
use super::math::{exp, sigmoid};
use crate::device::kernels::alike;
use crate::device::{View, ViewMut, on_gpu, threads, vectorised};
use crate::error::Result;
use crate::model::Write;

/// A non-linearity with no parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`
    Relu,
    /// `x * sigmoid(x)`
    Silu,
    /// `x * Φ(x)`, where Φ is the normal distribution function.
    Gelu,
    /// GELU with PyTorch's `approximate="tanh"`, as GPT-2 has it.
    GeluTanh,
}

impl Activation {
    /// Applies the function to each value.
    pub fn forward(self, x: &Matrix) -> Result<Matrix> {
        let mut y = x.blank_like()?;
        on_gpu!(x.view(), stream => cuda::activate(stream, self, y.view_mut(), x.view()).map(|()| y));
        elementwise([y.view_mut()], [x.view()], |[y], [x]| activate(self, y, x)).map(|()| y)
    }

    /// Returns the gradient of `x`.
    pub fn backward(self, x: &Matrix, dy: &Matrix) -> Result<Matrix> {
        dy.expect_like(x, "the gradient of an activation's output")?;
        let (mut dx, inputs) = (x.blank_like()?, [x.view(), dy.view()]);
        on_gpu!(x.view(), stream => cuda::activate_backward(stream, self, dx.view_mut(), inputs).map(|()| dx));
        elementwise([dx.view_mut()], inputs, |[dx], [x, dy]| activate_backward(self, dx, x, dy))?;
        Ok(dx)
    }
}

/// `silu(gate) * up`, the gated activation in the MLP of the Llama family.
#[derive(Clone, Copy, Debug, Default)]
pub struct SwiGlu;

impl SwiGlu {
    /// Combines two matrices of one shape.
    pub fn forward(self, gate: &Matrix, up: &Matrix) -> Result<Matrix> {
        up.expect_like(gate, "the second input of SwiGLU")?;
        let mut y = gate.blank_like()?;
        swiglu(y.view_mut(), [gate.view(), up.view()]).map(|()| y)
    }

    /// Returns the gradients of `gate` and of `up`.
    pub fn backward(self, gate: &Matrix, up: &Matrix, dy: &Matrix) -> Result<[Matrix; 2]> {
        up.expect_like(gate, "the second input of SwiGLU")?;
        dy.expect_like(gate, "the gradient of SwiGLU's output")?;
        let mut gradients = [gate.blank_like()?, up.blank_like()?];
        let outputs = gradients.each_mut().map(Matrix::view_mut);
        swiglu_backward(outputs, [gate.view(), up.view(), dy.view()]).map(|()| gradients)
    }
}

pub(crate) fn swiglu(y: ViewMut<'_>, inputs: [View<'_>; 2]) -> Result<()> {
    alike(y.view(), &inputs)?;
    on_gpu!(inputs[0], stream => cuda::swiglu(stream, y, inputs));
    elementwise([y], inputs, gate)
}

/// The inputs are the gate, the other factor, and the gradient of the result.
pub(crate) fn swiglu_backward(gradients: [ViewMut<'_>; 2], inputs: [View<'_>; 3]) -> Result<()> {
    gradients.iter().try_for_each(|gradient| alike(gradient.view(), &inputs))?;
    on_gpu!(inputs[0], stream => cuda::swiglu_backward(stream, gradients, inputs));
    elementwise(gradients, inputs, gate_backward)
}

fn elementwise<const OUTPUTS: usize, const INPUTS: usize>(
    outputs: [ViewMut<'_>; OUTPUTS],
    inputs: [View<'_>; INPUTS],
    kernel: impl Fn([&mut [f32]; OUTPUTS], [&[f32]; INPUTS]) + Sync,
) -> Result<()> {
    in_f32((outputs, Write::Fill), inputs, |outputs, inputs| {
        threads::by_rows(inputs[0].len(), outputs, inputs, |_, to, from| kernel(to, from));
        Ok(())
    })
}

/// The normal distribution's function and its density. The first is within 1e-7, by formula 26.2.17 of Abramowitz
/// and Stegun's Handbook of Mathematical Functions.
#[inline(always)]
fn normal_cdf(x: f32) -> (f32, f32) {
    let density = exp(-0.5 * x * x) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let high = 1.781_477_9 + t * (-1.821_256 + t * 1.330_274_5);
    let tail = density * t * (0.319_381_54 + t * (-0.356_563_78 + t * high));
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// What `GeluTanh` has in place of the normal distribution's function, and its derivative.
#[inline(always)]
fn gelu_tanh_cdf(x: f32) -> (f32, f32) {
    const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = 0.044_715;
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    let share = sigmoid(SLOPE * x * (1.0 + CUBIC * x * x));
    (share, share * (1.0 - share) * SLOPE * (1.0 + 3.0 * CUBIC * x * x))
}

vectorised! {
    fn activate(function: Activation, y: &mut [f32], x: &[f32]) {
        let pairs = y.iter_mut().zip(x);
        match function {
            // Unlike `max`, this passes a NaN on.
            Activation::Relu => for (y, &x) in pairs { *y = if x < 0.0 { 0.0 } else { x } },
            Activation::Silu => for (y, &x) in pairs { *y = x * sigmoid(x) },
            Activation::Gelu => for (y, &x) in pairs { *y = x * normal_cdf(x).0 },
            Activation::GeluTanh => for (y, &x) in pairs { *y = x * gelu_tanh_cdf(x).0 },
        }
    }

    fn activate_backward(function: Activation, dx: &mut [f32], x: &[f32], dy: &[f32]) {
        let triples = dx.iter_mut().zip(x).zip(dy);
        match function {
            Activation::Relu => for ((dx, &x), &dy) in triples { *dx = if x <= 0.0 { 0.0 } else { dy } },
            Activation::Silu => for ((dx, &x), &dy) in triples {
                let s = sigmoid(x);
                *dx = dy * s * (1.0 + x * (1.0 - s));
            },
            Activation::Gelu => for ((dx, &x), &dy) in triples {
                let (share, slope) = normal_cdf(x);
                *dx = dy * (share + x * slope);
            },
            Activation::GeluTanh => for ((dx, &x), &dy) in triples {
                let (share, slope) = gelu_tanh_cdf(x);
                *dx = dy * (share + x * slope);
            },
        }
    }

    fn gate(outputs: [&mut [f32]; 1], inputs: [&[f32]; 2]) {
        let ([y], [gate, up]) = (outputs, inputs);
        for ((y, &gate), &up) in y.iter_mut().zip(gate).zip(up) {
            *y = gate * sigmoid(gate) * up;
        }
    }

    fn gate_backward(outputs: [&mut [f32]; 2], inputs: [&[f32]; 3]) {
        let ([d_gate, d_up], [gate, up, dy]) = (outputs, inputs);
        for ((((d_gate, d_up), &gate), &up), &dy) in d_gate.iter_mut().zip(d_up).zip(gate).zip(up).zip(dy) {
            let s = sigmoid(gate);
            *d_gate = dy * up * s * (1.0 + gate * (1.0 - s));
            *d_up = dy * gate * s;
        }
    }
}
