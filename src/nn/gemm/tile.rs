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
            let strip = Strip {
                product: product.wrapping_offset(row as isize * product_steps[0]),
                product_steps,
                shape: [ROWS.min(rows - row), columns],
                write: self.write,
                left: left.wrapping_offset(row as isize * left_steps[0]),
                left_steps,
                right: self.right,
                inner,
            };
            // SAFETY: The strip's rows are among those of the two views, of which `product` is borrowed exclusively.
            // The panels are long enough, as asserted.
            unsafe {
                match strip.shape[0] {
                    ..=2 => strip.compute::<S, 2, VECTORS>(simd),
                    3..=4 => strip.compute::<S, 4, VECTORS>(simd),
                    _ => strip.compute::<S, ROWS, VECTORS>(simd),
                }
            }
        }
    }
}

/// A row of tiles: the first elements of its operands, and their strides by row and by column.
struct Strip<'a> {
    product: *mut f32,
    product_steps: [isize; 2],
    /// The rows and columns that are stored, at least one of each.
    shape: [usize; 2],
    write: Write,
    left: *const f32,
    left_steps: [isize; 2],
    right: Panels<'a>,
    inner: usize,
}

#[expect(clippy::needless_range_loop, reason = "loops over constants unroll into registers")]
impl Strip<'_> {
    /// # Safety
    ///
    /// `product` must be valid for writing a matrix of `shape`, and `left` for reading its rows of `inner` columns.
    /// `right` must have whole panels of `inner` rows and `VECTORS` vectors for all those columns.
    #[inline(always)]
    unsafe fn compute<S: Simd, const HEIGHT: usize, const VECTORS: usize>(&self, simd: S) {
        let ([rows, columns], [row_step, column_step]) = (self.shape, self.product_steps);
        // Rows past the end repeat the last one, and are not stored.
        let mut left = [self.left; HEIGHT];
        for row in 0..HEIGHT {
            left[row] = self.left.wrapping_offset(row.min(rows - 1) as isize * self.left_steps[0]);
        }
        let (width, mut column, mut panel) =
            (VECTORS * S::F32_LANES, 0, self.right.values.as_ptr());
        // These tiles are whole, and the elements of their rows are adjacent.
        let in_vectors =
            if rows == HEIGHT && column_step == 1 { columns / width * width } else { 0 };
        while column < in_vectors {
            // SAFETY: The caller vouches for the panel, and for the tile, which is within `shape`.
            unsafe {
                let sums = self.sums::<S, HEIGHT, VECTORS>(simd, left, panel);
                let mut start = self.product.add(column);
                for row in 0..HEIGHT {
                    let place = start.cast::<[S::f32s; VECTORS]>();
                    let mut values = sums[row];
                    if self.write == Write::Add {
                        let earlier = place.read_unaligned();
                        for vector in 0..VECTORS {
                            values[vector] = simd.add_f32s(earlier[vector], values[vector]);
                        }
                    }
                    place.write_unaligned(values);
                    start = start.wrapping_offset(row_step);
                }
            }
            (column, panel) = (column + width, panel.wrapping_add(self.right.panel_step));
        }
        while column < columns {
            // SAFETY: The caller vouches for the panel, and `store` keeps within `shape`.
            unsafe {
                match (columns - column).div_ceil(S::F32_LANES) {
                    1 => self.store(column, &self.sums::<S, HEIGHT, 1>(simd, left, panel)),
                    2 => self.store(column, &self.sums::<S, HEIGHT, 2>(simd, left, panel)),
                    _ => self.store(column, &self.sums::<S, HEIGHT, VECTORS>(simd, left, panel)),
                }
            }
            (column, panel) = (column + width, panel.wrapping_add(self.right.panel_step));
        }
    }

    /// One tile.
    ///
    /// # Safety
    ///
    /// Each of the `left` rows must have `inner` columns, and `panel` as many rows of at least `VECTORS` vectors.
    #[inline(always)]
    unsafe fn sums<S: Simd, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        simd: S,
        left: [*const f32; HEIGHT],
        mut panel: *const f32,
    ) -> [[S::f32s; VECTORS]; HEIGHT] {
        let (mut sums, mut offset) = ([[simd.splat_f32s(0.0); VECTORS]; HEIGHT], 0);
        // Unrolling this loop makes it slower, as the compiler then keeps more offsets than there are registers.
        for _ in 0..self.inner {
            // SAFETY: The panel has a row for each turn of the loop.
            let factors = unsafe { panel.cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for row in 0..HEIGHT {
                // SAFETY: Each row of `left` has a column for each turn of the loop.
                let factor = simd.splat_f32s(unsafe { *left[row].wrapping_offset(offset) });
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        simd.mul_add_e_f32s(factor, factors[vector], sums[row][vector]);
                }
            }
            offset = offset.wrapping_add(self.left_steps[1]);
            panel = panel.wrapping_add(self.right.row_step);
        }
        sums
    }

    /// Stores the part of a tile from `column` on that lies within `shape`, one element at a time.
    ///
    /// # Safety
    ///
    /// `product` must be valid for writing a matrix of `shape`.
    #[inline(always)]
    unsafe fn store<Vector: bytemuck::Pod, const VECTORS: usize>(
        &self,
        column: usize,
        sums: &[[Vector; VECTORS]],
    ) {
        let ([rows, columns], [row_step, column_step]) = (self.shape, self.product_steps);
        for (row, sums) in sums.iter().take(rows).enumerate() {
            let mut place = self
                .product
                .wrapping_offset(row as isize * row_step + column as isize * column_step);
            for &sum in
                bytemuck::cast_slice::<_, f32>(sums.as_slice()).iter().take(columns - column)
            {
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
