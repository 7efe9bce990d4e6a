//! A list of ranks as it travels. The lists that meshes make take a few bytes at any size.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, error};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RankList(Vec<Run>);

/// Evenly spaced ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Run {
    first: usize,
    stride: isize,
    len: usize,
}

impl RankList {
    pub fn of(ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut runs = Vec::<Run>::new();
        for rank in ranks {
            match runs.last_mut() {
                Some(run) if run.len == 1 => {
                    *run = Run { stride: rank as isize - run.first as isize, len: 2, ..*run };
                }
                Some(run) if run.rank(run.len) == Some(rank) => run.len += 1,
                _ => runs.push(Run { first: rank, stride: 0, len: 1 }),
            }
        }
        Self(runs)
    }

    /// The ranks, or `None` if they are not those of a job of this size.
    pub fn expand(&self, job_size: usize) -> Option<Vec<usize>> {
        let ranks = self.0.iter().flat_map(|run| (0..run.len).map(|index| run.rank(index)));
        let ranks = ranks.take(job_size + 1).map(|rank| rank.filter(|&rank| rank < job_size));
        ranks.collect::<Option<Vec<_>>>().filter(|ranks| ranks.len() <= job_size)
    }

    /// As [`expand`](Self::expand), with an error that names the rank that sent the list.
    pub fn expand_from(&self, sender: usize, job_size: usize) -> Result<Vec<usize>> {
        self.expand(job_size).ok_or_else(|| unreadable(sender))
    }
}

pub(super) fn unreadable(rank: usize) -> Error {
    error!(
        Mismatch,
        "rank {rank} sent a list of ranks that makes no sense; do all run one program?"
    )
}

impl Run {
    fn rank(self, index: usize) -> Option<usize> {
        self.first.checked_add_signed(self.stride.checked_mul(index as isize)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_list_comes_back_and_a_mesh_s_is_one_run() {
        let shuffled = (0..200).map(|index| crate::hash::random(1, index) as usize % 999);
        for (ranks, is_one_run) in [
            (Vec::from_iter(0..999), true),
            ((3..999).step_by(8).collect(), true),
            ((0..999).rev().collect(), true),
            (vec![7], true),
            (shuffled.collect(), false),
        ] {
            let list = RankList::of(ranks.iter().copied());
            assert_eq!((list.0.len() == 1, list.expand(999)), (is_one_run, Some(ranks)));
        }
    }

    #[test]
    fn a_list_that_does_not_fit_the_job_is_refused() {
        assert_eq!(RankList::of([0, 4]).expand(4), None);
        assert_eq!(RankList(vec![Run { first: 1, stride: 0, len: usize::MAX }]).expand(4), None);
        assert_eq!(RankList(vec![Run { first: 1, stride: -2, len: 2 }]).expand(4), None);
    }
}
