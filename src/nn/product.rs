//! Matrix products on the CPU.

#![allow(unsafe_code)]

use super::kernels::Factor;
use crate::error::Result;
use crate::model::Write;

/// gemm copies a transposed factor to fresh, aligned memory, which glibc does not always use again. So it
/// gets so many columns at a time, and the heap stays small.
const STRIP: usize = 128;

/// Writes `left * right` to `product`.
pub(super) fn multiply(
    threads: usize,
    product: &mut [f32],
    write: Write,
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    let ([rows, inner], columns) = (left.shape, right.shape[1]);
    let (a, b) = (left.values.as_slice::<f32>()?, right.values.as_slice::<f32>()?);
    let sizes = [(rows, columns), (rows, inner), (inner, columns)].map(|(m, n)| m.checked_mul(n));
    assert_eq!(sizes, [product.len(), a.len(), b.len()].map(Some));
    if product.is_empty() {
        return Ok(());
    }
    // From one column to the next, and from one row to the next.
    let strides = |[rows, columns]: [usize; 2], transposed| {
        if transposed { (rows.cast_signed(), 1) } else { (1, columns.cast_signed()) }
    };
    let (p_column, p_row) = strides([rows, columns], false);
    let (a_column, a_row) = strides([rows, inner], left.transposed);
    let (b_column, b_row) = strides([inner, columns], right.transposed);
    let parallelism = match threads {
        #[cfg(feature = "candle")]
        2.. => gemm::Parallelism::Rayon(threads),
        _ => gemm::Parallelism::None,
    };
    let width = if right.transposed && threads < 2 { STRIP } else { columns };
    for first in (0..columns).step_by(width) {
        let (product, b) = (&mut product[first..], &b[first * b_column.cast_unsigned()..]);
        // SAFETY: Each slice held exactly its matrix, as asserted, and the strides are those of a dense
        // one. Two now start at the column `first`, and the call goes no further than the last.
        // `product` is borrowed exclusively, so it overlaps neither factor.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, width.min(columns - first), inner,
                product.as_mut_ptr(), p_column, p_row, write == Write::Add,
                a.as_ptr(), a_column, a_row,
                b.as_ptr(), b_column, b_row,
                1.0, 1.0, false, false, false, parallelism,
            );
        };
    }
    Ok(())
}
