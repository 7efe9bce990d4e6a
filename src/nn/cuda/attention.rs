//! The kernels of `attention.cu`.

use super::{addresses, typed};
use crate::device::cuda::Grid::Warps;
use crate::device::cuda::Stream;
use crate::device::{View, ViewMut};
use crate::error::Result;

/// The scores of some consecutive queries, for each key head in turn. Each query has a row for each head of the group.
/// It is laid out as `ScoreBlock` in `math.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::nn) struct ScoreBlock {
    pub key_heads: usize,
    pub group: usize,
    pub first_query: usize,
    pub queries: usize,
    pub all_queries: usize,
    pub first_key: usize,
    pub keys: usize,
    /// The elements from one row to the next.
    pub row_step: usize,
}

impl ScoreBlock {
    /// The elements that it takes.
    pub fn len(&self) -> usize {
        self.rows() * self.row_step
    }

    fn rows(&self) -> usize {
        self.key_heads * self.queries * self.group
    }

    /// Panics unless the kernels stay within these operands.
    fn assert_fits(&self, blocks: &[View<'_>], log_sums: View<'_>, visible: View<'_>) {
        assert!(self.keys <= self.row_step && self.first_query + self.queries <= self.all_queries);
        assert!(blocks.iter().all(|block| block.len() >= self.len()));
        assert_eq!(log_sums.len(), self.key_heads * self.all_queries * self.group);
        assert_eq!(visible.len(), 2 * self.all_queries);
    }
}

/// Copies `[outer, middle, width]` to `[middle, outer, width]`.
pub(in crate::nn) fn swap_axes(
    stream: Stream<'_>,
    to: ViewMut<'_>,
    from: View<'_>,
    [outer, middle]: [usize; 2],
) -> Result<()> {
    assert_eq!(to.len(), from.len());
    let (width, ([to, from], dtype)) =
        (from.len() / (outer * middle), addresses(stream, [to.view(), from])?);
    // SAFETY: Both operands have at least `outer * middle * width` elements.
    unsafe {
        stream.launch(
            typed!("swap_axes", dtype),
            Warps(outer * middle),
            &[&to, &from, &outer, &middle, &width],
        )
    }
}

pub(in crate::nn) fn softmax(
    stream: Stream<'_>,
    block: ScoreBlock,
    [probabilities, log_sums]: [ViewMut<'_>; 2],
    scores: View<'_>,
    visible: View<'_>,
    scale: f32,
) -> Result<()> {
    block.assert_fits(&[probabilities.view(), scores], log_sums.view(), visible);
    let (([probabilities], dtype), visible) =
        (addresses(stream, [probabilities.view()])?, stream.address::<i32>(visible)?);
    let (log_sums, scores) =
        (stream.address::<f32>(log_sums.view())?, stream.address::<f32>(scores)?);
    let (kernel, grid) = (typed!("softmax", dtype), Warps(block.rows()));
    // SAFETY: The operands are large enough, as asserted. The visible keys are compared, and index nothing.
    unsafe {
        stream.launch(kernel, grid, &[&probabilities, &log_sums, &scores, &visible, &block, &scale])
    }
}

pub(in crate::nn) fn softmax_backward(
    stream: Stream<'_>,
    block: ScoreBlock,
    [probabilities, d_scores]: [ViewMut<'_>; 2],
    inputs @ [scores, d_probabilities, log_sums]: [View<'_>; 3],
    visible: View<'_>,
    scale: f32,
) -> Result<()> {
    block.assert_fits(
        &[probabilities.view(), d_scores.view(), scores, d_probabilities],
        log_sums,
        visible,
    );
    let ([probabilities, d_scores], dtype) =
        addresses(stream, [probabilities.view(), d_scores.view()])?;
    let [scores, d_probabilities, log_sums] =
        super::all(inputs.map(|input| stream.address::<f32>(input)))?;
    let (kernel, visible) = (typed!("softmax_backward", dtype), stream.address::<i32>(visible)?);
    let grid = Warps(block.rows());
    // SAFETY: As in `softmax`.
    unsafe {
        stream.launch(
            kernel,
            grid,
            &[
                &probabilities,
                &d_scores,
                &scores,
                &d_probabilities,
                &log_sums,
                &visible,
                &block,
                &scale,
            ],
        )
    }
}
