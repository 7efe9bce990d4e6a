//! Launching the kernels of `kernels.cu`. Their only callers, in `kernels.rs`, have checked the
//! operands' shapes and the tokens' range; types and places are checked here.

#![allow(unsafe_code)]

use super::{Activation, Matrix};
use crate::device::cuda::Grid::{Blocks, Threads};
use crate::device::cuda::{Lane, Program};
use crate::device::{View, ViewMut};
use crate::error::Result;

pub(crate) static KERNELS: Program = Program { name: "nn.cu", source: include_str!("kernels.cu") };

pub(super) fn fill_rows(lane: Lane<'_>, y: &mut Matrix, row: View<'_>) -> Result<()> {
    let [rows, columns] = y.shape();
    let (y, row) = (lane.address::<f32>(y.view())?, lane.address::<f32>(row)?);
    // SAFETY: `row` has a float for each column.
    unsafe {
        lane.launch(&KERNELS, "fill_rows", Threads(rows * columns), &[&y, &row, &rows, &columns])
    }
}

pub(super) fn add_rows(lane: Lane<'_>, sum: ViewMut<'_>, x: &Matrix) -> Result<()> {
    let [rows, columns] = x.shape();
    let (sum, x) = (lane.address::<f32>(sum.view())?, lane.address::<f32>(x.view())?);
    // SAFETY: `sum` has a float for each column.
    unsafe { lane.launch(&KERNELS, "add_rows", Threads(columns), &[&sum, &x, &rows, &columns]) }
}

/// The names of its forward and its backward.
fn kernels_of(function: Activation) -> [&'static str; 2] {
    match function {
        Activation::Relu => ["relu", "relu_backward"],
        Activation::Silu => ["silu", "silu_backward"],
    }
}

pub(super) fn activate(
    lane: Lane<'_>,
    function: Activation,
    y: &mut Matrix,
    x: &Matrix,
) -> Result<()> {
    let ([y, x], n) = lane.floats([y.view(), x.view()])?;
    // SAFETY: It reaches `n` floats of each.
    unsafe { lane.launch(&KERNELS, kernels_of(function)[0], Threads(n), &[&y, &x, &n]) }
}

pub(super) fn activate_backward(
    lane: Lane<'_>,
    function: Activation,
    dx: &mut Matrix,
    x: &Matrix,
    dy: &Matrix,
) -> Result<()> {
    let ([dx, x, dy], n) = lane.floats([dx.view(), x.view(), dy.view()])?;
    // SAFETY: It reaches `n` floats of each.
    unsafe { lane.launch(&KERNELS, kernels_of(function)[1], Threads(n), &[&dx, &x, &dy, &n]) }
}

pub(super) fn look_up(
    lane: Lane<'_>,
    y: &mut Matrix,
    table: View<'_>,
    ids: View<'_>,
) -> Result<()> {
    let ([rows, columns], ids) = (y.shape(), lane.address::<i32>(ids)?);
    let entries = table.len() / columns.max(1);
    let (y, table) = (lane.address::<f32>(y.view())?, lane.address::<f32>(table)?);
    // SAFETY: There is an id for each row, and each is a row of the table.
    unsafe {
        lane.launch(
            &KERNELS,
            "look_up",
            Threads(rows * columns),
            &[&y, &table, &entries, &ids, &rows, &columns],
        )
    }
}

pub(super) fn add_to_table(
    lane: Lane<'_>,
    table: ViewMut<'_>,
    dy: &Matrix,
    ids: View<'_>,
) -> Result<()> {
    let ([rows, columns], ids) = (dy.shape(), lane.address::<i32>(ids)?);
    let entries = table.len() / columns.max(1);
    let (table, dy) = (lane.address::<f32>(table.view())?, lane.address::<f32>(dy.view())?);
    // SAFETY: There is an id for each row, and each is a row of the table.
    unsafe {
        lane.launch(
            &KERNELS,
            "add_to_table",
            Threads(columns),
            &[&table, &entries, &dy, &ids, &rows, &columns],
        )
    }
}

pub(super) fn squared_error(
    lane: Lane<'_>,
    shares: &mut Matrix,
    dy: &mut Matrix,
    y: &Matrix,
    target: &Matrix,
) -> Result<()> {
    let ([rows, columns], shares) = (y.shape(), lane.address::<f32>(shares.view())?);
    let ([dy, y, target], _) = lane.floats([dy.view(), y.view(), target.view()])?;
    // SAFETY: The three matrices have one shape, and there is a share for each row.
    unsafe {
        lane.launch(
            &KERNELS,
            "squared_error",
            Blocks(rows),
            &[&shares, &dy, &y, &target, &rows, &columns],
        )
    }
}

pub(super) fn cross_entropy(
    lane: Lane<'_>,
    shares: &mut Matrix,
    dy: &mut Matrix,
    scores: &Matrix,
    targets: View<'_>,
) -> Result<()> {
    let ([rows, columns], shares) = (scores.shape(), lane.address::<f32>(shares.view())?);
    let (([dy, scores], _), targets) =
        (lane.floats([dy.view(), scores.view()])?, lane.address::<i32>(targets)?);
    // SAFETY: The matrices have one shape, and each row has a share and a target that is a column.
    unsafe {
        lane.launch(
            &KERNELS,
            "cross_entropy",
            Blocks(rows),
            &[&shares, &dy, &scores, &targets, &rows, &columns],
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::device::cuda::cublas::Cublas;
    use crate::device::cuda::kernels;

    #[test]
    #[ignore = "needs NVIDIA's wheels; scripts/stand-in-checks runs it"]
    fn the_real_nvrtc_compiles_every_kernel_and_the_real_cublas_loads() {
        for program in [&kernels::KERNELS, &super::KERNELS] {
            for architecture in [75, 80, 90, 100] {
                assert!(program.compile(architecture).unwrap().starts_with(b"\x7fELF"));
            }
        }
        let refusal = super::KERNELS.compile(1).unwrap_err().to_string();
        assert!(
            refusal.contains("cannot compile nn.cu for sm_1: NVRTC_ERROR_INVALID_OPTION"),
            "{refusal}"
        );
        assert_eq!(Cublas::get().unwrap().version[0], 13);
    }
}
