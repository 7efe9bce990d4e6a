//! The kernels of `activation.cu`.

use std::any::Any;

use smallvec::SmallVec;

use super::{addresses, typed};
use crate::device::cuda::{Grid, Stream};
use crate::device::{View, ViewMut};
use crate::error::Result;
use crate::nn::Activation;

/// # Safety
///
/// `kernel` must take the operands and then their length, for elements of the first operand's type. What it writes must
/// be borrowed exclusively.
unsafe fn map<const N: usize>(
    stream: Stream<'_>,
    kernel: &str,
    operands: [View<'_>; N],
) -> Result<()> {
    let ((addresses, dtype), n) = (addresses(stream, operands)?, operands[0].len());
    assert!(operands.iter().all(|operand| operand.len() == n));
    let arguments = addresses.iter().map(|address| address as &dyn Any).chain([&n as &dyn Any]);
    let grid = Grid::Elements((n * dtype.size()).div_ceil(size_of::<f32>()));
    // SAFETY: Each operand has `n` elements of the kernel's type.
    unsafe { stream.launch(kernel, grid, &SmallVec::<[_; 6]>::from_iter(arguments)) }
}

pub(in crate::nn) fn activate(
    stream: Stream<'_>,
    function: Activation,
    y: ViewMut<'_>,
    x: View<'_>,
) -> Result<()> {
    let kernel = match function {
        Activation::Relu => typed!("relu", y.dtype()),
        Activation::Silu => typed!("silu", y.dtype()),
        Activation::Gelu => typed!("gelu", y.dtype()),
        Activation::GeluTanh => typed!("gelu_tanh", y.dtype()),
    };
    // SAFETY: These kernels write their first operand, and read the second.
    unsafe { map(stream, kernel, [y.view(), x]) }
}

pub(in crate::nn) fn activate_backward(
    stream: Stream<'_>,
    function: Activation,
    dx: ViewMut<'_>,
    [x, dy]: [View<'_>; 2],
) -> Result<()> {
    let kernel = match function {
        Activation::Relu => typed!("relu_backward", dx.dtype()),
        Activation::Silu => typed!("silu_backward", dx.dtype()),
        Activation::Gelu => typed!("gelu_backward", dx.dtype()),
        Activation::GeluTanh => typed!("gelu_tanh_backward", dx.dtype()),
    };
    // SAFETY: These kernels write their first operand, and read two more.
    unsafe { map(stream, kernel, [dx.view(), x, dy]) }
}

pub(in crate::nn) fn swiglu(
    stream: Stream<'_>,
    y: ViewMut<'_>,
    [gate, up]: [View<'_>; 2],
) -> Result<()> {
    // SAFETY: The kernel writes its first operand, and reads two more.
    unsafe { map(stream, typed!("swiglu", y.dtype()), [y.view(), gate, up]) }
}

pub(in crate::nn) fn swiglu_backward(
    stream: Stream<'_>,
    [d_gate, d_up]: [ViewMut<'_>; 2],
    [gate, up, dy]: [View<'_>; 3],
) -> Result<()> {
    let kernel = typed!("swiglu_backward", d_gate.dtype());
    // SAFETY: The kernel writes its first two operands, and reads three more.
    unsafe { map(stream, kernel, [d_gate.view(), d_up.view(), gate, up, dy]) }
}
