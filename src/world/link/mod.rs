//! A rank's connection to the hub, and what it has learned there.

mod accounts;
mod stall;

use std::collections::HashSet;
use std::fmt;
use std::io::{self, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use parking_lot::{Condvar, Mutex};

use self::accounts::Accounts;
#[cfg(feature = "cuda")]
pub(crate) use self::accounts::Mark;
pub(super) use self::stall::INQUIRY;
use super::env::Placement;
use super::host::Whereabouts;
use super::journal::Journal;
use super::store::{self, FIRST_CAUSE, SAVES_ON_SIGTERM};
use super::timeline::Timeline;
use super::wire::{self, FromHub, Hello, Invitation, Meeting, ToHub};
use crate::error::{Error, Result, error};
use crate::net::{self, Label, Token, frame};

/// How long the hub may take over an answer that it can give at once.
const REPLY: Duration = Duration::from_secs(1);

/// The health of the job, as this rank knows it.
///
/// Background work holds this and never a [`World`](super::World), so it cannot put off a goodbye.
pub(crate) struct Link {
    rank: usize,
    /// Empty in a world of one.
    hub: OnceCell<Mutex<TcpStream>>,
    first_rank: OnceCell<Whereabouts>,
    /// Empty in a job on one host.
    whereabouts: OnceCell<Whereabouts>,
    pub journal: Journal,
    /// Empty unless the job is traced.
    pub(super) timeline: OnceCell<Timeline>,
    /// The store of our own launcher, which prints the first cause.
    launcher: Option<Mutex<store::Client>>,
    failure: OnceCell<Failure>,
    news: Mutex<News>,
    changed: Condvar,
    /// Held during a meeting, because the hub allows a rank one at a time.
    floor: Mutex<()>,
}

struct Failure {
    cause: Error,
    reached_launcher: bool,
}

#[derive(Default)]
struct News {
    notes: Option<Vec<Vec<u8>>>,
    left: HashSet<usize>,
    hub_closed: bool,
    /// Whether it left the last ping unanswered.
    hub_silent: bool,
    pongs: u64,
    report: Option<String>,
    errands: usize,
    /// Whether the job's failure has overtaken an errand.
    errand_lost: bool,
    accounts: Accounts,
}

/// Background work that must end before this rank says goodbye.
pub(crate) struct Errand(Arc<Link>);

impl Link {
    pub(super) fn new(rank: usize, launcher: Option<store::Client>) -> Arc<Self> {
        Arc::new(Self {
            rank,
            hub: OnceCell::new(),
            first_rank: OnceCell::new(),
            whereabouts: OnceCell::new(),
            journal: Journal::default(),
            timeline: OnceCell::new(),
            launcher: launcher.map(Mutex::new),
            failure: OnceCell::new(),
            news: Mutex::default(),
            changed: Condvar::new(),
            floor: Mutex::new(()),
        })
    }

    pub(super) fn connect(
        self: &Arc<Self>,
        to: &Invitation,
        token: Token,
        place: Placement,
        timeout: Duration,
    ) -> Result<()> {
        let hello = Hello { rank: place.rank, size: place.size, whereabouts: Whereabouts::here() };
        self.first_rank.get_or_init(|| to.first_rank.clone());
        let open = || -> io::Result<()> {
            let (start, stream) =
                (Instant::now(), TcpStream::connect_timeout(&to.address, timeout)?);
            net::knock(&stream, token, Label::default(), &|| start.elapsed() < timeout)?;
            net::keep_watch(&stream, timeout)?;
            stream.set_write_timeout(Some(timeout))?;
            frame::send(&stream, &hello)?;
            let (link, incoming) = (Arc::clone(self), stream.try_clone()?);
            self.hub.get_or_init(|| Mutex::new(stream));
            thread::Builder::new()
                .name("devicemesh-link".into())
                .spawn(move || link.listen(incoming))?;
            Ok(())
        };
        let action = format!("reach {} at {}", self.first_rank(), to.address);
        open().map_err(|cause| Error::system(action, cause).blaming(0))
    }

    fn first_rank(&self) -> String {
        self.first_rank.get().map_or("rank 0".into(), |place| format!("rank 0 ({place})"))
    }

    /// From now on, this rank's own faults say where it is.
    pub(super) fn note_several_hosts(&self) {
        self.whereabouts.get_or_init(Whereabouts::here);
    }

    /// Asks our launcher, if this rank has one, to allow time for a save after SIGTERM.
    pub fn expect_preemption(&self) -> Result<()> {
        self.launcher.iter().try_for_each(|store| store.lock().set(SAVES_ON_SIGTERM, b"yes"))
    }

    /// The first cause, if the job has failed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.cause.clone()))
    }

    /// Fails the job on every rank, unless it has failed already, and returns the first cause.
    pub fn fail(&self, cause: Error) -> Error {
        let first = self.record(cause);
        self.tell(&ToHub::Fail(first.clone()));
        first
    }

    /// As [`fail`](Self::fail), for this rank's own fault. `deed` completes "rank 3 ...".
    pub fn fail_by_itself(&self, deed: impl fmt::Display) -> Error {
        self.fail(self.own_fault(deed))
    }

    pub fn own_fault(&self, deed: impl fmt::Display) -> Error {
        let place = self.whereabouts.get().map_or(String::new(), |place| format!(" ({place})"));
        error!(RankFailed, "rank {}{place} {deed}", self.rank).blaming(self.rank)
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.news.lock().left.contains(&rank)
    }

    pub fn errand(self: &Arc<Self>) -> Errand {
        self.news.lock().errands += 1;
        Errand(Arc::clone(self))
    }

    pub(super) fn cause_reached_launcher(&self) -> bool {
        self.failure.get().is_some_and(|failure| failure.reached_launcher)
    }

    /// Returns the notes of all members, once all have come.
    pub(super) fn meet(&self, meeting: Meeting, timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        if meeting.members == [self.rank] {
            return Ok(vec![meeting.note]);
        }
        let _floor = self.floor.lock();
        let (rank, purpose) = (self.rank, meeting.purpose.clone());
        let over = |news: &News| news.notes.is_some() || news.hub_closed || self.check().is_err();
        self.tell(&ToHub::Meet(meeting));
        if !self.wait(timeout, over) {
            self.report_stuck(None, timeout);
        }
        let notes = self.news.lock().notes.take();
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
                    self.no_hub()
                )
            };
            self.fail(cause.blaming(0))
        })
    }

    /// Waits for all errands. If they ended well, a failure elsewhere is not this rank's error.
    pub fn settle(&self) -> Result<()> {
        let mut news = self.news.lock();
        // Errands keep their own deadlines.
        self.changed.wait_while(&mut news, |news| news.errands > 0);
        if news.errand_lost { self.check() } else { Ok(()) }
    }

    pub(super) fn say_goodbye(&self) {
        let _ = self.settle();
        if self.hub.get().is_some() {
            self.tell(&ToHub::Goodbye);
            // Once the hub has answered, it has passed on all that this rank told it.
            self.wait(REPLY, |news| {
                news.left.contains(&self.rank) || news.hub_closed || news.hub_silent
            });
            self.update(|news| news.left.insert(self.rank));
        }
    }

    pub(super) fn send_trace(&self, text: String) {
        self.tell(&ToHub::Trace(text));
    }

    pub(super) fn hang_up(&self) {
        if let Some(hub) = self.hub.get() {
            let _ = hub.lock().shutdown(Shutdown::Both);
        }
    }

    fn listen(&self, stream: TcpStream) {
        let mut reader = BufReader::new(stream);
        let end = loop {
            match frame::receive(&mut reader) {
                Ok(FromHub::Met(notes)) => self.update(|news| news.notes = Some(notes)),
                Ok(FromHub::Left(rank)) => _ = self.update(|news| news.left.insert(rank)),
                Ok(FromHub::Matched(id, count)) => {
                    self.update(|news| news.accounts.entry(id).or_default().matched = count)
                }
                Ok(FromHub::RollCall) => self.tell(&ToHub::Present(self.journal.position())),
                Ok(FromHub::Report(report)) => self.update(|news| news.report = Some(report)),
                Ok(FromHub::Pong) => self.update(|news| news.pongs += 1),
                Ok(FromHub::Failed(cause)) => _ = self.record(cause),
                Err(end) => break end,
            }
        };
        if !self.has_left(0) && !self.has_left(self.rank) {
            let fate = if net::is_unreachable(&end) { "is unreachable" } else { "died" };
            self.record(error!(RankFailed, "{} {fate}", self.first_rank()).blaming(0));
        }
        self.update(|news| news.hub_closed = true);
    }

    fn record(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| {
            // The launcher hears first, so that no consequence of this failure can overtake it.
            let reached_launcher = self.launcher.as_ref().is_some_and(|store| {
                let report = |bytes: Vec<u8>| store.lock().compare_set(FIRST_CAUSE, b"", &bytes);
                wire::encode(&cause).and_then(report).is_ok()
            });
            tracing::error!(rank = self.rank, %cause, "the job has failed");
            Failure { cause, reached_launcher }
        });
        self.update(|_| ());
        failure.cause.clone()
    }

    fn tell(&self, message: &ToHub) {
        if let Some(hub) = self.hub.get() {
            // `listen` reports a broken connection.
            let _ = frame::send(&*hub.lock(), message);
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut News) -> T) -> T {
        let result = change(&mut self.news.lock());
        self.changed.notify_all();
        result
    }

    fn wait(&self, timeout: Duration, done: impl Fn(&News) -> bool) -> bool {
        !self.changed.wait_while_for(&mut self.news.lock(), |news| !done(news), timeout).timed_out()
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.update(|news| {
            news.errands -= 1;
            news.errand_lost |= self.0.check().is_err();
        });
    }
}
