//! Keeps one replica of an elastic job running.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use super::Job;
use super::attempt::{Attempt, DrawnToken};
use super::event::Event;
use super::monitor::{Monitor, Outcome};
use super::stop::Stop;
use super::worker_group::{ReplicaPlace, WorkerGroup};
use crate::clock::Deadline;
use crate::error::{Error, Result};
use crate::quorum::news::Herald;
use crate::quorum::{Coordinator, Stage};
use crate::world::{self, store::Notice};

/// How often in a row a replica is started again without making a step, unless the job says otherwise.
const RESTARTS: usize = 8;
/// The first restart comes at once. The pause before the second is this, and it doubles up to the longest.
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// What the replicas of one launcher share.
pub(super) struct Run {
    /// The coordinator's address.
    pub address: String,
    pub token: DrawnToken,
    /// `None` if it is in another process.
    pub coordinator: Option<Coordinator>,
    pub has_finished: AtomicBool,
    pub herald: Arc<Herald>,
}

pub(super) struct Keeper<'a> {
    pub job: &'a Job,
    pub run: &'a Run,
    /// The replica's place on this host.
    pub index: usize,
    pub sender: Sender<Event>,
    pub events: Receiver<Event>,
}

/// How a replica's last start ended.
#[derive(Default)]
pub(super) struct Fate {
    /// A reason to end all replicas.
    pub stop: Option<Stop>,
    pub failure: Option<Failure>,
    pub warning: Option<Error>,
}

pub(super) struct Failure {
    pub cause: Error,
    pub time: Instant,
    /// Whether the replica had made steps since its start.
    pub took_part: bool,
    pub is_after_run: bool,
}

impl Run {
    pub fn has_finished(&self) -> bool {
        self.has_finished.load(Ordering::Relaxed) || self.stage() == Some(Stage::Finished)
    }

    pub fn stage(&self) -> Option<Stage> {
        self.coordinator.as_ref().map(Coordinator::stage)
    }

    fn is_over(&self) -> bool {
        self.has_finished() || self.stage() == Some(Stage::Lost)
    }
}

impl Keeper<'_> {
    pub fn run(self) -> Fate {
        let mut fate = Fate::default();
        if let Err(cause) = self.keep(&mut fate) {
            fate.stop = Some(Stop::CannotGoOn(cause));
        }
        fate
    }

    fn keep(&self, fate: &mut Fate) -> Result<()> {
        let (job, run) = (self.job, self.run);
        let limit = job.max_restarts.unwrap_or(RESTARTS);
        let first = job.node_rank.unwrap_or(0) * job.replicas.unwrap_or(1)
            + usize::from(world::replica_number()?);
        let number = first + self.index;
        let (mut in_a_row, mut has_ever_taken_part) = (0, false);
        for restarts in 0.. {
            let Outcome { stop, cause, warning, notices, was_killed } =
                self.start(number, restarts, has_ever_taken_part)?;
            let [took_part, is_after_run, run_failed] =
                [Notice::TookPart, Notice::Finished, Notice::RunFailed]
                    .map(|notice| notices.contains(&notice));
            let failure = cause.clone().map(|cause| Failure {
                cause,
                time: Instant::now(),
                took_part,
                is_after_run,
            });
            // A restarted replica that only learns of the run's end keeps its earlier failure, which names the cause.
            let earlier = fate.failure.take().filter(|_| run_failed && !took_part);
            *fate = Fate { stop, failure: earlier.or(failure), warning };
            run.has_finished.fetch_or(is_after_run, Ordering::Relaxed);
            let (Some(cause), None, false) = (cause, &fate.stop, run_failed || run.is_over())
            else {
                break;
            };
            has_ever_taken_part |= took_part;
            in_a_row = if took_part { 1 } else { in_a_row + 1 };
            // A program that fails before its first step, as on a bad flag, would do so again.
            let is_hopeless =
                !was_killed && !has_ever_taken_part && run.stage() != Some(Stage::Training);
            if is_hopeless && run.stage() == Some(Stage::Starting) {
                return Err(cause);
            }
            if is_hopeless || in_a_row > limit {
                // A launcher's only replica leaves its cause as the launcher's error.
                if job.replicas > Some(1) || run.coordinator.is_some() {
                    let when = if is_hopeless {
                        "before its first step".into()
                    } else {
                        format!("after {limit} restarts in a row")
                    };
                    run.herald.tell(&format!("replica {number} is given up {when}: {cause}"));
                }
                break;
            }
            let pause = in_a_row
                .checked_sub(2)
                .map_or(Duration::ZERO, |n| (PAUSE * (1 << n.min(16))).min(LONGEST_PAUSE));
            let when = if pause.is_zero() { String::new() } else { format!(" in {pause:?}") };
            run.herald.tell(&format!("replica {number} starts again{when}: {cause}"));
            fate.stop = self.pause(pause);
            if fate.stop.is_some() || run.is_over() {
                fate.failure.take_if(|_| fate.stop.is_some());
                break;
            }
        }
        Ok(())
    }

    fn start(&self, number: usize, restarts: usize, rejoins: bool) -> Result<Outcome> {
        let (job, ranks) = (self.job, self.job.ranks / self.job.replicas.unwrap_or(1));
        let attempt =
            Attempt { token: self.run.token.clone(), ..Attempt::on_one_host(ranks, restarts)? };
        let place = ReplicaPlace {
            number,
            locals: self.index * ranks..(self.index + 1) * ranks,
            coordinator: &self.run.address,
            rejoins,
        };
        let workers = WorkerGroup::start(&attempt, job, Some(&place), &self.sender)?;
        Ok(Monitor::new(workers, None, job.shutdown_timeout).run(&self.events))
    }

    /// Waits before a restart. The wait ends early if the job is stopped or the run is over.
    fn pause(&self, pause: Duration) -> Option<Stop> {
        let deadline = Deadline::after(pause);
        while !deadline.has_passed() && !self.run.is_over() {
            if let Ok(Event::Stop(stop)) = self.events.recv_timeout(deadline.nap()) {
                return Some(stop);
            }
        }
        None
    }
}
