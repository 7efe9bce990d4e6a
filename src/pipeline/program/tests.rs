//! Runs every small schedule on a model of NCCL, which knows nothing of how the programs were made.

use std::collections::{HashMap, HashSet, VecDeque};

use super::*;

fn all_schedules() -> impl Iterator<Item = Schedule> {
    let sizes = |most| 1..=most;
    sizes(8).flat_map(move |ranks| {
        sizes(8).flat_map(move |interleave| {
            sizes(19)
                .map(move |microbatches| Schedule::new(ranks, interleave, microbatches).unwrap())
        })
    })
}

fn programs(schedule: &Schedule, purpose: Purpose) -> Vec<Vec<Action>> {
    (0..schedule.ranks).map(|rank| program(schedule, purpose, rank)).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Transfers {
    /// They run in order on a stream of their own.
    Overlap,
    /// The rank does nothing else until each has ended.
    Block,
}

#[derive(Default)]
struct Rank {
    done: usize,
    clock: usize,
    /// The transfers that have been started, with the time of that.
    stream: VecDeque<(Action, usize)>,
    stream_clock: usize,
}

/// When the last pass ends, or `None` if the ranks hang. Nothing is buffered: a transfer ends when
/// the send and its receive are both first on their streams.
fn run(schedule: &Schedule, programs: &[Vec<Action>], transfers: Transfers) -> Option<usize> {
    let mut ranks = Vec::from_iter(programs.iter().map(|_| Rank::default()));
    // When each task's input was made, and on which rank it is.
    let mut inputs = HashMap::new();
    let mut forwarded = HashSet::new();
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for me in 0..ranks.len() {
            let rank = &mut ranks[me];
            while let Some(&action) = programs[me].get(rank.done) {
                if transfers == Transfers::Block && !rank.stream.is_empty() {
                    break;
                }
                if let Action::Compute(pass, task) = action {
                    let ready = match schedule.before(pass, task) {
                        Some(_) => inputs.get(&(pass, task, me)).copied(),
                        None => Some(0),
                    };
                    let Some(ready) = ready else { break };
                    assert_eq!(forwarded.insert(task), pass == Pass::Forward);
                    rank.clock = rank.clock.max(ready) + duration(pass);
                    inputs
                        .extend(schedule.after(pass, task).map(|to| ((pass, to, me), rank.clock)));
                } else {
                    rank.stream.push_back((action, rank.clock));
                }
                (rank.done, moved) = (rank.done + 1, true);
            }
            let Some(&(Action::Send(pass, task), sent)) = rank.stream.front() else { continue };
            assert!(inputs.contains_key(&(pass, task, me)), "a send before its data");
            let peer = schedule.rank_of(task);
            let Some(&(Action::Receive(its_pass, its_task), asked)) = ranks[peer].stream.front()
            else {
                continue;
            };
            if schedule.before(its_pass, its_task).map(|from| schedule.rank_of(from)) == Some(me) {
                assert_eq!((its_pass, its_task), (pass, task), "a receive got another task's data");
                let time =
                    sent.max(asked).max(ranks[me].stream_clock).max(ranks[peer].stream_clock);
                for rank in [me, peer] {
                    ranks[rank].stream.pop_front();
                    ranks[rank].stream_clock = time;
                }
                inputs.insert((pass, task, peer), time);
                moved = true;
            }
        }
    }
    let mut ends = ranks.iter().zip(programs);
    ends.all(|(rank, program)| rank.done == program.len() && rank.stream.is_empty())
        .then(|| ranks.iter().map(|rank| rank.clock).max().unwrap())
}

#[test]
fn no_schedule_hangs_and_each_has_the_bubble_and_the_activations_of_its_formulas() {
    for schedule in all_schedules() {
        let tasks = schedule.interleave * schedule.microbatches;
        let training = programs(&schedule, Purpose::Training);
        for programs in [&training, &programs(&schedule, Purpose::Inference)] {
            assert!(run(&schedule, programs, Transfers::Block).is_some(), "{schedule:?}");
        }
        let (time, work) = (run(&schedule, &training, Transfers::Overlap).unwrap(), 3 * tasks);
        let bubble = (time - work) as f64 / work as f64;
        assert!((bubble - schedule.bubble()).abs() < 1e-12, "{schedule:?}: {bubble}");
        for (rank, program) in training.iter().enumerate() {
            let (mut forwards, mut backwards, mut most) = (0, 0, 0);
            for action in program {
                forwards += usize::from(matches!(action, Action::Compute(Pass::Forward, _)));
                backwards += usize::from(matches!(action, Action::Compute(Pass::Backward, _)));
                most = most.max(forwards - backwards);
            }
            assert_eq!((forwards, backwards), (tasks, tasks), "{schedule:?}");
            assert_eq!(most, schedule.most_in_flight(rank), "{schedule:?}");
        }
    }
}

#[test]
fn the_model_of_nccl_hangs_if_each_rank_receives_only_when_it_needs_the_data() {
    let schedule = Schedule::new(2, 1, 4).unwrap();
    let naive = |rank| {
        let actions = schedule.passes(rank).into_iter().flat_map(|(pass, task)| {
            let receive = schedule.before(pass, task).map(|_| Action::Receive(pass, task));
            let send = schedule.after(pass, task).map(|to| Action::Send(pass, to));
            [receive, Some(Action::Compute(pass, task)), send]
        });
        actions.flatten().collect()
    };
    assert_eq!(run(&schedule, &[naive(0), naive(1)], Transfers::Overlap), None);
}
