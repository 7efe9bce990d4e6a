//! Launching the kernels of `device/cuda/layers.cu`. Their only callers, in `kernels.rs`, have checked
//! the operands' shapes and the tokens' range; types and places are checked here.

#![allow(unsafe_code)]

use super::runs::{Plan, RUN, Run};
use super::{Activation, Matrix};
use crate::device::cuda::Grid::{Blocks, Elements, Threads};
use crate::device::cuda::{Lane, PACK};
use crate::device::{DType, Element, Scratch, View, ViewMut};
use crate::error::Result;

pub(super) fn fill_rows(lane: Lane<'_>, y: &mut Matrix, row: View<'_>) -> Result<()> {
    let [rows, columns] = y.shape();
    let (y, row) = (lane.address::<f32>(y.view())?, lane.address::<f32>(row)?);
    // SAFETY: `row` has a float for each column.
    unsafe { lane.launch("fill_rows", Blocks(rows), &[&y, &row, &rows, &columns]) }
}

pub(super) fn add_rows(lane: Lane<'_>, sums: ViewMut<'_>, x: &Matrix) -> Result<()> {
    let [rows, columns] = x.shape();
    let (sums, x) = (lane.address::<f32>(sums.view())?, lane.address::<f32>(x.view())?);
    let grid = Threads(rows.div_ceil(RUN) * columns.div_ceil(PACK));
    // SAFETY: `sums` has a row for each run.
    unsafe { lane.launch("add_rows", grid, &[&sums, &x, &rows, &columns]) }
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
    unsafe { lane.launch(kernels_of(function)[0], Elements(n), &[&y, &x, &n]) }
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
    unsafe { lane.launch(kernels_of(function)[1], Elements(n), &[&dx, &x, &dy, &n]) }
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
    unsafe { lane.launch("look_up", Blocks(rows), &[&y, &table, &entries, &ids, &rows, &columns]) }
}

/// The kernels' `Array`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Array {
    start: u64,
    len: usize,
}

impl Array {
    /// `view` as items of `width` elements of type `T`.
    fn of<T: Element>(lane: Lane<'_>, view: View<'_>, width: usize) -> Result<Self> {
        Ok(Self { start: lane.address::<T>(view)?, len: view.len() / width })
    }
}

pub(super) fn add_to_table(
    lane: Lane<'_>,
    table: ViewMut<'_>,
    partial: &mut Matrix,
    dy: &Matrix,
    plan: &Plan,
) -> Result<()> {
    const RUN_WORDS: usize = size_of::<Run>() / size_of::<i32>();
    let ([rows, columns], [most_partial, _]) = (dy.shape(), partial.shape());
    // The size depends on the number of tokens alone, so that a steady step allocates nothing.
    let mut uploaded =
        Scratch::new(dy.device(), DType::I32, (1 + RUN_WORDS) * rows + most_partial)?;
    let words: Vec<i32> =
        [bytemuck::cast_slice(&plan.order), bytemuck::cast_slice(&plan.runs)].concat();
    uploaded.view_mut().slice(0..words.len())?.copy_from(&words)?;

    let rows_of = |view| Array::of::<f32>(lane, view, columns);
    let (table, partial, mut x) =
        (rows_of(table.view())?, rows_of(partial.view())?, rows_of(dy.view())?);
    let order = Array::of::<i32>(lane, uploaded.view().slice(0..plan.order.len())?, 1)?;
    for level in &plan.levels {
        let [start, end] = [level.start, level.end].map(|run| order.len + run * RUN_WORDS);
        let runs = Array::of::<i32>(lane, uploaded.view().slice(start..end)?, RUN_WORDS)?;
        let grid = Threads(runs.len * columns.div_ceil(PACK));
        // SAFETY: It keeps within each array, none of which is empty. Runs of one level differ in their targets.
        unsafe {
            lane.launch("add_to_table", grid, &[&table, &partial, &x, &order, &runs, &columns])
        }?;
        x = partial;
    }
    Ok(())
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
        lane.launch("squared_error", Blocks(rows), &[&shares, &dy, &y, &target, &rows, &columns])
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
            "cross_entropy",
            Blocks(rows),
            &[&shares, &dy, &scores, &targets, &rows, &columns],
        )
    }
}
