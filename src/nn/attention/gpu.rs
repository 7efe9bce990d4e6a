//! Attention on a GPU: batched products of cuBLAS, with the kernels of `attention.cu` between them.
//!
//! The batch is the key heads. The queries are first laid out by key head, so that the heads of a group are rows of one
//! matrix, and the products sum the keys' gradients over the group. A block of queries has the scores of all the keys
//! that it sees, so its softmax needs one launch.

use std::ops::Range;

use super::{Attention, AttentionResults, Visible, span};
use crate::device::cuda::Stream;
use crate::device::cuda::cublas::{Factors, Sizes, Strides};
use crate::device::{DType, Scratch, View, ViewMut, kernels};
use crate::error::Result;
use crate::nn::convert::{Converted, all};
use crate::nn::cuda::{self, ScoreBlock};

/// The most queries in a block. More would spend more on the masked half of a causal block.
const MOST_QUERIES: usize = 256;
/// Long sequences get blocks of fewer queries, so that a block has at most this many scores over all heads.
const MOST_SCORES: usize = 1 << 27;
/// A block's keys and its rows of scores start and end at multiples of this, which is 16 bytes in bf16. Tensor cores are far slower otherwise.
const ALIGNMENT: usize = 8;

pub(super) fn forward(
    stream: Stream<'_>,
    attention: Attention,
    visible: &[Visible],
    [output, mut log_sums]: [ViewMut<'_>; 2],
    [q, k, v]: [View<'_>; 3],
) -> Result<()> {
    let plan = Plan::new(stream, attention, visible, k)?;
    let queries = plan.by_key_heads(q)?;
    let mut mixed = Scratch::new(&q.device(), q.dtype(), q.len())?;
    let [mut scores, mut probabilities] =
        all([DType::F32, q.dtype()].map(|dtype| plan.scores(dtype)))?;
    for &block in &plan.blocks {
        let at = plan.products(block);
        at.score(scores.view_mut(), queries.view(), k)?;
        let outputs = [probabilities.view_mut(), log_sums.view_mut()];
        cuda::softmax(
            stream,
            block,
            outputs,
            scores.view(),
            plan.visible.view(),
            attention.scale(),
        )?;
        at.weighted_sum(mixed.view_mut(), probabilities.view(), v)?;
    }
    cuda::swap_axes(stream, output, mixed.view(), [attention.key_heads, visible.len()])
}

pub(super) fn backward(
    stream: Stream<'_>,
    attention: Attention,
    visible: &[Visible],
    [dq, dk, dv]: [ViewMut<'_>; 3],
    [q, k, v]: [View<'_>; 3],
    AttentionResults { log_sums, dy, .. }: AttentionResults<'_>,
) -> Result<()> {
    let (plan, device) = (Plan::new(stream, attention, visible, k)?, q.device());
    let (queries, dy) = (plan.by_key_heads(q)?, plan.by_key_heads(dy)?);
    let mut d_queries = Scratch::new(&device, q.dtype(), q.len())?;
    let [mut d_keys, mut d_values] =
        all([(); 2].map(|()| Scratch::new(&device, DType::F32, k.len())))?;
    kernels::zero(d_keys.view_mut())?;
    kernels::zero(d_values.view_mut())?;
    let [mut scores, mut d_probabilities, mut probabilities, mut d_scores] =
        all([DType::F32, DType::F32, q.dtype(), q.dtype()].map(|dtype| plan.scores(dtype)))?;
    let tokens = plan.tokens;
    for &block in &plan.blocks {
        let at = plan.products(block);
        at.score(scores.view_mut(), queries.view(), k)?;
        at.score(d_probabilities.view_mut(), dy.view(), v)?;
        let (outputs, inputs) = (
            [probabilities.view_mut(), d_scores.view_mut()],
            [scores.view(), d_probabilities.view(), log_sums],
        );
        cuda::softmax_backward(
            stream,
            block,
            outputs,
            inputs,
            plan.visible.view(),
            attention.scale(),
        )?;
        at.weighted_sum(d_queries.view_mut(), d_scores.view(), k)?;
        at.add_queries(d_keys.view_mut(), tokens, d_scores.view(), queries.view())?;
        at.add_queries(d_values.view_mut(), tokens, probabilities.view(), dy.view())?;
    }
    cuda::swap_axes(stream, dq, d_queries.view(), [attention.key_heads, visible.len()])?;
    for (gradient, sums) in [(dk, d_keys), (dv, d_values)] {
        let rounded = Converted::new(sums.view(), gradient.dtype())?;
        cuda::swap_axes(stream, gradient, rounded.view(), [attention.key_heads, tokens])?;
    }
    Ok(())
}

/// The blocks of one call.
struct Plan<'a> {
    stream: Stream<'a>,
    attention: Attention,
    tokens: usize,
    blocks: Vec<ScoreBlock>,
    visible: Scratch,
}

impl<'a> Plan<'a> {
    fn new(
        stream: Stream<'a>,
        attention: Attention,
        visible: &[Visible],
        k: View<'_>,
    ) -> Result<Self> {
        let tokens = k.len() / (attention.key_heads * attention.head_width);
        let longest =
            visible.iter().map(|keys| (keys.end - keys.start) as usize).max().unwrap_or(1);
        let size = (MOST_SCORES / attention.heads / longest).clamp(1, MOST_QUERIES);
        let (mut blocks, mut first_query) = (Vec::new(), 0);
        // Where queries lie far apart, as two ranges of them may, a block would span keys that none of them sees.
        for run in visible.chunk_by(|earlier, later| later.start <= earlier.end) {
            for queries in run.chunks(size) {
                let Range { start, end } = span(queries);
                let keys =
                    start / ALIGNMENT * ALIGNMENT..end.next_multiple_of(ALIGNMENT).min(tokens);
                blocks.push(ScoreBlock {
                    key_heads: attention.key_heads,
                    group: attention.group(),
                    first_query,
                    queries: queries.len(),
                    all_queries: visible.len(),
                    first_key: keys.start,
                    keys: keys.len(),
                    row_step: keys.len().next_multiple_of(ALIGNMENT),
                });
                first_query += queries.len();
            }
        }
        let mut uploaded = Scratch::new(&k.device(), DType::I32, 2 * visible.len())?;
        uploaded.copy_from(bytemuck::cast_slice::<_, i32>(visible))?;
        Ok(Self { stream, attention, tokens, blocks, visible: uploaded })
    }

    /// Memory for the scores of the largest block.
    fn scores(&self, dtype: DType) -> Result<Scratch> {
        let len = self.blocks.iter().map(ScoreBlock::len).max().unwrap_or(0);
        Scratch::new(self.visible.device(), dtype, len)
    }

    /// A copy of a matrix of the queries' shape, with the rows of each key head together.
    fn by_key_heads(&self, values: View<'_>) -> Result<Scratch> {
        let mut copy = Scratch::new(&values.device(), values.dtype(), values.len())?;
        let axes = [self.visible.len() / 2, self.attention.key_heads];
        cuda::swap_axes(self.stream, copy.view_mut(), values, axes).map(|()| copy)
    }

    fn products(&self, block: ScoreBlock) -> Products<'a> {
        let (width, ScoreBlock { key_heads, group, row_step, .. }) =
            (self.attention.head_width, block);
        let rows = block.queries * group;
        let query = group * width;
        Products {
            stream: self.stream,
            block,
            rows,
            width,
            queries: Strides {
                offset: block.first_query * query,
                row: width,
                matrix: block.all_queries * query,
            },
            keys: Strides {
                offset: block.first_key * key_heads * width,
                row: key_heads * width,
                matrix: width,
            },
            scores: Strides { offset: 0, row: row_step, matrix: rows * row_step },
        }
    }
}

/// The three forms of product that a block has, and where its part of each kind of operand lies.
struct Products<'a> {
    stream: Stream<'a>,
    block: ScoreBlock,
    /// The rows of one key head's scores.
    rows: usize,
    width: usize,
    queries: Strides,
    keys: Strides,
    scores: Strides,
}

impl Products<'_> {
    /// `scores = queries keysᵀ`
    fn score(&self, scores: ViewMut<'_>, queries: View<'_>, keys: View<'_>) -> Result<()> {
        let factors = [plain(queries, self.queries), transposed(keys, self.keys)];
        self.multiply((scores, self.scores, 0.0), factors, [self.rows, self.width, self.block.keys])
    }

    /// `mixed = scores keys`, where `keys` may also be the values
    fn weighted_sum(&self, mixed: ViewMut<'_>, scores: View<'_>, keys: View<'_>) -> Result<()> {
        let factors = [plain(scores, self.scores), plain(keys, self.keys)];
        self.multiply((mixed, self.queries, 0.0), factors, [self.rows, self.block.keys, self.width])
    }

    /// `sums += scoresᵀ queries`, where `sums` has the rows of all `tokens` for one key head after the other.
    fn add_queries(
        &self,
        sums: ViewMut<'_>,
        tokens: usize,
        scores: View<'_>,
        queries: View<'_>,
    ) -> Result<()> {
        let strides = Strides {
            offset: self.block.first_key * self.width,
            row: self.width,
            matrix: tokens * self.width,
        };
        let factors = [transposed(scores, self.scores), plain(queries, self.queries)];
        self.multiply((sums, strides, 1.0), factors, [self.block.keys, self.rows, self.width])
    }

    fn multiply(
        &self,
        product: (ViewMut<'_>, Strides, f32),
        factors: [Factors<'_>; 2],
        [rows, inner, columns]: [usize; 3],
    ) -> Result<()> {
        self.stream.gpu.multiply(
            product,
            factors,
            Sizes { batch: self.block.key_heads, rows, inner, columns },
        )
    }
}

fn plain(values: View<'_>, strides: Strides) -> Factors<'_> {
    Factors { values, strides, transposed: false }
}

fn transposed(values: View<'_>, strides: Strides) -> Factors<'_> {
    Factors { values, strides, transposed: true }
}
