//! Kernels that copy and sum rows, and the plain losses. Each checks its operands, then runs where they are.

use super::convert::Converted;
#[cfg(feature = "cuda")]
use super::cuda;
use super::sum_tree::{CHUNK, SumTree};
use super::{Factor, Matrix, Tokens, cpu};
use crate::device::{DType, View, ViewMut, on_gpu};
use crate::error::{Result, ensure};

pub(super) fn holds(values: View<'_>, shape: [usize; 2]) -> Result<()> {
    let fits = shape[0].checked_mul(shape[1]) == Some(values.len());
    ensure!(fits, "{values} do not make a matrix of shape {shape:?}");
    Ok(())
}

/// Sets each row of `y` to `row`.
pub(super) fn fill_rows(y: &mut Matrix, row: View<'_>) -> Result<()> {
    holds(row, [1, y.shape()[1]])?;
    let row = Converted::new(row, y.dtype())?;
    on_gpu!(row.view(), stream => cuda::fill_rows(stream, y, row.view()));
    cpu::fill_rows(y.view_mut().into_host_bytes()?, row.view().host_bytes()?);
    Ok(())
}

/// Adds each row of a row-major `x` to the `f32` `sum`. Many rows are summed as a tree, so that rounding errors stay small.
pub(crate) fn add_rows(sum: ViewMut<'_>, x: Factor<'_>) -> Result<()> {
    let (wide, [rows, columns]) = (Converted::new(x.values, DType::F32)?, x.shape);
    let x = Factor::new(wide.view(), x.shape)?;
    if rows <= CHUNK {
        return sum_chunks(sum, x);
    }
    let mut partial =
        Matrix::blank(&x.values.device(), DType::F32, [rows.div_ceil(CHUNK), columns])?;
    sum_chunks(partial.view_mut(), x)?;
    add_rows(sum, (&partial).into())
}

/// Adds the rows of `x` to `sums` if they make one chunk. If they make more, it sets a row of `sums` for each.
fn sum_chunks(sums: ViewMut<'_>, x: Factor<'_>) -> Result<()> {
    let [rows, columns] = x.shape;
    holds(sums.view(), [rows.div_ceil(CHUNK).max(1), columns])?;
    on_gpu!(x.values, stream => cuda::add_rows(stream, sums, x));
    cpu::add_rows(sums.into_slice()?, x.values.as_slice()?, columns.max(1));
    Ok(())
}

/// Checks that `rows` has a row for each token, and that `table` has each token. Returns the ids.
fn indexing<'a>(
    table: View<'_>,
    rows: View<'_>,
    width: usize,
    tokens: &'a Tokens,
) -> Result<View<'a>> {
    ensure!(width > 0, "an embedding needs a width of at least 1");
    holds(rows, [tokens.len(), width])?;
    tokens.below(table.len() / width, "rows of the embedding")
}

/// Copies each token's row of `table` to `y`, which has the table's type.
pub(crate) fn look_up(
    y: ViewMut<'_>,
    table: View<'_>,
    width: usize,
    tokens: &Tokens,
) -> Result<()> {
    let ids = indexing(table, y.view(), width, tokens)?;
    ensure!(y.dtype() == table.dtype(), "cannot copy rows of {table} to {}", y.view());
    on_gpu!(table, stream => cuda::look_up(stream, y, table, width, ids));
    let bytes = width * table.dtype().size();
    cpu::look_up(y.into_host_bytes()?, table.host_bytes()?, ids.as_slice()?, bytes);
    Ok(())
}

/// Each token's row of `table`.
pub(crate) fn rows_of(table: View<'_>, width: usize, tokens: &Tokens) -> Result<Matrix> {
    let mut rows = Matrix::blank(tokens.device(), table.dtype(), [tokens.len(), width])?;
    look_up(rows.view_mut(), table, width, tokens).map(|()| rows)
}

/// Adds each row of a row-major `dy` to its token's row of the `f32` `table`, unless that token is `skipped`.
pub(crate) fn add_to_table(
    table: ViewMut<'_>,
    dy: Factor<'_>,
    tokens: &Tokens,
    skipped: Option<u32>,
) -> Result<()> {
    let (wide, [_, width]) = (Converted::new(dy.values, DType::F32)?, dy.shape);
    let dy = Factor::new(wide.view(), dy.shape)?;
    indexing(table.view(), dy.values, width, tokens)?;
    let tree = SumTree::new(tokens.on_host(), skipped)?;
    // The size depends on the number of tokens alone, so that a steady step allocates nothing.
    let partial_rows = SumTree::most_partial_sums(tokens.len()).max(1);
    let mut partial = Matrix::blank(&dy.values.device(), DType::F32, [partial_rows, width])?;
    on_gpu!(dy.values, stream => cuda::add_to_table(stream, table, &mut partial, dy, &tree));
    let (partial, dy) = (partial.view_mut().into_slice()?, dy.values.as_slice()?);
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
