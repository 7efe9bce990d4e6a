//! The cross-entropy of rows of scores, of which each rank may have a part. The CUDA twins are in `token_loss.cu`.
//!
//! A first kernel sums up each row of a part in three numbers. Ranks exchange only those, and a second kernel makes
//! the losses and the scores' gradient from them.

#[cfg(feature = "cuda")]
use super::cuda;
use super::{Matrix, math};
use crate::comm::{Call, Group, Kind};
use crate::device::{DType, View, ViewMut, on_gpu, threads, vectorised};
use crate::error::Result;

/// The highest score; the sum of `exp(score - highest)` over all but the target; and the target's score, or 0 if
/// the part does not have it.
type Summary = [f32; 3];

/// What the kernels need beside the scores.
#[derive(Clone, Copy)]
pub(super) struct ScoredRows<'a> {
    pub targets: View<'a>,
    pub weights: Option<View<'a>>,
    pub z_loss: f32,
    /// The token of this rank's first score.
    pub first: usize,
    /// The ranks that have the parts.
    pub group: Option<&'a Group>,
}

/// Writes each row's loss, and replaces its scores with their gradient.
pub(super) fn token_losses(
    losses: ViewMut<'_>,
    scores: &mut Matrix,
    rows: ScoredRows<'_>,
) -> Result<()> {
    let (count, (part, parts)) = (scores.shape()[0], rows.part());
    let mut summaries = Matrix::blank(scores.device(), DType::F32, [parts * count, 3])?;
    summarize(summaries.rows_mut(part * count..(part + 1) * count)?, scores, rows)?;
    if let Some(group) = rows.group {
        group.run(Call::in_place(Kind::AllGather, summaries.view_mut()).of_unit("(scores)"))?;
    }
    finish(losses, scores, summaries.view(), rows)
}

impl ScoredRows<'_> {
    /// Which part is this rank's, and how many there are.
    fn part(&self) -> (usize, usize) {
        self.group.map_or((0, 1), |group| (group.rank(), group.size()))
    }

    /// Where a target is among this rank's scores. It is past their end if another rank has it.
    fn column(&self, target: i32) -> usize {
        (target.cast_unsigned() as usize).wrapping_sub(self.first)
    }
}

/// Leaves `exp(score - highest)` in place of each score.
fn summarize(summaries: ViewMut<'_>, scores: &mut Matrix, rows: ScoredRows<'_>) -> Result<()> {
    on_gpu!(rows.targets, stream => cuda::summarize_scores(stream, summaries, scores, rows));
    let (targets, [_, columns]) = (rows.targets.as_slice::<i32>()?, scores.shape());
    let outputs = [summaries.into_slice()?, scores.view_mut().into_slice()?];
    threads::by_rows(targets.len(), outputs, [], |first, [summaries, scores], []| {
        let summaries = summaries.as_chunks_mut().0.iter_mut().zip(&targets[first..]);
        for ((summary, &target), scores) in summaries.zip(scores.chunks_exact_mut(columns)) {
            *summary = summarize_row(scores, rows.column(target));
        }
    });
    Ok(())
}

fn finish(
    losses: ViewMut<'_>,
    scores: &mut Matrix,
    summaries: View<'_>,
    rows: ScoredRows<'_>,
) -> Result<()> {
    on_gpu!(summaries, stream => cuda::token_losses(stream, losses, scores, (summaries, rows.part().1), rows));
    let (targets, weights) =
        (rows.targets.as_slice::<i32>()?, rows.weights.map(View::as_slice::<f32>).transpose()?);
    let (summaries, [count, columns]) =
        (summaries.as_slice::<f32>()?.as_chunks::<3>().0, scores.shape());
    let outputs = [losses.into_slice()?, scores.view_mut().into_slice()?];
    let (z_loss, own_part) = (f64::from(rows.z_loss), rows.part().0);
    threads::by_rows(count, outputs, [], |first, [losses, terms], []| {
        for ((row, loss), terms) in (first..).zip(losses).zip(terms.chunks_exact_mut(columns)) {
            let part = |part: usize| summaries[part * count + row].map(f64::from);
            let parts = || (0..summaries.len() / count).map(part);
            let highest = parts().map(|[highest, ..]| highest).fold(f64::MIN, f64::max);
            let others: f64 =
                parts().map(|[its_highest, sum, _]| sum * libm::exp(its_highest - highest)).sum();
            let gap = highest - parts().map(|[.., score]| score).sum::<f64>();

            let own = libm::exp(-gap);
            let log_total = libm::log1p((own - 1.0) + others);
            let log_sum = log_total + highest;
            let factor = f64::from(weights.map_or(1.0, |weights| weights[row])) / (own + others);
            let to_highest = libm::exp(part(own_part)[0] - highest);
            scale(terms, ((1.0 + 2.0 * z_loss * log_sum) * factor * to_highest) as f32);
            if let Some(target) = terms.get_mut(rows.column(targets[row])) {
                *target = ((2.0 * z_loss * log_sum * own - others) * factor) as f32;
            }
            *loss = (log_total + gap + z_loss * log_sum * log_sum) as f32;
        }
    });
    Ok(())
}

vectorised! {
    fn summarize_row(scores: &mut [f32], target: usize) -> Summary {
        // The highest score is subtracted from all, so that no exponential overflows. It is finite even if
        // all scores of a part are masked.
        let (highest, mut others) = (math::highest(scores).max(f32::MIN), 0.0);
        // The target's term stays out of the sum, where it would round the other terms away.
        let score = scores.get_mut(target).map_or(0.0, |score| std::mem::replace(score, f32::NEG_INFINITY));
        for piece in scores.chunks_mut(256) {
            for score in &mut *piece {
                *score = math::exp_of_small(*score - highest);
            }
            others += f64::from(math::sum([piece], |[term]| term));
        }
        [highest, others as f32, score]
    }
}

vectorised! {
    fn scale(terms: &mut [f32], factor: f32) {
        terms.iter_mut().for_each(|term| *term *= factor);
    }
}
