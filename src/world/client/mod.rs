//! A rank's client of the coordinator: the requests that a rank makes, and how it waits for the replies.

mod connection;
mod dispatcher;
mod inbox;
mod stall;
mod turn;

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::Duration;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use serde::Serialize;

use self::connection::Connection;
pub(super) use self::dispatcher::Dispatcher;
use self::inbox::{Heard, Inbox};
pub(super) use self::stall::STALL_REPORT_TIME;
pub(crate) use self::turn::Turn;
use super::env::RankInfo;
use super::first_cause::FirstCause;
use super::host::Whereabouts;
use super::service::ServiceId;
use super::wire::{self, Context, Meeting, Notes, ToCoordinator};
use crate::error::{Error, Result, ensure, error};
use crate::os::process::Process;

/// How long the coordinator may take over an answer that it can give at once.
const REPLY: Duration = Duration::from_secs(1);

/// Through this client a rank fails the job, or learns that another rank has failed or left.
///
/// Background work holds this and never a [`World`](super::World), so it cannot put off a goodbye.
pub(crate) struct CoordinatorClient {
    rank: usize,
    job_size: usize,
    /// Only this process speaks for the rank.
    process: Process,
    /// Empty in a world of one.
    connection: OnceCell<Connection>,
    inbox: Inbox,
    first_cause: FirstCause,
    /// Where rank 0 is, for messages.
    first_rank: OnceCell<Whereabouts>,
    /// Where this rank is, for messages. Empty in a job on one host.
    whereabouts: OnceCell<Whereabouts>,
    /// Held during a meeting of the main context, because the coordinator allows a rank one at a time.
    meeting_lock: Mutex<()>,
    /// What a higher layer adds to the report for `devicemesh doctor`.
    remark: Mutex<String>,
}

impl CoordinatorClient {
    /// A [`Dispatcher`] connects it.
    pub(super) fn new(place: RankInfo, first_cause: FirstCause) -> Self {
        Self {
            rank: place.rank,
            job_size: place.size,
            process: Process::current(),
            connection: OnceCell::new(),
            inbox: Inbox::default(),
            first_cause,
            first_rank: OnceCell::new(),
            whereabouts: OnceCell::new(),
            meeting_lock: Mutex::new(()),
            remark: Mutex::default(),
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn job_size(&self) -> usize {
        self.job_size
    }

    /// The first cause, if the job has failed.
    pub fn check(&self) -> Result<()> {
        self.expect_own_process()?;
        self.first_cause.check()
    }

    /// Whether the job is [expendable](super::expendable).
    pub fn is_expendable(&self) -> bool {
        self.first_cause.is_expendable.load(Ordering::Relaxed)
    }

    pub(super) fn make_expendable(&self) {
        self.first_cause.is_expendable.store(true, Ordering::Relaxed);
    }

    /// Sets the lines that follow this rank's report for `devicemesh doctor`.
    pub fn set_remark(&self, lines: String) {
        *self.remark.lock() = lines;
    }

    /// False in a forked child of the rank.
    pub fn is_in_own_process(&self) -> bool {
        self.process.is_current()
    }

    pub fn expect_own_process(&self) -> Result<()> {
        ensure!(
            self.is_in_own_process(),
            "this process is a fork of rank {}, and cannot use that rank's meshes and groups",
            self.rank
        );
        Ok(())
    }

    /// Fails the job on every rank, unless it has failed already, and returns the first cause.
    pub fn fail(&self, cause: Error) -> Error {
        let first = self.record(cause);
        self.tell(&ToCoordinator::Fail(first.clone()));
        first
    }

    /// As [`fail`](Self::fail), for this rank's own fault. `deed` completes "rank 3 ...".
    pub fn fail_as_own_fault(&self, deed: impl fmt::Display) -> Error {
        self.fail(self.own_fault(deed))
    }

    /// The error of [`fail_as_own_fault`](Self::fail_as_own_fault), without failing the job.
    pub fn own_fault(&self, deed: impl fmt::Display) -> Error {
        let place = self.whereabouts.get().map_or(String::new(), |place| format!(" ({place})"));
        error!(RankFailed, "rank {}{place} {deed}", self.rank).blaming(self.rank)
    }

    /// From now on, this rank's own faults name its host and process.
    pub(super) fn note_several_hosts(&self) {
        self.whereabouts.get_or_init(Whereabouts::here);
    }

    pub(super) fn cause_reached_launcher(&self) -> bool {
        self.first_cause.reached_launcher()
    }

    /// Sends a message to the server of a service. In a world of one there is none, and nothing is sent.
    pub fn send_to_service(&self, id: ServiceId, message: &impl Serialize) {
        match wire::encode(message) {
            Ok(bytes) => self.tell(&ToCoordinator::Service(id, bytes)),
            Err(cause) => _ = self.fail(cause),
        }
    }

    /// Waits until `done` holds or the job has failed, and returns false if the `timeout` passed first.
    /// `done` is asked again after each message to a service.
    pub fn wait_for_service(&self, timeout: Duration, done: impl Fn() -> bool) -> bool {
        self.inbox.wait(timeout, |_| done() || self.check().is_err())
    }

    /// Returns once all members of a meeting of several ranks have come.
    pub(super) fn meet(&self, meeting: Meeting, timeout: Duration) -> Result<Notes> {
        self.check()?;
        let (context, purpose) = (meeting.key.context, meeting.key.purpose.clone());
        let _one_at_a_time = (context == Context::Main).then(|| self.meeting_lock.lock());
        self.tell(&ToCoordinator::Meet(meeting));
        if !self.await_meeting(context, timeout) {
            self.report_stuck(None, timeout);
        }
        self.take_notes(context, &purpose, timeout)
    }

    /// Returns false if the `timeout` passed before the meeting or the job ended.
    fn await_meeting(&self, context: Context, timeout: Duration) -> bool {
        self.inbox.wait(timeout, |heard| {
            heard.notes.contains_key(&context) || heard.coordinator_closed || self.check().is_err()
        })
    }

    /// The result of a meeting that this rank has waited for. If there is none, the job fails.
    fn take_notes(&self, context: Context, purpose: &str, timeout: Duration) -> Result<Notes> {
        let (rank, notes) = (self.rank, self.inbox.lock().notes.remove(&context));
        notes.ok_or_else(|| {
            let cause = if self.has_left(0) {
                error!(
                    RankFailed,
                    "rank {rank} cannot {purpose}: that needs rank 0, which has left the job"
                )
            } else {
                error!(
                    Timeout,
                    "rank {rank} waited {timeout:?} to {purpose}, and {}",
                    self.no_coordinator()
                )
            };
            self.fail(cause.blaming(0))
        })
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.inbox.lock().left.contains(&rank)
    }

    /// Waits until all of `ranks` have said goodbye, and returns whether they did.
    #[allow(dead_code, reason = "only optional transports must end together")]
    pub fn await_goodbyes(&self, ranks: &[usize], timeout: Duration) -> bool {
        let gone = |heard: &Heard| {
            ranks.iter().all(|rank| *rank == self.rank || heard.left.contains(rank))
        };
        self.inbox.wait(timeout, |heard| {
            gone(heard) || heard.coordinator_closed || self.check().is_err()
        });
        self.check().is_ok() && gone(&self.inbox.lock())
    }

    pub(super) fn say_goodbye(&self) {
        if self.connection.get().is_some() {
            self.tell(&ToCoordinator::Goodbye);
            // Once the coordinator has answered, it has passed on all that this rank told it.
            self.inbox.wait(REPLY, |heard| {
                heard.left.contains(&self.rank)
                    || heard.coordinator_closed
                    || heard.coordinator_silent
            });
            self.inbox.update(|heard| heard.left.insert(self.rank));
        }
    }

    pub(super) fn hang_up(&self) {
        if let Some(connection) = self.connection.get() {
            connection.close();
        }
    }

    /// For handles that outlive the goodbye. The job has not failed, so nobody is told.
    pub(super) fn refuse_further_calls(&self) {
        let cause =
            error!(Invalid, "rank {} has left the job, as its program has ended", self.rank);
        self.first_cause.keep_to_itself(cause);
        self.inbox.wake_waiters();
    }

    fn first_rank(&self) -> String {
        self.first_rank.get().map_or("rank 0".into(), |place| format!("rank 0 ({place})"))
    }

    fn record(&self, cause: Error) -> Error {
        if !self.is_in_own_process() {
            return cause;
        }
        let first = self.first_cause.record(cause);
        self.inbox.wake_waiters();
        first
    }

    fn tell(&self, message: &ToCoordinator) {
        if let Some(connection) = self.connection.get().filter(|_| self.is_in_own_process()) {
            connection.send(message);
        }
    }
}
