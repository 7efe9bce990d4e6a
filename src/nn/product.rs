//! Matrix products on the CPU.
//!
//! A product of a few rows and a large weight spends its time reading the weight. `gemm` is tuned for many
//! rows, and would copy the weight or read it down its columns. So we rearrange such a product, and `gemm`
//! then reads each row of the weight once, in order.

#![allow(unsafe_code)]

use ndarray::{ArrayView2, ArrayViewMut2, Axis, ShapeBuilder, s};

use super::Factor;
use crate::device::{DType, Device, Scratch};
use crate::error::Result;
use crate::model::Write;

/// The most rows that count as few.
const FEW: usize = 64;
/// The same, if the weight is transposed.
const FEW_IF_TRANSPOSED: usize = 128;
/// The elements from which a weight counts as large. A smaller one stays in cache, however it is read.
const LARGE: usize = 64 << 10;
/// The rows of a weight that one call of `gemm` reads side by side. A processor prefetches about this many
/// sequences.
const SLAB: usize = 32;
/// The columns of a transposed factor that one call of `gemm` gets. It copies them to fresh, aligned
/// memory, which glibc does not always reuse, so a whole factor at a time would grow the heap.
const STRIP: usize = 192;
/// The elements of the widest vector, and of a cache line.
const LANES: usize = 16;

/// Writes `left * right` to `product`.
pub(super) fn multiply(
    threads: usize,
    product: &mut [f32],
    write: Write,
    left: Factor<'_>,
    right: Factor<'_>,
) -> Result<()> {
    let (a, b) = (matrix(left)?, matrix(right)?);
    let mut product =
        ArrayViewMut2::from_shape((a.nrows(), b.ncols()), product).expect("it has been checked");
    let few = if right.transposed { FEW_IF_TRANSPOSED } else { FEW };
    let has_few_rows = !left.transposed && a.nrows() <= few && b.len() >= LARGE;
    match (threads, right.transposed, has_few_rows) {
        (2.., ..) | (_, false, false) => gemm(threads, product, write, a, b),
        (_, false, true) => {
            let slabs = a.axis_chunks_iter(Axis(1), SLAB).zip(b.axis_chunks_iter(Axis(0), SLAB));
            for (index, (a, b)) in slabs.enumerate() {
                gemm(1, product.view_mut(), if index == 0 { write } else { Write::Add }, a, b);
            }
        }
        (_, true, false) => {
            strips(&mut product, &b).for_each(|(product, b)| gemm(1, product, write, a, b))
        }
        (_, true, true) => by_columns(product, write, a, b)?,
    }
    Ok(())
}

fn matrix(Factor { values, shape, transposed }: Factor<'_>) -> Result<ArrayView2<'_, f32>> {
    Ok(ArrayView2::from_shape(shape.set_f(transposed), values.as_slice()?)
        .expect("a factor has been checked"))
}

fn strips<'a>(
    product: &'a mut ArrayViewMut2<'_, f32>,
    b: &'a ArrayView2<'_, f32>,
) -> impl Iterator<Item = (ArrayViewMut2<'a, f32>, ArrayView2<'a, f32>)> {
    product.axis_chunks_iter_mut(Axis(1), STRIP).zip(b.axis_chunks_iter(Axis(1), STRIP))
}

/// The product of a few rows `a` and a large transposed weight `b`. `gemm` vectorises along its output's
/// memory. So `a` is padded to whole vectors and the output is laid out by columns: the vectors then run
/// over the rows of `a`, and `b` is read in place.
fn by_columns(
    mut product: ArrayViewMut2<'_, f32>,
    write: Write,
    a: ArrayView2<'_, f32>,
    b: ArrayView2<'_, f32>,
) -> Result<()> {
    let ((rows, inner), padded) = (a.dim(), a.nrows().next_multiple_of(LANES));
    let mut memory = Scratch::new(&Device::CPU, DType::F32, padded * (inner + STRIP))?;
    let both = ArrayViewMut2::from_shape((padded, inner + STRIP).f(), memory.as_slice_mut()?);
    let (mut turned, mut sums) = both.expect("it is that long").split_at(Axis(1), inner);
    turned.slice_mut(s![rows.., ..]).fill(0.0);
    for (mut to, from) in turned
        .slice_mut(s![..rows, ..])
        .axis_chunks_iter_mut(Axis(1), LANES)
        .zip(a.axis_chunks_iter(Axis(1), LANES))
    {
        to.assign(&from);
    }
    for (mut product, b) in strips(&mut product, &b) {
        gemm(1, sums.slice_mut(s![.., ..b.ncols()]), Write::Fill, turned.view(), b);
        let sums = sums.slice(s![..rows, ..b.ncols()]);
        if write == Write::Add { product += &sums } else { product.assign(&sums) }
    }
    Ok(())
}

fn gemm(
    threads: usize,
    mut product: ArrayViewMut2<'_, f32>,
    write: Write,
    a: ArrayView2<'_, f32>,
    b: ArrayView2<'_, f32>,
) {
    let ((rows, columns), inner) = (product.dim(), a.ncols());
    assert_eq!((a.nrows(), b.dim()), (rows, (inner, columns)));
    if product.is_empty() {
        return;
    }
    let parallelism = match threads {
        #[cfg(feature = "candle")]
        2.. => gemm::Parallelism::Rayon(threads),
        _ => gemm::Parallelism::None,
    };
    let [p_steps, a_steps, b_steps] =
        [product.strides(), a.strides(), b.strides()].map(|it| [it[0], it[1]]);
    // SAFETY: Each view is valid for its shape and strides, and the shapes fit, as asserted. `product` is
    // borrowed exclusively, so it overlaps neither factor.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            rows, columns, inner,
            product.as_mut_ptr(), p_steps[1], p_steps[0], write == Write::Add,
            a.as_ptr(), a_steps[1], a_steps[0],
            b.as_ptr(), b_steps[1], b_steps[0],
            1.0, 1.0, false, false, false, parallelism,
        );
    };
}

#[test]
fn every_form_gives_the_product() {
    use crate::device::AsView;

    // Small whole numbers, so that any order of adding is exact.
    let values = |len, seed| {
        Vec::from_iter((0..len).map(|at| (crate::hash::random(seed, at as u64) % 7) as f32 - 3.0))
    };
    let shapes = [
        [0, 300, 300],
        [1, 300, 401],
        [33, 257, 300],
        [64, 300, 300],
        [129, 300, 250],
        [5, 0, 3],
        [3, 4, 5],
    ];
    for ([rows, inner, columns], form) in
        shapes.into_iter().flat_map(|shape| (0..8).map(move |form| (shape, form)))
    {
        let (a, b, mut product) =
            (values(rows * inner, 1), values(inner * columns, 2), values(rows * columns, 3));
        let left =
            Factor { values: a.as_view().unwrap(), shape: [rows, inner], transposed: form & 1 > 0 };
        let right = Factor {
            values: b.as_view().unwrap(),
            shape: [inner, columns],
            transposed: form & 2 > 0,
        };
        let (write, kept) = if form & 4 > 0 { (Write::Add, 1.0) } else { (Write::Fill, 0.0) };
        let exact = matrix(left).unwrap().dot(&matrix(right).unwrap());
        let expected =
            Vec::from_iter(exact.iter().zip(&product).map(|(new, old)| new + kept * old));
        multiply(1, &mut product, write, left, right).unwrap();
        assert!(product == expected, "{rows} x {inner} x {columns}, form {form}");
    }
}
