//! A rank's program for one run: its passes, with the sends and receives between them.
//!
//! NCCL runs a communicator's calls in order, and a send ends only once its receive runs. Two ranks
//! that order their transfers differently therefore hang. So all ranks put all passes and transfers
//! of the pipeline into one order, by simulating the schedule, and each rank's program is its part of
//! that order. The earliest unfinished action can then always run, whatever the real times are.

use super::schedule::{Pass, Schedule, Task};

/// Whether a run has backward passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Training,
    Inference,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Compute(Pass, Task),
    /// Start to send the input of another rank's task.
    Send(Pass, Task),
    /// Start to receive the input of this rank's task.
    Receive(Pass, Task),
}

/// In the simulation, a backward pass takes twice as long as a forward pass.
fn duration(pass: Pass) -> usize {
    match pass {
        Pass::Forward => 1,
        Pass::Backward => 2,
    }
}

/// When each pass starts, if it runs as soon as its rank is free and its input is made.
struct Starts {
    microbatches: usize,
    times: Vec<[Option<usize>; 2]>,
}

impl Starts {
    fn simulate(schedule: &Schedule, passes: &[Vec<(Pass, Task)>]) -> Self {
        let microbatches = schedule.microbatches;
        let mut starts =
            Self { microbatches, times: vec![[None; 2]; schedule.stages() * microbatches] };
        let mut ranks = Vec::from_iter(passes.iter().map(|passes| (passes.iter().peekable(), 0)));
        // The ranks that may be able to go on.
        let mut woken = Vec::from_iter(0..ranks.len());
        while let Some(rank) = woken.pop() {
            let (passes, free) = &mut ranks[rank];
            while let Some(&&(pass, task)) = passes.peek() {
                let input =
                    schedule.before(pass, task).map_or(Some(0), |task| starts.end(pass, task));
                let Some(start) = input.map(|made| made.max(*free)) else { break };
                starts.times[task.stage * microbatches + task.microbatch][pass as usize] =
                    Some(start);
                *free = start + duration(pass);
                woken.extend(schedule.after(pass, task).map(|task| schedule.rank_of(task)));
                passes.next();
            }
        }
        starts
    }

    fn start(&self, pass: Pass, task: Task) -> Option<usize> {
        self.times[task.stage * self.microbatches + task.microbatch][pass as usize]
    }

    fn end(&self, pass: Pass, task: Task) -> Option<usize> {
        self.start(pass, task).map(|start| start + duration(pass))
    }
}

/// Where an action stands in the order of the whole pipeline.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// When a pass starts, or when a transfer's data is made.
    time: Option<usize>,
    /// Transfers come first, since they run beside the pass that follows.
    is_compute: bool,
    /// When a transfer's data is needed.
    due: Option<usize>,
    /// Even ranks send before odd ones, so that no transfer waits for a chain of others.
    sender: (usize, usize),
}

pub(super) fn program(schedule: &Schedule, purpose: Purpose, rank: usize) -> Vec<Action> {
    let passes = Vec::from_iter((0..schedule.ranks).map(|rank| match purpose {
        Purpose::Training => schedule.passes(rank),
        Purpose::Inference => schedule.tasks(rank, Pass::Forward).collect(),
    }));
    let starts = Starts::simulate(schedule, &passes);
    let transfer = |pass, from: Task, to: Task| Position {
        time: starts.end(pass, from),
        is_compute: false,
        due: starts.start(pass, to),
        sender: (schedule.rank_of(from) % 2, schedule.rank_of(from)),
    };
    let elsewhere = |task: &Task| schedule.rank_of(*task) != rank;
    let mut actions = Vec::new();
    for &(pass, task) in &passes[rank] {
        let time = starts.start(pass, task);
        let position = Position { time, is_compute: true, due: None, sender: (0, 0) };
        actions.push((position, Action::Compute(pass, task)));
        if let Some(from) = schedule.before(pass, task).filter(elsewhere) {
            actions.push((transfer(pass, from, task), Action::Receive(pass, task)));
        }
        if let Some(to) = schedule.after(pass, task).filter(elsewhere) {
            actions.push((transfer(pass, task, to), Action::Send(pass, to)));
        }
    }
    actions.sort_by(|(a, _), (b, _)| a.cmp(b));
    actions.into_iter().map(|(_, action)| action).collect()
}

#[cfg(test)]
mod tests;
