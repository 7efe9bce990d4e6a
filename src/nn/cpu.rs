//! The kernels of `kernels.rs` on the CPU. Their operands have been checked.

use super::sum_tree::{CHUNK, SumTree};
use crate::device::vectorised;

/// The relative error up to which a row of a cross-entropy keeps its plain `f32` result, and so
/// the bits that the first release gave it.
const MAX_SOFTMAX_ERROR: f64 = 1e-4;

fn row(index: u32, width: usize) -> std::ops::Range<usize> {
    let start = index as usize * width;
    start..start + width
}

pub(super) fn fill_rows(y: &mut [u8], row: &[u8]) {
    y.chunks_exact_mut(row.len().max(1)).for_each(|y| y.copy_from_slice(row));
}

/// `width` is in bytes.
pub(super) fn look_up(y: &mut [u8], table: &[u8], ids: &[i32], width: usize) {
    for (y, &id) in y.chunks_exact_mut(width).zip(ids) {
        y.copy_from_slice(&table[row(id.cast_unsigned(), width)]);
    }
}

vectorised! {
    /// `partial` has a row for each of the tree's partial sums.
    pub(super) fn add_to_table(table: &mut [f32], partial: &mut [f32], dy: &[f32], tree: &SumTree, width: usize) {
        for (level, chunks) in tree.levels.iter().enumerate() {
            for chunk in &tree.chunks[chunks.clone()] {
                let target = row(chunk.target, width);
                let (earlier_sums, sum) = if chunk.is_partial != 0 {
                    let (earlier_sums, sum) = partial[..target.end].split_at_mut(target.start);
                    sum.fill(0.0);
                    (&*earlier_sums, sum)
                } else {
                    (&*partial, &mut table[target])
                };
                let terms = if level == 0 { dy } else { earlier_sums };
                for &index in &tree.order[chunk.first as usize..][..chunk.count as usize] {
                    sum.iter_mut().zip(&terms[row(index, width)]).for_each(|(sum, term)| *sum += term);
                }
            }
        }
    }

    /// Adds the rows of `x` to `sums` if they make one chunk. If they make more, it sets a row of `sums` for each.
    pub(super) fn add_rows(sums: &mut [f32], x: &[f32], columns: usize) {
        for (sum, chunk) in sums.chunks_exact_mut(columns).zip(x.chunks(CHUNK * columns)) {
            if x.len() > CHUNK * columns {
                sum.fill(0.0);
            }
            for x in chunk.chunks_exact(columns) {
                sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += x);
            }
        }
    }
}

pub(super) fn squared_error(
    row_losses: &mut [f32],
    dy: &mut [f32],
    y: &[f32],
    target: &[f32],
    columns: usize,
) {
    let weight = 1.0 / y.len() as f32;
    let rows = dy.chunks_exact_mut(columns).zip(y.chunks_exact(columns));
    for ((row_loss, (dy, y)), target) in
        row_losses.iter_mut().zip(rows).zip(target.chunks_exact(columns))
    {
        let mut sum = 0.0;
        for ((dy, y), target) in dy.iter_mut().zip(y).zip(target) {
            sum += f64::from((y - target) * (y - target));
            *dy = 2.0 * (y - target) * weight;
        }
        *row_loss = (sum * f64::from(weight)) as f32;
    }
}

pub(super) fn cross_entropy(
    row_losses: &mut [f32],
    dy: &mut [f32],
    scores: &[f32],
    targets: &[i32],
    columns: usize,
) {
    let weight = 1.0 / row_losses.len() as f32;
    let rows = dy.chunks_exact_mut(columns).zip(scores.chunks_exact(columns));
    for ((row_loss, (dy, scores)), &target) in row_losses.iter_mut().zip(rows).zip(targets) {
        let target = target.cast_unsigned() as usize;
        // The highest score is subtracted from all, so that no exponential overflows.
        let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        dy.iter_mut().zip(scores).for_each(|(dy, score)| *dy = libm::expf(score - highest));
        let gap = highest - scores[target];
        // When the target's term is near 1, the loss and its gradient lie in the other terms, and an f32 sum
        // rounds them away. So those terms are also summed on their own, in f64.
        let (mut sum, mut others) = (0.0f32, 0.0f64);
        for (column, &term) in dy.iter().enumerate() {
            sum += term;
            others += if column == target { 0.0 } else { f64::from(term) };
        }
        let own = f64::from(dy[target]);
        let error = (f64::from(sum) - (own + others)).abs() + f64::from(f32::EPSILON);
        if error <= MAX_SOFTMAX_ERROR * others {
            dy.iter_mut().for_each(|dy| *dy *= weight / sum);
            dy[target] -= weight;
            *row_loss = (libm::logf(sum) + gap) * weight;
        } else {
            let factor = f64::from(weight) / (own + others);
            dy.iter_mut().for_each(|dy| *dy *= factor as f32);
            dy[target] = (-others * factor) as f32;
            *row_loss = (libm::log1p((own - 1.0) + others) as f32 + gap) * weight;
        }
    }
}
