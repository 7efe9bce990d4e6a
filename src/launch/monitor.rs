//! Watches this host's ranks for one attempt, until no process is left and all output is written.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use rustix::process::Signal;

use super::cause::{self, FirstSign};
use super::cluster::{Cluster, FromRendezvous, ToRendezvous};
use super::end::End;
use super::event::Event;
use super::exit::PREEMPTED;
use super::signals;
use super::stop::Stop;
use super::worker_group::WorkerGroup;
use crate::clock::Deadline;
use crate::error::error;
use crate::world::store::{Notice, SAVES_ON_SIGTERM};
use crate::{Error, ErrorKind, world};

/// How long ranks have to end by themselves, after a failure or a signal.
pub(super) const GRACE: Duration = Duration::from_secs(5);
/// How long a job that was told to stop waits for a reader of its output that takes nothing.
const SLOW_READER: Duration = Duration::from_secs(1);

/// How an attempt ended. If it has a cause and no stop, a restart may help.
pub(super) struct Outcome {
    pub stop: Option<Stop>,
    pub cause: Option<Error>,
    pub warning: Option<Error>,
    /// What a replica has said of its elastic run.
    pub notices: Vec<Notice>,
    /// Whether a signal from elsewhere has ended a rank.
    pub was_killed: bool,
}

pub(super) struct Monitor<'a> {
    workers: WorkerGroup,
    cluster: Option<&'a Cluster>,
    /// The time for ranks to end after a signal, if the user has chosen it.
    shutdown_timeout: Option<Duration>,
    running: usize,
    /// How each rank ended, except for those that the launcher ended itself.
    ends: HashMap<usize, End>,
    phase: Phase,
    /// Whether the ranks were given time to save.
    saving: bool,
    /// What the ranks said, if they ended because they were pre-empted.
    unfinished: Option<Error>,
    /// The signals that the ranks have been sent, to have them stop.
    passed_on: Vec<Signal>,
    failure: Option<FirstSign>,
    stop: Option<Stop>,
    /// Whether this very launcher has had a Ctrl-C.
    interrupted: bool,
    output_done: bool,
}

enum Phase {
    Running,
    Grace(Deadline),
    Killed,
}

impl<'a> Monitor<'a> {
    pub fn new(
        workers: WorkerGroup,
        cluster: Option<&'a Cluster>,
        shutdown_timeout: Option<Duration>,
    ) -> Self {
        Self {
            running: workers.ranks.len(),
            workers,
            cluster,
            shutdown_timeout,
            ends: HashMap::new(),
            phase: Phase::Running,
            saving: false,
            unfinished: None,
            passed_on: Vec::new(),
            interrupted: false,
            failure: None,
            stop: None,
            output_done: false,
        }
    }

    pub fn run(mut self, events: &Receiver<Event>) -> Outcome {
        let size = self.running;
        while self.running > 0 {
            let event = match &self.phase {
                Phase::Grace(deadline) => deadline.receive(events).ok(),
                Phase::Running | Phase::Killed => events.recv().ok(),
            };
            match event {
                Some(event) => self.handle(event),
                None => self.kill(),
            }
        }
        // Dropping a rank kills the children that it left running.
        self.workers.ranks.clear();

        let abandoned = self.finish_output(events);
        // Ranks that all exit with 0 have dealt with whatever they reported.
        let recovered = self.ends.values().filter(|&&end| end == End::SUCCESS).count() == size;
        let failure = if recovered { None } else { self.failure.take() };
        let cause = failure.map(|failure| failure.explain(&self.workers.store, &self.ends));
        Outcome {
            cause: cause.or_else(|| self.failed_save()).or_else(|| self.unfinished_run()),
            warning: cause::notice(&self.workers.store, Notice::Warning).or(abandoned),
            notices: Vec::from_iter(
                [Notice::TookPart, Notice::Finished, Notice::RunFailed]
                    .into_iter()
                    .filter(|&it| self.has(it)),
            ),
            was_killed: self.ends.values().any(|end| matches!(end, End::Signal(_))),
            stop: self.stop,
        }
    }

    /// Waits for our reader. A job that was told to stop gives up on one that has paused, and returns a warning.
    fn finish_output(&mut self, events: &Receiver<Event>) -> Option<Error> {
        self.workers.relay.wind_down();
        while !self.output_done {
            let before = self.workers.relay.unread();
            let patience = if self.stop.is_some() { SLOW_READER } else { Duration::MAX };
            match (events.recv_timeout(patience), self.workers.relay.unread()) {
                (Ok(event), _) => self.handle(event),
                (Err(_), unread) if unread < before => {}
                (Err(_), 0) => break,
                (Err(_), _) => {
                    return Some(error!(
                        System,
                        "the end of the ranks' output was dropped, as nobody read it"
                    ));
                }
            }
        }
        None
    }

    fn handle(&mut self, event: Event) {
        match event.normalized() {
            Event::Ended { rank, end } => self.rank_ended(rank, end),
            // The store is asked, because the event may be left over from the last attempt.
            Event::Reported => {
                if let Some(failure) = FirstSign::reported(&self.workers.store) {
                    self.fail(failure);
                }
            }
            Event::Rendezvous(FromRendezvous::FirstFailure(cause)) => {
                self.fail(FirstSign::Reported(cause))
            }
            Event::RunFinished if !self.has(Notice::Finished) => self.kill(),
            Event::Rendezvous(_) | Event::ReplicaEnded(_) | Event::RunFinished => {}
            Event::SignalRanks(signal, _receipt) => self.signal_all(signal),
            Event::Stop(stop) => self.stop(stop),
            Event::Suspend => {
                self.signal_all(Signal::STOP);
                signals::suspend();
                self.signal_all(Signal::CONT);
            }
            Event::OutputDone => self.output_done = true,
        }
    }

    fn rank_ended(&mut self, rank: usize, end: End) {
        self.running -= 1;
        if self.stop.is_some() && !self.saving || matches!(self.phase, Phase::Killed) {
            return;
        }
        if end == End::Status(PREEMPTED.into())
            && let Some(unfinished) = cause::notice(&self.workers.store, Notice::Unfinished)
        {
            self.unfinished = Some(unfinished);
            return;
        }
        self.ends.insert(rank, end);
        if end != End::SUCCESS {
            let host = self.cluster.map(|_| world::host_name());
            self.fail(FirstSign::reported(&self.workers.store).unwrap_or(FirstSign::Ended {
                rank,
                end,
                host,
            }));
        }
    }

    /// Notes a failure, unless a failure or a stop has come before.
    fn fail(&mut self, failure: FirstSign) {
        if matches!(self.phase, Phase::Running) {
            if let Some(cluster) = self.cluster {
                cluster.tell(ToRendezvous::FirstFailure(
                    failure.clone().explain(&self.workers.store, &self.ends),
                ));
            }
            self.failure = Some(failure);
            self.begin_grace(GRACE);
        }
    }

    fn stop(&mut self, stop: Stop) {
        if let Some(cluster) = self.cluster {
            cluster.announce(&stop);
        }
        self.workers.relay.stop_holding_up();
        let is_ctrl_c = matches!(stop, Stop::Signal(Signal::INT, None));
        let stopping = self.stop.is_some();
        match stop {
            // This is our own stop coming back, or another launcher that has finished stopping.
            Stop::Signal(_, Some(_)) | Stop::Elsewhere(_) if stopping => {}
            // The signal that stops a job often ends the reader of its output too.
            _ if stopping && stop.is_loss_of_output() => {}
            // A second Ctrl-C kills the ranks at once.
            _ if is_ctrl_c && self.interrupted => self.kill(),
            Stop::Signal(signal, _) => self.pass_on(signal),
            Stop::ReaderLeft | Stop::OutputFailed(_) | Stop::OutputLostElsewhere(_) => {
                self.pass_on(Signal::TERM)
            }
            Stop::Elsewhere(_) => self.begin_grace(GRACE),
            Stop::CannotGoOn(_) => self.kill(),
        }
        self.interrupted |= is_ctrl_c;
        // A reader's end can be noticed before the signal that caused it.
        let explains = |first: &Stop| first.is_loss_of_output() && matches!(stop, Stop::Signal(..));
        if self.stop.as_ref().is_none_or(explains) {
            self.stop = Some(stop);
        }
    }

    /// Sends each signal once only: a scheduler signals all launchers, and the first of them has
    /// passed the signal on already.
    fn pass_on(&mut self, signal: Signal) {
        if self.passed_on.contains(&signal) {
            return;
        }
        self.passed_on.push(signal);
        self.signal_all(signal);
        // A suspended rank acts on no signal until it is continued.
        self.signal_all(Signal::CONT);
        let saves =
            signals::means_preemption(signal) && self.workers.store.get(SAVES_ON_SIGTERM).is_some();
        self.saving |= saves;
        let usual = if saves { world::timeout().unwrap_or(GRACE).max(GRACE) } else { GRACE };
        self.begin_grace(self.shutdown_timeout.unwrap_or(usual));
    }

    /// The error if the ranks were given time to save and did not end well. Whoever stopped the job
    /// must learn that its last steps may be lost.
    fn failed_save(&self) -> Option<Error> {
        if !self.saving {
            return None;
        }
        let stop = self.stop.as_ref()?.error();
        let ended_badly =
            self.ends.iter().filter(|(_, end)| **end != End::SUCCESS).min_by_key(|it| it.0);
        let (kind, sequel) = match (cause::report(&self.workers.store), ended_badly) {
            (Some(report), _) => (report.kind(), report.to_string()),
            (None, Some((rank, end))) => (ErrorKind::RankFailed, format!("rank {rank} {end}")),
            _ if matches!(self.phase, Phase::Killed) => {
                (stop.kind(), "its ranks had to be killed".into())
            }
            _ => return None,
        };
        Some(Error::new(kind, format_args!("{stop}, and then {sequel}")))
    }

    fn unfinished_run(&self) -> Option<Error> {
        let unfinished = self.unfinished.clone()?;
        let Some(stop) = &self.stop else { return Some(unfinished) };
        Some(Error::new(unfinished.kind(), format_args!("{}; {unfinished}", stop.error())))
    }

    fn has(&self, notice: Notice) -> bool {
        self.workers.store.get(notice.key()).is_some()
    }

    fn begin_grace(&mut self, grace: Duration) {
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Grace(Deadline::after(grace));
        }
    }

    fn kill(&mut self) {
        self.signal_all(Signal::KILL);
        self.phase = Phase::Killed;
    }

    fn signal_all(&self, signal: Signal) {
        self.workers.ranks.iter().for_each(|rank| rank.signal(signal));
    }
}
