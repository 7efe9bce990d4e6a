//! The layers' kernels. Each checks its operands, then runs where they are.

#[cfg(feature = "cuda")]
use super::cuda;
use super::sum_tree::{CHUNK, SumTree};
use super::{Activation, Factor, Matrix, Tokens, cpu, product};
use crate::device::{View, ViewMut, on_gpu};
use crate::error::{Result, ensure};
use crate::model::Write;

pub(super) fn holds(values: View<'_>, shape: [usize; 2]) -> Result<()> {
    let fits = shape[0].checked_mul(shape[1]) == Some(values.len());
    ensure!(fits, "{values} do not make a matrix of shape {shape:?}");
    Ok(())
}

pub(super) fn multiply(
    product: (ViewMut<'_>, Write),
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    multiply_on(1, product, left, right)
}

/// Writes or adds `left * right` to `product`. On the CPU it may use up to `threads` of candle's threads.
pub(crate) fn multiply_on(
    threads: usize,
    (product, write): (ViewMut<'_>, Write),
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    let [rows, columns] = left.product_shape(right)?;
    holds(product.view(), [rows, columns])?;
    on_gpu!(left.values, stream => {
        let factors = [left, right].map(|factor| (factor.values, factor.transposed));
        stream.gpu.multiply((product, f32::from(write == Write::Add)), factors, [rows, left.shape[1], columns])
    });
    product::multiply(threads, product.into_slice()?, write, left, right)
}

/// Sets each row of `y` to `row`.
pub(super) fn fill_rows(y: &mut Matrix, row: View<'_>) -> Result<()> {
    holds(row, [1, y.shape()[1]])?;
    on_gpu!(row, stream => cuda::fill_rows(stream, y, row));
    cpu::fill_rows(y.view_mut().into_slice()?, row.as_slice()?);
    Ok(())
}

/// Adds each row of `x` to `sum`. Many rows are summed as a tree, so that rounding errors stay small.
pub(super) fn add_rows(sum: ViewMut<'_>, x: &Matrix) -> Result<()> {
    let [rows, columns] = x.shape();
    if rows <= CHUNK {
        return sum_chunks(sum, x);
    }
    let mut partial = Matrix::blank(x.device(), [rows.div_ceil(CHUNK), columns])?;
    sum_chunks(partial.view_mut(), x)?;
    add_rows(sum, &partial)
}

/// Adds the rows of `x` to `sums` if they make one chunk. If they make more, it sets a row of `sums` for each.
fn sum_chunks(sums: ViewMut<'_>, x: &Matrix) -> Result<()> {
    let [rows, columns] = x.shape();
    holds(sums.view(), [rows.div_ceil(CHUNK).max(1), columns])?;
    on_gpu!(x.view(), stream => cuda::add_rows(stream, sums, x));
    cpu::add_rows(sums.into_slice()?, x.view().as_slice()?, columns.max(1));
    Ok(())
}

pub(super) fn activate(function: Activation, y: &mut Matrix, x: &Matrix) -> Result<()> {
    y.expect(x.shape(), "an activation's output")?;
    on_gpu!(x.view(), stream => cuda::activate(stream, function, y, x));
    cpu::activate(function, y.view_mut().into_slice()?, x.view().as_slice()?);
    Ok(())
}

pub(super) fn activate_backward(
    function: Activation,
    dx: &mut Matrix,
    x: &Matrix,
    dy: &Matrix,
) -> Result<()> {
    dx.expect(x.shape(), "the gradient of an activation's input")?;
    dy.expect(x.shape(), "the gradient of an activation's output")?;
    on_gpu!(x.view(), stream => cuda::activate_backward(stream, function, dx, x, dy));
    let (x, dy) = (x.view().as_slice()?, dy.view().as_slice()?);
    cpu::activate_backward(function, dx.view_mut().into_slice()?, x, dy);
    Ok(())
}

/// Checks that `rows` has a row for each token, and that `table` has each token. Returns the ids and a row's width.
fn indexing<'a>(table: View<'_>, rows: &Matrix, tokens: &'a Tokens) -> Result<(View<'a>, usize)> {
    let width = rows.shape()[1];
    ensure!(width > 0, "an embedding needs a width of at least 1");
    rows.expect([tokens.len(), width], "an embedding's output")?;
    Ok((tokens.below(table.len() / width, "rows of the embedding")?, width))
}

pub(crate) fn look_up(y: &mut Matrix, table: View<'_>, tokens: &Tokens) -> Result<()> {
    let (ids, width) = indexing(table, y, tokens)?;
    on_gpu!(table, stream => cuda::look_up(stream, y, table, ids));
    cpu::look_up(y.view_mut().into_slice()?, table.as_slice()?, ids.as_slice()?, width);
    Ok(())
}

pub(crate) fn add_to_table(table: ViewMut<'_>, dy: &Matrix, tokens: &Tokens) -> Result<()> {
    let (_, width) = indexing(table.view(), dy, tokens)?;
    let tree = SumTree::new(tokens.on_host())?;
    // The size depends on the number of tokens alone, so that a steady step allocates nothing.
    let partial_rows = SumTree::most_partial_sums(tokens.len()).max(1);
    let mut partial = Matrix::blank(dy.device(), [partial_rows, width])?;
    on_gpu!(dy.view(), stream => cuda::add_to_table(stream, table, &mut partial, dy, &tree));
    let (partial, dy) = (partial.view_mut().into_slice()?, dy.view().as_slice()?);
    cpu::add_to_table(table.into_slice()?, partial, dy, &tree, width);
    Ok(())
}

/// Checks that a loss's two outputs fit its argument `y`, and returns the shape of `y`.
fn loss_shape(row_losses: &Matrix, dy: &Matrix, y: &Matrix) -> Result<[usize; 2]> {
    let shape @ [rows, columns] = y.shape();
    ensure!(columns > 0, "a loss needs at least one column, but got shape {shape:?}");
    row_losses.expect([rows, 1], "the rows' losses")?;
    dy.expect(shape, "a loss's gradient").map(|()| shape)
}

pub(super) fn squared_error(
    row_losses: &mut Matrix,
    dy: &mut Matrix,
    y: &Matrix,
    target: &Matrix,
) -> Result<()> {
    let shape @ [_, columns] = loss_shape(row_losses, dy, y)?;
    target.expect(shape, "the target of a mean squared error")?;
    on_gpu!(y.view(), stream => cuda::squared_error(stream, row_losses, dy, y, target));
    let (row_losses, dy) = (row_losses.view_mut().into_slice()?, dy.view_mut().into_slice()?);
    cpu::squared_error(row_losses, dy, y.view().as_slice()?, target.view().as_slice()?, columns);
    Ok(())
}

pub(super) fn cross_entropy(
    row_losses: &mut Matrix,
    dy: &mut Matrix,
    scores: &Matrix,
    targets: &Tokens,
) -> Result<()> {
    let [rows, columns] = loss_shape(row_losses, dy, scores)?;
    ensure!(targets.len() == rows, "{rows} rows of scores need as many targets, not {targets:?}");
    let targets = targets.below(columns, "classes of the loss")?;
    on_gpu!(targets, stream => cuda::cross_entropy(stream, row_losses, dy, scores, targets));
    let (row_losses, dy) = (row_losses.view_mut().into_slice()?, dy.view_mut().into_slice()?);
    cpu::cross_entropy(row_losses, dy, scores.view().as_slice()?, targets.as_slice()?, columns);
    Ok(())
}
