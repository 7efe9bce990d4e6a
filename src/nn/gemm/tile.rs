//! The product of blocks that fit in cache, one *tile* of the result at a time. A tile is what the
//! processor's vector registers hold: 6 rows of 2 or 4 vectors.
//!
//! Each sum runs over the inner dimension in order, so its bits do not depend on the tile's width or place.

#![allow(unsafe_code)]

use ndarray::{ArrayView2, ArrayViewMut2};
use pulp::{Arch, Simd, WithSimd};

use crate::model::Write;

/// The rows of a tile.
pub(super) const ROWS: usize = 6;
/// A multiple of the columns of every processor's tile.
pub(in crate::nn) const MOST_COLUMNS: usize = 64;

/// The columns of this processor's tile.
pub(super) fn columns() -> usize {
    struct Columns;
    impl WithSimd for Columns {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            vectors::<S>() * S::F32_LANES
        }
    }
    Arch::new().dispatch(Columns)
}

/// The vectors in a row of a tile.
const fn vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

/// A right factor, cut into *panels* that are as wide as a tile. The last panel is padded to that width.
#[derive(Clone, Copy)]
pub(in crate::nn) struct Panels<'a> {
    values: &'a [f32],
    /// The elements from one row of a panel to the next.
    row_step: usize,
    /// The elements from one panel to the next.
    panel_step: usize,
}

impl<'a> Panels<'a> {
    /// Panels of `rows` rows, which lie one after the other.
    pub(super) fn packed(values: &'a [f32], rows: usize) -> Self {
        Self { values, row_step: columns(), panel_step: rows * columns() }
    }

    /// A row-major matrix with rows of `row_step` elements. Each row is padded by the next one, so `values`
    /// must go on for [`MOST_COLUMNS`] elements after the last, unless `row_step` is a multiple of that.
    pub fn of_rows(values: &'a [f32], row_step: usize) -> Self {
        Self { values, row_step, panel_step: columns() }
    }
}

/// Writes or adds `left * right` to `product`, on this thread. `left` and `product` may have any strides.
pub(in crate::nn) fn multiply_block(
    product: ArrayViewMut2<'_, f32>,
    write: Write,
    left: ArrayView2<'_, f32>,
    right: Panels<'_>,
) {
    Arch::new().dispatch(Block { product, write, left, right });
}

struct Block<'p, 'l, 'r> {
    product: ArrayViewMut2<'p, f32>,
    write: Write,
    left: ArrayView2<'l, f32>,
    right: Panels<'r>,
}

impl WithSimd for Block<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if const { vectors::<S>() == 4 } {
            self.run::<S, 4>(simd);
        } else {
            self.run::<S, 2>(simd);
        }
    }
}

impl Block<'_, '_, '_> {
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(mut self, simd: S) {
        let ((rows, columns), inner) = (self.product.dim(), self.left.ncols());
        assert_eq!(self.left.nrows(), rows);
        if self.product.is_empty() || inner == 0 {
            if self.write == Write::Fill {
                self.product.fill(0.0);
            }
            return;
        }
        let (Panels { values, row_step, panel_step }, width) = (self.right, VECTORS * S::F32_LANES);
        let last = (columns - 1) / width * panel_step + (inner - 1) * row_step;
        assert!(last + width <= values.len(), "the panels are too short");

        let [product_steps, left_steps] =
            [self.product.strides(), self.left.strides()].map(|steps| [steps[0], steps[1]]);
        let (product, left) = (self.product.as_mut_ptr(), self.left.as_ptr());
        for row in (0..rows).step_by(ROWS) {
            for column in (0..columns).step_by(width) {
                let at = row as isize * product_steps[0] + column as isize * product_steps[1];
                let tile = Tile {
                    product: product.wrapping_offset(at),
                    product_steps,
                    shape: [ROWS.min(rows - row), width.min(columns - column)],
                    write: self.write,
                    left: left.wrapping_offset(row as isize * left_steps[0]),
                    left_steps,
                    right: values.as_ptr().wrapping_add(column / width * panel_step),
                    right_step: row_step,
                    inner,
                };
                // SAFETY: The tile's rows and columns are among those of the two views, of which `product` is
                // borrowed exclusively. Its whole panel is within `values`, as asserted.
                unsafe {
                    match tile.shape[1].div_ceil(S::F32_LANES) {
                        1 => tile.compute_rows::<S, 1>(simd),
                        2 => tile.compute_rows::<S, 2>(simd),
                        _ => tile.compute_rows::<S, VECTORS>(simd),
                    }
                }
            }
        }
    }
}

/// The first elements of a tile's three operands, and their strides by row and by column.
struct Tile {
    product: *mut f32,
    product_steps: [isize; 2],
    /// The rows and columns that are stored, at least one of each.
    shape: [usize; 2],
    write: Write,
    left: *const f32,
    left_steps: [isize; 2],
    right: *const f32,
    right_step: usize,
    inner: usize,
}

#[expect(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
impl Tile {
    /// # Safety
    ///
    /// As for [`compute`](Self::compute).
    #[inline(always)]
    unsafe fn compute_rows<S: Simd, const VECTORS: usize>(&self, simd: S) {
        // SAFETY: The caller vouches for the operands.
        unsafe {
            match self.shape[0] {
                ..=2 => self.compute::<S, 2, VECTORS>(simd),
                3..=4 => self.compute::<S, 4, VECTORS>(simd),
                _ => self.compute::<S, ROWS, VECTORS>(simd),
            }
        }
    }

    /// # Safety
    ///
    /// `product` must be valid for writing a matrix of `shape`, and `left` for reading its rows of `inner`
    /// columns. `right` must be valid for reading `inner` rows of `VECTORS` vectors.
    #[inline(always)]
    unsafe fn compute<S: Simd, const HEIGHT: usize, const VECTORS: usize>(&self, simd: S) {
        let [rows, columns] = self.shape;
        // Rows past the end repeat the last one, and are not stored.
        let mut left = [self.left; HEIGHT];
        for row in 0..HEIGHT {
            left[row] = self.left.wrapping_offset(row.min(rows - 1) as isize * self.left_steps[0]);
        }
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; HEIGHT];
        // Unrolling this loop makes it slower, as the compiler then keeps more offsets than there are registers.
        let (mut offset, mut right) = (0, self.right);
        for _ in 0..self.inner {
            // SAFETY: The panel has a row for each turn of the loop.
            let factors = unsafe { right.cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for row in 0..HEIGHT {
                // SAFETY: Each row of `left` has a column for each turn of the loop.
                let factor = simd.splat_f32s(unsafe { *left[row].wrapping_offset(offset) });
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        simd.mul_add_e_f32s(factor, factors[vector], sums[row][vector]);
                }
            }
            offset = offset.wrapping_add(self.left_steps[1]);
            right = right.wrapping_add(self.right_step);
        }

        let [row_step, column_step] = self.product_steps;
        if rows == HEIGHT && columns == VECTORS * S::F32_LANES && column_step == 1 {
            for row in 0..HEIGHT {
                let start = self.product.wrapping_offset(row as isize * row_step).cast::<S::f32s>();
                for vector in 0..VECTORS {
                    let (place, sum) = (start.wrapping_add(vector), sums[row][vector]);
                    // SAFETY: The tile is whole, and the elements of a row are adjacent.
                    unsafe {
                        place.write_unaligned(match self.write {
                            Write::Fill => sum,
                            Write::Add => simd.add_f32s(place.read_unaligned(), sum),
                        });
                    }
                }
            }
            return;
        }
        let spilled = sums;
        let values: &[f32] = bytemuck::cast_slice(spilled.as_flattened());
        for (row, values) in values.chunks_exact(VECTORS * S::F32_LANES).take(rows).enumerate() {
            let mut place = self.product.wrapping_offset(row as isize * row_step);
            for &sum in &values[..columns] {
                // SAFETY: The element is within `shape`.
                unsafe { *place = if self.write == Write::Add { *place + sum } else { sum } };
                place = place.wrapping_offset(column_step);
            }
        }
    }
}

/// A processor uses only one width of tile, so this emulates the vectors of the others.
#[test]
fn tiles_of_every_width_give_the_product() {
    use ndarray::Array2;

    use super::pack::pack;

    fn check<S: Simd, const VECTORS: usize>(simd: S) {
        let (width, inner) = (VECTORS * S::F32_LANES, 5);
        for (rows, columns) in [(1, 1), (3, 20), (6, 64), (9, 65), (17, 131)] {
            let left = Array2::from_shape_fn((rows, inner), |(row, at)| (3 * row + at) as f32);
            let right =
                Array2::from_shape_fn((inner, columns), |(at, column)| column as f32 - at as f32);
            let mut values = vec![f32::NAN; inner * columns.next_multiple_of(width)];
            pack(&mut values, right.view(), width);
            let panels = Panels { values: &values, row_step: width, panel_step: inner * width };
            let mut product = Array2::ones((rows, columns));
            Block {
                product: product.view_mut(),
                write: Write::Add,
                left: left.view(),
                right: panels,
            }
            .run::<S, VECTORS>(simd);
            assert_eq!(product, left.dot(&right) + 1.0);
        }
    }
    check::<_, 2>(pulp::Scalar);
    check::<_, 2>(pulp::Scalar256b);
    check::<_, 4>(pulp::Scalar128b);
    check::<_, 4>(pulp::Scalar512b);
}
