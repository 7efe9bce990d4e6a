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

    let ([rows, inner], [_, columns]) = (left.shape, right.shape);
    if product.is_empty() || inner == 0 {
        return if write == Write::Fill { crate::device::kernels::zero(product) } else { Ok(()) };
    }
    let converted = super::convert::Converted::for_products(right.values, left.values.dtype())?;
    let dense = |row| Strides { offset: 0, row, matrix: 0 };
    let factors = [left, Factor { values: converted.view(), ..right }].map(|factor| {
        let Factor { values, shape, transposed } = factor;
        Factors { values, strides: dense(shape[usize::from(!transposed)]), transposed }
    });
    let product = (product, dense(columns), f32::from(write == Write::Add));
    gpu.multiply(product, factors, Sizes { batch: 1, rows, inner, columns })
}
