//! Matrix products on the CPU, of `f32` or bf16 factors, with sums in `f32`.
//!
//! The inner dimension is cut into equal blocks. A block of the right factor is *packed* into panels, which stay in
//! the L2 cache while the rows of the left factor pass by, six at a time. Those rows are read where they lie if
//! they are `f32` and row-major, and are otherwise packed too.
//!
//! The order of a sum depends on the shapes alone, so all numbers of threads give the same bits, and so do all
//! processors that have a fused multiply-add.

mod pack;
mod tile;

use std::cell::RefCell;
use std::ops::Range;

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, ShapeBuilder, s};

pub(super) use self::pack::pack;
pub(super) use self::tile::{MOST_COLUMNS, Panels, multiply_block};
use crate::device::threads;
use crate::model::Write;

/// The most elements in a block of the right factor: half of a small L2 cache.
const BLOCK_ELEMENTS: usize = 72 << 10;
/// The most of the inner dimension in a block, so that six rows of the left factor stay in the L1 cache.
const BLOCK_INNER: usize = 384;
/// The most rows of the left factor that are packed at once.
const BLOCK_ROWS: usize = 1536;
/// A product of at most this many rows and a transposed weight spends much of its time reading the weight. So it is
/// computed transposed: the weight is then the left factor, and streams in from memory while the tiles are at work.
const FEW_ROWS: usize = 192;
/// The most of the inner dimension in a block of such a product. Prefetching needs long runs of the weight.
const STREAMED_INNER: usize = 2048;
/// The multiplications that are worth waking a thread for.
const WORK_OF_A_THREAD: usize = 1 << 22;

/// The type of a factor's elements.
pub(super) trait Float: Copy + Sync {
    fn widen(self) -> f32;

    /// The same matrix, if it is of `f32`.
    fn as_f32(matrix: ArrayView2<'_, Self>) -> Option<ArrayView2<'_, f32>>;
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    fn as_f32(matrix: ArrayView2<'_, f32>) -> Option<ArrayView2<'_, f32>> {
        Some(matrix)
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn as_f32(_: ArrayView2<'_, Self>) -> Option<ArrayView2<'_, f32>> {
        None
    }
}

/// Writes or adds `left * right` to `product`, on this rank's threads. The factors are row-major or column-major.
pub(super) fn multiply<L: Float, R: Float>(
    mut product: ArrayViewMut2<'_, f32>,
    write: Write,
    left: ArrayView2<'_, L>,
    right: ArrayView2<'_, R>,
) {
    if product.is_empty() || left.is_empty() {
        if write == Write::Fill {
            product.fill(0.0);
        }
    } else if left.nrows() <= FEW_ROWS
        && left.nrows() < right.ncols()
        && in_place(right.t()).is_some()
    {
        on_threads(product.reversed_axes(), write, right.t(), left.t(), STREAMED_INNER);
    } else {
        on_threads(product, write, left, right, BLOCK_INNER);
    }
}

/// A left factor, if the tiles can read it where it lies.
fn in_place<T: Float>(left: ArrayView2<'_, T>) -> Option<ArrayView2<'_, f32>> {
    T::as_f32(left).filter(|left| left.stride_of(Axis(1)) == 1)
}

/// Gives each thread a part of the product, by cutting the longer side again and again.
fn on_threads<L: Float, R: Float>(
    product: ArrayViewMut2<'_, f32>,
    write: Write,
    left: ArrayView2<'_, L>,
    right: ArrayView2<'_, R>,
    most_inner: usize,
) {
    let count = threads::count().min(product.len().saturating_mul(left.ncols()) / WORK_OF_A_THREAD);
    if count < 2 {
        return in_blocks(product, write, left, right, most_inner);
    }
    let (mut uncut, mut parts) = (vec![(count, product, left, right)], Vec::new());
    while let Some((count, product, left, right)) = uncut.pop() {
        let (rows, columns) = product.dim();
        let [first, second] = [count / 2, count - count / 2];
        if count == 1 {
            parts.push((product, left, right));
        } else if rows > columns {
            let cut = (rows * first / count).next_multiple_of(tile::ROWS).min(rows);
            let (products, lefts) = (product.split_at(Axis(0), cut), left.split_at(Axis(0), cut));
            uncut.extend([
                (first, products.0, lefts.0, right),
                (second, products.1, lefts.1, right),
            ]);
        } else {
            let cut = (columns * first / count).next_multiple_of(tile::columns()).min(columns);
            let (products, rights) = (product.split_at(Axis(1), cut), right.split_at(Axis(1), cut));
            uncut.extend([
                (first, products.0, left, rights.0),
                (second, products.1, left, rights.1),
            ]);
        }
    }
    threads::for_each(parts, |(product, left, right)| {
        in_blocks(product, write, left, right, most_inner)
    });
}

/// `0..len` in the fewest equal parts of at most about `most`, which start at multiples of `unit`.
fn blocks(len: usize, most: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
    let size = len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(unit).max(1);
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

fn in_blocks<L: Float, R: Float>(
    mut product: ArrayViewMut2<'_, f32>,
    write: Write,
    left: ArrayView2<'_, L>,
    right: ArrayView2<'_, R>,
    most_inner: usize,
) {
    thread_local!(static PACKED: RefCell<[CacheLines; 2]> = RefCell::default());
    let ((rows, columns), width) = (product.dim(), tile::columns());
    let most_rows = if in_place(left).is_some() { rows.max(1) } else { BLOCK_ROWS };
    PACKED.with_borrow_mut(|[packed_left, packed_right]| {
        for rows in blocks(rows, most_rows, tile::ROWS) {
            for inner in blocks(left.ncols(), most_inner, 8) {
                let write = if inner.start == 0 { write } else { Write::Add };
                let left = left.slice(s![rows.clone(), inner.clone()]);
                let strips = match in_place(left) {
                    Some(_) => &[],
                    None => packed_left.pack(left.t(), tile::ROWS),
                };
                for columns in blocks(columns, BLOCK_ELEMENTS / inner.len(), width) {
                    let right = right.slice(s![inner.clone(), columns.clone()]);
                    let right = Panels::packed(packed_right.pack(right, width), inner.len());
                    let product = product.slice_mut(s![rows.clone(), columns]);
                    match in_place(left) {
                        Some(left) => multiply_block(product, write, left, right),
                        None => multiply_strips(product, write, (strips, inner.len()), right),
                    }
                }
            }
        }
    });
}

/// A packed left factor is a column-major *strip* of `inner` columns for each row of tiles.
fn multiply_strips(
    mut product: ArrayViewMut2<'_, f32>,
    write: Write,
    (strips, inner): (&[f32], usize),
    right: Panels<'_>,
) {
    let strips = strips.chunks_exact(inner * tile::ROWS);
    for (product, strip) in product.axis_chunks_iter_mut(Axis(0), tile::ROWS).zip(strips) {
        let shape = (product.nrows(), inner).strides((1, tile::ROWS));
        let left = ArrayView2::from_shape(shape, strip).expect("a strip has this shape");
        multiply_block(product, write, left, right);
    }
}

/// A thread's memory for packed blocks, aligned so that no vector straddles two cache lines. It only grows.
#[derive(Default)]
pub(super) struct CacheLines(Vec<CacheLine>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

impl CacheLines {
    /// `len` elements, which hold whatever was last written to them.
    pub fn take(&mut self, len: usize) -> &mut [f32] {
        let lines = len.div_ceil(16).max(self.0.len());
        self.0.resize(lines, CacheLine([0.0; 16]));
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }

    fn pack<T: Float>(&mut self, source: ArrayView2<'_, T>, width: usize) -> &[f32] {
        let packed = self.take(source.nrows() * source.ncols().next_multiple_of(width));
        pack(packed, source, width);
        packed
    }
}

#[test]
fn every_form_gives_the_product() {
    // Small whole numbers, so that any order of adding is exact, in bf16 too.
    let values = |shape: ndarray::Shape<ndarray::Ix2>, seed| {
        ndarray::Array2::from_shape_fn(shape, |(row, column)| {
            (crate::hash::random(seed + row as u64, column as u64) % 7) as f32 - 3.0
        })
    };
    let shapes = [
        [0, 300, 300],
        [1, 300, 401],
        [33, 2100, 70],
        [7, 1, 1],
        [1, 1, 9],
        [200, 390, 403],
        [1543, 5, 17],
        [5, 0, 3],
    ];
    for ([rows, inner, columns], form) in
        shapes.into_iter().flat_map(|shape| (0..8).map(move |form| (shape, form)))
    {
        let (a, b) = (
            values((rows, inner).set_f(form & 1 > 0), 1),
            values((inner, columns).set_f(form & 2 > 0), 2),
        );
        let before = values((rows, columns).set_f(false), 3);
        let (write, kept) = if form & 4 > 0 { (Write::Add, 1.0) } else { (Write::Fill, 0.0) };
        let expected = a.dot(&b) + kept * &before;
        let [mut wide, mut narrow] = [before.clone(), before];
        multiply(wide.view_mut(), write, a.view(), b.view());
        multiply(
            narrow.view_mut(),
            write,
            a.mapv(bf16::from_f32).view(),
            b.mapv(bf16::from_f32).view(),
        );
        assert!(
            wide == expected && narrow == expected,
            "{rows} x {inner} x {columns}, form {form}"
        );
    }
}
