//! The kernels of `layers.cu` and `rows.cu`.

use super::{addresses, typed};
use crate::device::cuda::Grid::{Blocks, Threads};
use crate::device::cuda::{PACK, Stream};
use crate::device::{DType, Element, Scratch, View, ViewMut};
use crate::error::Result;
use crate::nn::sum_tree::{CHUNK, Chunk, SumTree};
use crate::nn::{Factor, Matrix};

pub(in crate::nn) fn fill_rows(stream: Stream<'_>, y: &mut Matrix, row: View<'_>) -> Result<()> {
    let [rows, columns] = y.shape();
    let ([y, row], dtype) = addresses(stream, [y.view(), row])?;
    // SAFETY: `row` has an element for each column.
    unsafe { stream.launch(typed!("fill_rows", dtype), Blocks(rows), &[&y, &row, &rows, &columns]) }
}

pub(in crate::nn) fn add_rows(stream: Stream<'_>, sums: ViewMut<'_>, x: Factor<'_>) -> Result<()> {
    let [rows, columns] = x.shape;
    let (sums, x) = (stream.address::<f32>(sums.view())?, stream.address::<f32>(x.values)?);
    let grid = Threads(rows.div_ceil(CHUNK) * columns.div_ceil(PACK));
    // SAFETY: `sums` has a row for each chunk.
    unsafe { stream.launch("add_rows", grid, &[&sums, &x, &rows, &columns]) }
}

pub(in crate::nn) fn look_up(
    stream: Stream<'_>,
    y: ViewMut<'_>,
    table: View<'_>,
    columns: usize,
    ids: View<'_>,
) -> Result<()> {
    let (rows, entries, ids) = (ids.len(), table.len() / columns, stream.address::<i32>(ids)?);
    let ([y, table], dtype) = addresses(stream, [y.view(), table])?;
    // SAFETY: There is an id for each row, and each is a row of the table.
    unsafe {
        stream.launch(
            typed!("look_up", dtype),
            Blocks(rows),
            &[&y, &table, &entries, &ids, &rows, &columns],
        )
    }
}

/// An address with its number of items, laid out as `Array` in `layers.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Array {
    start: u64,
    len: usize,
}

impl Array {
    /// `view` as items of `width` elements of type `T`.
    fn of<T: Element>(stream: Stream<'_>, view: View<'_>, width: usize) -> Result<Self> {
        Ok(Self { start: stream.address::<T>(view)?, len: view.len() / width })
    }
}

pub(in crate::nn) fn add_to_table(
    stream: Stream<'_>,
    table: ViewMut<'_>,
    partial: &mut Matrix,
    dy: Factor<'_>,
    tree: &SumTree,
) -> Result<()> {
    const CHUNK_WORDS: usize = size_of::<Chunk>() / size_of::<i32>();
    let ([rows, columns], [most_partial, _]) = (dy.shape, partial.shape());
    // The size depends on the number of tokens alone, so that a steady step allocates nothing.
    let mut uploaded =
        Scratch::new(partial.device(), DType::I32, (1 + CHUNK_WORDS) * rows + most_partial)?;
    let words: Vec<i32> =
        [bytemuck::cast_slice(&tree.order), bytemuck::cast_slice(&tree.chunks)].concat();
    uploaded.view_mut().slice(0..words.len())?.copy_from(&words)?;

    let rows_of = |view| Array::of::<f32>(stream, view, columns);
    let (table, partial, mut x) =
        (rows_of(table.view())?, rows_of(partial.view())?, rows_of(dy.values)?);
    let order = Array::of::<i32>(stream, uploaded.view().slice(0..tree.order.len())?, 1)?;
    for level in &tree.levels {
        let [start, end] = [level.start, level.end].map(|chunk| order.len + chunk * CHUNK_WORDS);
        let chunks = Array::of::<i32>(stream, uploaded.view().slice(start..end)?, CHUNK_WORDS)?;
        let grid = Threads(chunks.len * columns.div_ceil(PACK));
        // SAFETY: The kernel keeps within each array, none of which is empty. The chunks of one level have
        // different targets.
        unsafe {
            stream.launch("add_to_table", grid, &[&table, &partial, &x, &order, &chunks, &columns])
        }?;
        x = partial;
    }
    Ok(())
}

pub(in crate::nn) fn squared_error(
    stream: Stream<'_>,
    row_losses: &mut Matrix,
    dy: &mut Matrix,
    y: &Matrix,
    target: &Matrix,
) -> Result<()> {
    let ([rows, columns], row_losses) = (y.shape(), stream.address::<f32>(row_losses.view())?);
    let ([dy, y, target], _) = stream.floats([dy.view(), y.view(), target.view()])?;
    // SAFETY: The three matrices have one shape, and `row_losses` has a float for each row.
    unsafe {
        stream.launch(
            "squared_error",
            Blocks(rows),
            &[&row_losses, &dy, &y, &target, &rows, &columns],
        )
    }
}

pub(in crate::nn) fn cross_entropy(
    stream: Stream<'_>,
    row_losses: &mut Matrix,
    dy: &mut Matrix,
    scores: &Matrix,
    targets: View<'_>,
) -> Result<()> {
    let ([rows, columns], row_losses) = (scores.shape(), stream.address::<f32>(row_losses.view())?);
    let (([dy, scores], _), targets) =
        (stream.floats([dy.view(), scores.view()])?, stream.address::<i32>(targets)?);
    // SAFETY: The two matrices have one shape. Each row has a float in `row_losses`, and a target that is
    // one of its columns.
    unsafe {
        stream.launch(
            "cross_entropy",
            Blocks(rows),
            &[&row_losses, &dy, &scores, &targets, &rows, &columns],
        )
    }
}
