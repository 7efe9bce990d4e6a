//! The order of a pipeline's forward and backward passes on each rank.

use std::ops::Range;

use crate::error::{Result, ensure};

/// One microbatch in one stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Task {
    /// The stage, counted along the model from 0.
    pub stage: usize,
    /// The microbatch, counted from 0 in each step.
    pub microbatch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Forward,
    Backward,
}

impl Pass {
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
        }
    }
}

/// A 1F1B schedule: after some forward passes, each rank takes turns at one forward and one backward.
///
/// Stage s is on rank s mod p. With several stages on a rank the schedule is *interleaved*: it has a
/// smaller bubble, and holds more activations. Any number of microbatches works.
///
/// ```
/// # use devicemesh::pipeline::Schedule;
/// let (plain, interleaved) = (Schedule::new(4, 1, 12)?, Schedule::new(4, 3, 12)?);
/// assert_eq!((plain.bubble(), plain.most_in_flight(0)), (3.0 / 12.0, 4));
/// assert_eq!((interleaved.bubble(), interleaved.most_in_flight(0)), (3.0 / 36.0, 15));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub(super) ranks: usize,
    pub(super) interleave: usize,
    pub(super) microbatches: usize,
}

impl Schedule {
    /// The most stages times microbatches in a step.
    const MAX_TASKS: usize = 1 << 22;

    /// The schedule of p `ranks` that have v stages each (`interleave`), for m `microbatches`.
    pub fn new(ranks: usize, interleave: usize, microbatches: usize) -> Result<Self> {
        let tasks = ranks.saturating_mul(interleave).saturating_mul(microbatches);
        ensure!(
            (1..=Self::MAX_TASKS).contains(&tasks),
            "a pipeline of {ranks} ranks with {interleave} stages each cannot run {microbatches} \
             microbatches: the product of the three must be from 1 to {}",
            Self::MAX_TASKS
        );
        Ok(Self { ranks, interleave, microbatches })
    }

    /// The time that a rank waits, over the time that it computes, if all tasks cost the same:
    /// (p − 1) / (v m), or (p − 1 + (v − 1)(p − m)) / (v m) with fewer microbatches than ranks.
    pub fn bubble(&self) -> f64 {
        let Self { ranks, interleave, microbatches } = *self;
        let idle = ranks - 1 + (interleave - 1) * ranks.saturating_sub(microbatches);
        idle as f64 / self.tasks_of_rank() as f64
    }

    /// The most tasks whose activations `rank` holds at once, which is never more than v m. It is
    /// p − rank without interleaving. With it, it is 2 (p − rank − 1) + (v − 1) g + 1, where g is p if p
    /// divides m, and in general ⌈m / max(1, ⌊m / p⌋)⌉.
    pub fn most_in_flight(&self, rank: usize) -> usize {
        let later = self.ranks.saturating_sub(rank + 1);
        let in_flight = match self.interleave {
            1 => later + 1,
            _ => 2 * later + (self.interleave - 1) * self.round(0).len() + 1,
        };
        in_flight.min(self.tasks_of_rank())
    }

    pub(super) fn stages(&self) -> usize {
        self.ranks * self.interleave
    }

    fn tasks_of_rank(&self) -> usize {
        self.interleave * self.microbatches
    }

    /// Microbatches pass a rank's stages in rounds. A round has at least one microbatch for each
    /// rank, or its first would not be back from the other ranks when its last leaves.
    fn rounds(&self) -> usize {
        (self.microbatches / self.ranks).max(1)
    }

    fn round(&self, index: usize) -> Range<usize> {
        let (size, larger) = (self.microbatches / self.rounds(), self.microbatches % self.rounds());
        let start = |index: usize| index * size + index.min(larger);
        start(index)..start(index + 1)
    }

    /// The tasks of `rank`, in the order in which they make one pass.
    pub(super) fn tasks(&self, rank: usize, pass: Pass) -> impl Iterator<Item = (Pass, Task)> {
        (0..self.rounds()).flat_map(move |round| {
            (0..self.interleave).flat_map(move |turn| {
                let chunk = if pass == Pass::Forward { turn } else { self.interleave - 1 - turn };
                let stage = chunk * self.ranks + rank;
                self.round(round).map(move |microbatch| (pass, Task { stage, microbatch }))
            })
        })
    }

    /// All passes of `rank` in a training step, in order.
    pub(super) fn passes(&self, rank: usize) -> Vec<(Pass, Task)> {
        let mut forwards = self.tasks(rank, Pass::Forward);
        let mut passes = Vec::from_iter(forwards.by_ref().take(self.most_in_flight(rank)));
        for backward in self.tasks(rank, Pass::Backward) {
            passes.push(backward);
            passes.extend(forwards.next());
        }
        passes
    }

    /// The task that takes what `task` gives in a pass, unless the pass ends there.
    pub(super) fn after(&self, pass: Pass, task: Task) -> Option<Task> {
        let stage = match pass {
            Pass::Forward => Some(task.stage + 1).filter(|&stage| stage < self.stages()),
            Pass::Backward => task.stage.checked_sub(1),
        };
        stage.map(|stage| Task { stage, ..task })
    }

    /// The task that gives what `task` takes in a pass, unless the pass starts there.
    pub(super) fn before(&self, pass: Pass, task: Task) -> Option<Task> {
        self.after(if pass == Pass::Forward { Pass::Backward } else { Pass::Forward }, task)
    }

    pub(super) fn rank_of(&self, task: Task) -> usize {
        task.stage % self.ranks
    }
}
