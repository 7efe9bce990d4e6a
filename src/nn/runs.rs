//! How the rows of an embedding's gradient are summed: as a tree, in an order that the tokens fix.
//!
//! The host has the tokens, so it sorts the rows by token and cuts each token's rows into *runs*. A token's
//! only run is added to the table. Several runs each leave a partial sum, and those make the runs of the
//! next *level*. So rounding errors stay small however frequent a token is. On a GPU no two threads write one
//! place, and a frequent token is shared among many.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, ensure};

/// The most rows in a run, as the kernels' `RUN` has it.
pub(super) const RUN: usize = 32;

/// Rows that are added up in turn.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    /// Where its rows are listed in [`Plan::order`].
    pub first: u32,
    pub count: u32,
    /// The row of the table that it is added to, or the partial sum that it sets.
    pub target: u32,
    pub is_partial: u32,
}

#[derive(Default)]
pub(super) struct Plan {
    /// Rows of the gradient for the first level, and partial sums for the others.
    pub order: Vec<u32>,
    /// There are no more of them than tokens.
    pub runs: Vec<Run>,
    /// The runs of each launch.
    pub levels: Vec<Range<usize>>,
}

impl Plan {
    pub fn new(tokens: &[u32]) -> Result<Self> {
        let count = tokens.len();
        ensure!(i32::try_from(count).is_ok(), "{count} tokens are too many for one backward");
        let mut rows = Vec::from_iter(tokens.iter().copied().zip(0..));
        rows.sort_unstable();
        let (mut plan, mut partial_sums) = (Self::default(), 0);
        while !rows.is_empty() {
            let (first_run, mut next_rows) = (plan.runs.len(), Vec::new());
            for of_token in rows.chunk_by(|a, b| a.0 == b.0) {
                let (token, is_partial) = (of_token[0].0, of_token.len() > RUN);
                for run in of_token.chunks(RUN) {
                    plan.runs.push(Run {
                        first: plan.order.len() as u32,
                        count: run.len() as u32,
                        target: if is_partial { partial_sums } else { token },
                        is_partial: is_partial.into(),
                    });
                    plan.order.extend(run.iter().map(|&(_, row)| row));
                    if is_partial {
                        next_rows.push((token, partial_sums));
                        partial_sums += 1;
                    }
                }
            }
            plan.levels.push(first_run..plan.runs.len());
            rows = next_rows;
        }
        Ok(plan)
    }

    /// A bound on the partial sums of all levels. The worst case is `RUN + 1` of each token, which leave two.
    pub fn most_partial_sums(tokens: usize) -> usize {
        2 * tokens / RUN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_keeps_to_its_bounds_however_often_a_token_comes() {
        for count in (0..1100).chain([RUN.pow(3), RUN.pow(3) + 1]) {
            let Plan { order, runs, .. } = Plan::new(&vec![7; count]).unwrap();
            let partial = runs.iter().filter(|run| run.is_partial == 1).count();
            assert!(partial <= Plan::most_partial_sums(count) && runs.len() <= count, "{count}");
            assert_eq!((order.len(), runs.len() - partial), (count + partial, count.min(1)));
        }
    }
}
