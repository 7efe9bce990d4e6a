//! Attention on the CPU. A thread takes a head, and goes through blocks of its scores that stay in cache.
//!
//! A block has a row for each key and a column for each query. So each query's softmax runs down a column, in its own
//! lane of a vector, and a block is a right factor as it lies. Only the queries are ever transposed.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};

use super::{Attention, Visible, span};
use crate::device::{DType, Device, Scratch, threads, vectorised};
use crate::error::Result;
use crate::model::Write;
use crate::nn::gemm::{CacheLines, MOST_COLUMNS, Panels, multiply_block, pack};
use crate::nn::math;

/// The queries and the keys of a block.
const QUERIES: usize = MOST_COLUMNS;
const KEYS: usize = 96;

/// A value for each query of a block.
type Lanes<T = f32> = [T; QUERIES];

/// The lanes that a kernel takes through a block together, so that their state stays in registers.
const GROUP: usize = 16;

#[inline(always)]
fn group(lanes: &mut Lanes, first: usize) -> &mut [f32; GROUP] {
    &mut lanes.as_chunks_mut().0[first / GROUP]
}

thread_local!(static BLOCKS: RefCell<[CacheLines; 6]> = RefCell::default());

pub(super) fn forward(
    attention: Attention,
    visible: &[Visible],
    [output, log_sums]: [&mut [f32]; 2],
    [q, k, v]: [&[f32]; 3],
) -> Result<()> {
    let operands = Operands::new(attention, visible, [q, k, v])?;
    let mut output = matrix_mut(output, attention.heads * attention.head_width);
    let heads = output.axis_chunks_iter_mut(Axis(1), attention.head_width);
    threads::for_each(heads.zip(log_sums.chunks_mut(visible.len())).enumerate(), |task| {
        let (head, (output, log_sums)) = task;
        BLOCKS.with_borrow_mut(|blocks| operands.head(head).forward(blocks, output, log_sums));
    });
    Ok(())
}

pub(super) fn backward(
    attention: Attention,
    visible: &[Visible],
    [dq, dk, dv]: [&mut [f32]; 3],
    [q, k, v, output, log_sums, dy]: [&[f32]; 6],
) -> Result<()> {
    let Attention { heads, head_width: width, .. } = attention;
    let operands = Operands::new(attention, visible, [q, k, v])?;
    // Each head has gradients of its own for its keys and values, so that no two threads add to one.
    let len = operands.tokens * width;
    let mut own = Scratch::new(&Device::CPU, DType::F32, 2 * heads * len)?;
    let own = own.as_slice_mut::<f32>()?;
    let mut dq = matrix_mut(dq, heads * width);
    let tasks = dq.axis_chunks_iter_mut(Axis(1), width).zip(own.chunks_mut(2 * len));
    threads::for_each(tasks.enumerate(), |(head, (dq, own))| {
        own.fill(0.0);
        let (dk, dv) = own.split_at_mut(len);
        let gradients = [dq, matrix_mut(dk, width), matrix_mut(dv, width)];
        let results = [output, dy].map(|values| columns_of(attention, values, head));
        let log_sums = &log_sums[head * visible.len()..][..visible.len()];
        BLOCKS.with_borrow_mut(|blocks| {
            operands.head(head).backward(blocks, gradients, results, log_sums)
        });
    });
    threads::by_rows(operands.tokens, [dk, dv], [], |first, [dk, dv], []| {
        add_groups(attention, dk, &own[first * width..], 2 * len);
        add_groups(attention, dv, &own[len + first * width..], 2 * len);
    });
    Ok(())
}

/// The inputs, with the keys and the values copied so that the rows of a head are adjacent. In place they would
/// be a large power of two apart, and a cache holds few such lines.
struct Operands<'a> {
    attention: Attention,
    visible: &'a [Visible],
    tokens: usize,
    queries: &'a [f32],
    keys_and_values: [Scratch; 2],
}

impl<'a> Operands<'a> {
    fn new(
        attention: Attention,
        visible: &'a [Visible],
        [queries, k, v]: [&'a [f32]; 3],
    ) -> Result<Self> {
        let Attention { key_heads, head_width: width, .. } = attention;
        let tokens = k.len() / (key_heads * width);
        let by_heads = |values: &[f32]| -> Result<Scratch> {
            let mut copy = Scratch::new(&Device::CPU, DType::F32, values.len() + MOST_COLUMNS)?;
            let (heads, padding) = copy.as_slice_mut()?.split_at_mut(values.len());
            padding.fill(0.0);
            threads::for_each(heads.chunks_mut(tokens * width).enumerate(), |(head, rows)| {
                let tokens = values.chunks_exact(width).skip(head).step_by(key_heads);
                rows.chunks_exact_mut(width)
                    .zip(tokens)
                    .for_each(|(to, from)| to.copy_from_slice(from));
            });
            Ok(copy)
        };
        Ok(Self {
            attention,
            visible,
            tokens,
            queries,
            keys_and_values: [by_heads(k)?, by_heads(v)?],
        })
    }

    fn head(&self, head: usize) -> Head<'_> {
        let Self { attention, visible, tokens, .. } = *self;
        let start = head / attention.group() * tokens * attention.head_width;
        let [keys, values] = self.keys_and_values.each_ref().map(|all| Rows {
            values: &all.as_slice().expect("it was made so")[start..],
            width: attention.head_width,
        });
        let queries = columns_of(attention, self.queries, head);
        Head { visible, scale: attention.scale(), queries, keys, values }
    }
}

/// The keys or the values of one head, with padding after the last.
#[derive(Clone, Copy)]
struct Rows<'a> {
    values: &'a [f32],
    width: usize,
}

impl<'a> Rows<'a> {
    fn as_left(self, rows: &Range<usize>) -> ArrayView2<'a, f32> {
        matrix(&self.values[rows.start * self.width..rows.end * self.width], self.width)
    }

    fn as_right(self, rows: &Range<usize>) -> Panels<'a> {
        Panels::of_rows(&self.values[rows.start * self.width..], self.width)
    }
}

struct Head<'a> {
    visible: &'a [Visible],
    scale: f32,
    queries: ArrayView2<'a, f32>,
    keys: Rows<'a>,
    values: Rows<'a>,
}

impl Head<'_> {
    fn forward(
        &self,
        blocks: &mut [CacheLines; 6],
        mut output: ArrayViewMut2<'_, f32>,
        log_sums: &mut [f32],
    ) {
        let ([scores, queries, mixed, ..], width) = (blocks, output.ncols());
        for (rows, mask) in self.query_blocks() {
            let queries = transposed(queries, self.queries.slice(s![rows.clone(), ..]), self.scale);
            let mixed = mixed.take(rows.len() * width);
            mixed.fill(0.0);
            let mut softmax = Softmax { highest: [f32::MIN; QUERIES], sums: [0.0; QUERIES] };
            for keys in self.key_blocks(&rows) {
                let scores = product(scores, self.keys.as_left(&keys), queries);
                exponentiate(
                    &mut softmax,
                    scores.as_chunks_mut().0,
                    &mask,
                    keys.start,
                    mixed,
                    width,
                );
                let probabilities = matrix(scores, QUERIES).slice_move(s![.., ..rows.len()]);
                multiply_block(
                    matrix_mut(mixed, width),
                    Write::Add,
                    probabilities.t(),
                    self.values.as_right(&keys),
                );
            }
            for ((lane, row), mixed) in rows.enumerate().zip(mixed.chunks_exact(width)) {
                let sum = softmax.sums[lane];
                log_sums[row] = softmax.highest[lane] + libm::logf(sum);
                store(row_mut(&mut output, row), mixed, sum.recip());
            }
        }
    }

    fn backward(
        &self,
        blocks: &mut [CacheLines; 6],
        [mut dq, mut dk, mut dv]: [ArrayViewMut2<'_, f32>; 3],
        [output, dy]: [ArrayView2<'_, f32>; 2],
        log_sums: &[f32],
    ) {
        let [scores, d_scores, queries_t, dy_t, queries_copy, dy_copy] = blocks;
        for (rows, mask) in self.query_blocks() {
            let [queries, output, dy] =
                [self.queries, output, dy].map(|all| all.slice_move(s![rows.clone(), ..]));
            let (queries_t, dy_t) =
                (transposed(queries_t, queries, self.scale), transposed(dy_t, dy, 1.0));
            let (queries_copy, dy_copy) = (copied(queries_copy, queries), copied(dy_copy, dy));
            let mut stats =
                RowStats { log_sums: [0.0; QUERIES], means: [0.0; QUERIES], scale: self.scale };
            stats.log_sums[..rows.len()].copy_from_slice(&log_sums[rows.clone()]);
            for (lane, mean) in stats.means[..rows.len()].iter_mut().enumerate() {
                *mean = dot(row(output, lane), row(dy, lane));
            }
            let (mut dq, mut write) = (dq.slice_mut(s![rows.clone(), ..]), Write::Fill);
            for keys in self.key_blocks(&rows) {
                let scores = product(scores, self.keys.as_left(&keys), queries_t);
                let d_scores = product(d_scores, self.values.as_left(&keys), dy_t);
                differentiate(
                    &stats,
                    scores.as_chunks_mut().0,
                    d_scores.as_chunks_mut().0,
                    &mask,
                    keys.start,
                );
                let [probabilities, d_scores] = [scores, d_scores]
                    .map(|block| matrix(block, QUERIES).slice_move(s![.., ..rows.len()]));
                multiply_block(
                    dv.slice_mut(s![keys.clone(), ..]),
                    Write::Add,
                    probabilities,
                    dy_copy,
                );
                multiply_block(
                    dk.slice_mut(s![keys.clone(), ..]),
                    Write::Add,
                    d_scores,
                    queries_copy,
                );
                multiply_block(dq.view_mut(), write, d_scores.t(), self.keys.as_right(&keys));
                write = Write::Add;
            }
        }
    }

    fn query_blocks(&self) -> impl Iterator<Item = (Range<usize>, Mask)> {
        self.visible.chunks(QUERIES).zip((0..).step_by(QUERIES)).map(|(visible, first)| {
            let lane = |index: usize| visible.get(index).copied().unwrap_or_default();
            let [starts, ends] =
                [from_fn(|index| lane(index).start), from_fn(|index| lane(index).end)];
            let seen_by_all =
                starts.into_iter().fold(0, i32::max)..ends.into_iter().fold(i32::MAX, i32::min);
            (first..first + visible.len(), Mask { starts, ends, seen_by_all })
        })
    }

    fn key_blocks(&self, queries: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let Range { start, end } = span(&self.visible[queries.clone()]);
        (start..end).step_by(KEYS).map(move |first| first..end.min(first + KEYS))
    }
}

/// The keys that each query of a block sees. A lane with no query sees none.
struct Mask {
    starts: Lanes<i32>,
    ends: Lanes<i32>,
    seen_by_all: Range<i32>,
}

impl Mask {
    /// Sets the scores that their queries do not see to minus infinity.
    #[inline(always)]
    fn apply(&self, scores: &mut [Lanes], first_key: usize) {
        for (key, scores) in (first_key as i32..).zip(scores) {
            if !self.seen_by_all.contains(&key) {
                for ((score, &start), &end) in scores.iter_mut().zip(&self.starts).zip(&self.ends) {
                    *score = if (start <= key) & (key < end) { *score } else { f32::NEG_INFINITY };
                }
            }
        }
    }
}

/// Each query's highest score so far, and the sum of the exponentials of its scores less that.
struct Softmax {
    highest: Lanes,
    sums: Lanes,
}

/// What backward knows of each query.
struct RowStats {
    log_sums: Lanes,
    /// The mean of the gradients of its probabilities, weighted by those.
    means: Lanes,
    scale: f32,
}

vectorised! {
    /// Replaces a block's scores with their exponentials. Where a query's highest score has risen, it rescales what
    /// the earlier blocks have left in its sum and in its row of `mixed`.
    fn exponentiate(softmax: &mut Softmax, scores: &mut [Lanes], mask: &Mask, first_key: usize, mixed: &mut [f32], width: usize) {
        mask.apply(scores, first_key);
        let mut factors = [0.0; QUERIES];
        for first in (0..QUERIES).step_by(GROUP) {
            let earlier = *group(&mut softmax.highest, first);
            let (mut highest, mut sums) = (earlier, [0.0; GROUP]);
            for scores in &mut *scores {
                highest.iter_mut().zip(group(scores, first)).for_each(|(highest, score)| *highest = math::max(*highest, *score));
            }
            for scores in &mut *scores {
                let scores = group(scores, first);
                for lane in 0..GROUP {
                    scores[lane] = math::exp_of_small(scores[lane] - highest[lane]);
                    sums[lane] += scores[lane];
                }
            }
            for lane in 0..GROUP {
                factors[first + lane] = math::exp_of_small(earlier[lane] - highest[lane]);
                softmax.sums[first + lane] = softmax.sums[first + lane] * factors[first + lane] + sums[lane];
            }
            *group(&mut softmax.highest, first) = highest;
        }
        for (row, factor) in mixed.chunks_exact_mut(width).zip(factors) {
            row.iter_mut().for_each(|value| *value *= factor);
        }
    }

    /// Replaces a block's scores with the probabilities, and the gradients of those with the gradients of `q kᵀ`.
    fn differentiate(stats: &RowStats, scores: &mut [Lanes], gradients: &mut [Lanes], mask: &Mask, first_key: usize) {
        mask.apply(scores, first_key);
        for (scores, gradients) in scores.iter_mut().zip(gradients) {
            for lane in 0..QUERIES {
                scores[lane] = math::exp_of_small(scores[lane] - stats.log_sums[lane]);
                gradients[lane] = scores[lane] * (gradients[lane] - stats.means[lane]) * stats.scale;
            }
        }
    }

    fn dot(a: &[f32], b: &[f32]) -> f32 {
        math::sum([a, b], |[a, b]| a * b)
    }

    fn scale(values: &mut [f32], factor: f32) {
        values.iter_mut().for_each(|value| *value *= factor);
    }

    fn store(to: &mut [f32], from: &[f32], factor: f32) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from * factor);
    }

    /// Sets each key head's gradient to the sum of those of its heads, which lie `step` elements apart in `own`.
    fn add_groups(attention: Attention, sums: &mut [f32], own: &[f32], step: usize) {
        let (width, group) = (attention.head_width, attention.group());
        for (token, row) in sums.chunks_exact_mut(attention.key_heads * width).enumerate() {
            for (key_head, sum) in row.chunks_exact_mut(width).enumerate() {
                sum.fill(0.0);
                for head in key_head * group..(key_head + 1) * group {
                    sum.iter_mut().zip(&own[head * step + token * width..]).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }
}

/// A block with a row for each row of `left`.
fn product<'a>(
    memory: &'a mut CacheLines,
    left: ArrayView2<'_, f32>,
    right: Panels<'_>,
) -> &'a mut [f32] {
    let block = memory.take(left.nrows() * QUERIES);
    multiply_block(matrix_mut(block, QUERIES), Write::Fill, left, right);
    block
}

/// The transpose of a block's `rows` times `factor`, as a right factor.
fn transposed<'a>(
    memory: &'a mut CacheLines,
    rows: ArrayView2<'_, f32>,
    factor: f32,
) -> Panels<'a> {
    let values = memory.take(rows.ncols() * QUERIES);
    pack(values, rows.t(), QUERIES);
    if factor != 1.0 {
        scale(values, factor);
    }
    Panels::of_rows(values, QUERIES)
}

/// A block's `rows`, as a right factor.
fn copied<'a>(memory: &'a mut CacheLines, rows: ArrayView2<'_, f32>) -> Panels<'a> {
    let values = memory.take(rows.len() + MOST_COLUMNS);
    for (index, to) in values.chunks_exact_mut(rows.ncols()).take(rows.nrows()).enumerate() {
        to.copy_from_slice(row(rows, index));
    }
    Panels::of_rows(values, rows.ncols())
}

/// One head of the queries, or of a matrix of their shape.
fn columns_of(attention: Attention, values: &[f32], head: usize) -> ArrayView2<'_, f32> {
    let width = attention.head_width;
    matrix(values, attention.heads * width).slice_move(s![.., head * width..(head + 1) * width])
}

fn matrix(values: &[f32], columns: usize) -> ArrayView2<'_, f32> {
    ArrayView2::from_shape((values.len() / columns, columns), values).expect("they are whole rows")
}

fn matrix_mut(values: &mut [f32], columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((values.len() / columns, columns), values)
        .expect("they are whole rows")
}

fn row(matrix: ArrayView2<'_, f32>, index: usize) -> &[f32] {
    matrix.index_axis_move(Axis(0), index).to_slice().expect("it is row-major")
}

fn row_mut<'a>(matrix: &'a mut ArrayViewMut2<'_, f32>, index: usize) -> &'a mut [f32] {
    matrix.row_mut(index).into_slice().expect("it is row-major")
}
