//! The product of two [`Factor`]s, on whichever device they are.

use half::bf16;
use ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder};

use super::convert::in_f32;
use super::{Factor, gemm, kernels};
use crate::device::{DType, Element, ViewMut, on_gpu};
use crate::error::Result;
use crate::model::Write;

/// Writes or adds `left * right` to `product`, which is of `f32` or has the type of `left`. Sums are in `f32`.
pub(crate) fn multiply(
    (product, write): (ViewMut<'_>, Write),
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    let shape = left.product_shape(right)?;
    kernels::holds(product.view(), shape)?;
    on_gpu!(left.values, stream => on_gpu(stream.gpu, (product, write), left, right));
    in_f32(([product], write), [], |[product], []| {
        let product = ArrayViewMut2::from_shape(shape, product).expect("it has been checked");
        match left.values.dtype() {
            DType::BF16 => on_cpu(product, write, array::<bf16>(left)?, right),
            _ => on_cpu(product, write, array::<f32>(left)?, right),
        }
    })
}

fn on_cpu(
    product: ArrayViewMut2<'_, f32>,
    write: Write,
    left: ArrayView2<'_, impl gemm::Float>,
    right: Factor<'_>,
) -> Result<()> {
    match right.values.dtype() {
        DType::BF16 => gemm::multiply(product, write, left, array::<bf16>(right)?),
        _ => gemm::multiply(product, write, left, array::<f32>(right)?),
    }
    Ok(())
}

fn array<T: Element>(
    Factor { values, shape, transposed }: Factor<'_>,
) -> Result<ArrayView2<'_, T>> {
    let array = ArrayView2::from_shape(shape.set_f(transposed), values.as_slice()?);
    Ok(array.expect("a factor has been checked"))
}

#[cfg(feature = "cuda")]
fn on_gpu(
    gpu: &'static crate::device::cuda::Gpu,
    (product, write): (ViewMut<'_>, Write),
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    use crate::device::cuda::cublas::{Factors, Sizes, Strides};

    /// cuBLAS may add up the inner dimension in order, which loses digits over a whole vocabulary. So a product in `f32`
    /// is summed in parts of this length, as it is in shorter ones on the CPU.
    const MOST_INNER: usize = 16 << 10;

    let ([rows, inner], [_, columns]) = (left.shape, right.shape);
    if product.is_empty() || inner == 0 {
        return if write == Write::Fill { crate::device::kernels::zero(product) } else { Ok(()) };
    }
    let converted = super::convert::Converted::for_products(right.values, left.values.dtype())?;
    let step = if product.dtype() == DType::F32 { MOST_INNER } else { inner };
    let (mut product, strides) = (product, Strides { offset: 0, row: columns, matrix: 0 });
    for first in (0..inner).step_by(step) {
        // The inner dimension is axis 1 of the left factor, and axis 0 of the right one.
        let factors =
            [(left, 1), (Factor { values: converted.view(), ..right }, 0)].map(|(factor, axis)| {
                let (Factor { values, shape, transposed }, runs_along_rows) =
                    (factor, (axis == 1) != factor.transposed);
                let row = shape[usize::from(!transposed)];
                let offset = if runs_along_rows { first } else { first * row };
                Factors { values, strides: Strides { offset, row, matrix: 0 }, transposed }
            });
        let (kept, inner) = (f32::from(write == Write::Add || first > 0), step.min(inner - first));
        gpu.multiply(
            (product.view_mut(), strides, kept),
            factors,
            Sizes { batch: 1, rows, inner, columns },
        )?;
    }
    Ok(())
}
