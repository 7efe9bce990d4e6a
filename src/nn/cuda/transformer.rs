//! The kernels of `norm.cu`, `rotary.cu`, `dropout.cu` and `token_loss.cu`.

use super::{addresses, optional, typed};
use crate::device::cuda::Grid::{Blocks, Threads, Warps};
use crate::device::cuda::Stream;
use crate::device::{DType, Scratch, View, ViewMut};
use crate::error::Result;
use crate::nn::norm::Normalization;
use crate::nn::token_loss::ScoredRows;
use crate::nn::{Dropout, Matrix, Tokens};

pub(in crate::nn) fn norm(
    stream: Stream<'_>,
    Normalization { width, eps, centred }: Normalization,
    y: ViewMut<'_>,
    x: View<'_>,
    weight: View<'_>,
    bias: Option<View<'_>>,
) -> Result<()> {
    let (rows, ([y, x], dtype)) = (x.len() / width, addresses(stream, [y.view(), x])?);
    let (weight, bias) = (stream.address::<f32>(weight)?, optional(stream, bias)?);
    // SAFETY: `y` and `x` have `rows` rows of `width`, and the weight and any bias have one.
    unsafe {
        stream.launch(
            typed!("row_norm", dtype),
            Warps(rows),
            &[&y, &x, &weight, &bias, &rows, &width, &eps, &centred],
        )
    }
}

pub(in crate::nn) fn norm_backward(
    stream: Stream<'_>,
    Normalization { width, eps, centred }: Normalization,
    dx: ViewMut<'_>,
    sums: ViewMut<'_>,
    [x, dy]: [View<'_>; 2],
    weight: View<'_>,
) -> Result<()> {
    let (rows, threads) = (x.len() / width, sums.len());
    let memory = Scratch::new(&x.device(), DType::F32, 2 * rows)?;
    let ([dx, x, dy], dtype) = addresses(stream, [dx.view(), x, dy])?;
    let ([moments, sums, weight], _) = addresses(stream, [memory.view(), sums.view(), weight])?;
    let [first, second] = [typed!("norm_backward", dtype), typed!("norm_weight_sums", dtype)];
    // SAFETY: The three matrices have `rows` rows of `width`, and the weight has one. `moments` has two floats for each
    // row, and `sums` has a row for each chunk.
    unsafe {
        stream.launch(
            first,
            Warps(rows),
            &[&dx, &moments, &x, &dy, &weight, &rows, &width, &eps, &centred],
        )?;
        stream.launch(second, Threads(threads), &[&sums, &moments, &x, &dy, &rows, &width])
    }
}

pub(in crate::nn) fn rotary_table(
    stream: Stream<'_>,
    table: &mut Matrix,
    frequencies: &[f32],
    positions: &Tokens,
) -> Result<()> {
    let (rows, pairs) = (positions.len(), frequencies.len());
    let uploaded = Matrix::from_slice(table.device(), [1, pairs], frequencies)?;
    let ([frequencies, table], _) = addresses(stream, [uploaded.view(), table.view()])?;
    let positions = stream.address::<i32>(positions.view())?;
    // SAFETY: The table has a row for each position, with two floats for each frequency.
    unsafe {
        stream.launch(
            "rotary_table",
            Threads(rows * pairs),
            &[&table, &frequencies, &positions, &rows, &pairs],
        )
    }
}

pub(in crate::nn) fn rotate(
    stream: Stream<'_>,
    x: &mut Matrix,
    table: &Matrix,
    sign: f32,
) -> Result<()> {
    let [rows, width] = table.shape();
    let (heads, pairs) = (x.shape()[1] / width, width / 2);
    let (([x], dtype), table) =
        (addresses(stream, [x.view()])?, stream.address::<f32>(table.view())?);
    // SAFETY: `x` has as many rows as the table, each with `heads` times the table's width.
    unsafe {
        stream.launch(
            typed!("rotate", dtype),
            Warps(rows * heads),
            &[&x, &table, &rows, &heads, &pairs, &sign],
        )
    }
}

pub(in crate::nn) fn dropout(
    stream: Stream<'_>,
    Dropout { key, threshold, scale, first_column }: Dropout,
    y: &mut Matrix,
    x: &Matrix,
    row_keys: View<'_>,
) -> Result<()> {
    let ([rows, columns], ([y, x], dtype)) = (x.shape(), addresses(stream, [y.view(), x.view()])?);
    let (kernel, row_keys) = (typed!("dropout", dtype), stream.address::<i64>(row_keys)?);
    // SAFETY: The two matrices have one shape, and each row has a key.
    unsafe {
        stream.launch(
            kernel,
            Blocks(rows),
            &[&y, &x, &row_keys, &rows, &columns, &key, &threshold, &scale, &first_column],
        )
    }
}

pub(in crate::nn) fn summarize_scores(
    stream: Stream<'_>,
    summaries: ViewMut<'_>,
    scores: &mut Matrix,
    ScoredRows { targets, first, .. }: ScoredRows<'_>,
) -> Result<()> {
    let ([rows, columns], summaries) = (scores.shape(), stream.address::<f32>(summaries.view())?);
    let (scores, targets) =
        (stream.address::<f32>(scores.view())?, stream.address::<i32>(targets)?);
    // SAFETY: Each row has a summary and a target. The kernel uses a target only if it is within its row.
    unsafe {
        stream.launch(
            "summarize_scores",
            Blocks(rows),
            &[&summaries, &scores, &targets, &rows, &columns, &first],
        )
    }
}

pub(in crate::nn) fn token_losses(
    stream: Stream<'_>,
    losses: ViewMut<'_>,
    scores: &mut Matrix,
    (summaries, parts): (View<'_>, usize),
    ScoredRows { targets, weights, z_loss, first, .. }: ScoredRows<'_>,
) -> Result<()> {
    let ([rows, columns], losses) = (scores.shape(), stream.address::<f32>(losses.view())?);
    let (scores, targets) =
        (stream.address::<f32>(scores.view())?, stream.address::<i32>(targets)?);
    let (weights, summaries) = (optional(stream, weights)?, stream.address::<f32>(summaries)?);
    // SAFETY: Each row has a loss, a target, a summary of each part, and a weight unless those are null. The kernel
    // uses a target only if it is within its row.
    unsafe {
        stream.launch(
            "token_losses",
            Blocks(rows),
            &[
                &losses, &scores, &targets, &weights, &summaries, &rows, &columns, &first, &parts,
                &z_loss,
            ],
        )
    }
}
