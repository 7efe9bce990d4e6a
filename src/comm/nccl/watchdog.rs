//! Watching each call until it has ended. NCCL has no timeout, and does not notice every death.
//!
//! One thread *retires* the calls that have ended. Another *guards* the rest: it keeps their
//! deadlines, and aborts. They are two because the driver can block a query for as long as another
//! thread, such as one that loads a kernel, waits behind a stuck collective.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;
use parking_lot::{Condvar, Mutex};

use super::communicators::Communicators;
use super::names::CallName;
use crate::clock::Stopwatch;
use crate::comm::fingerprints::Fingerprints;
use crate::device::cuda::OrCannot;
use crate::error::{Error, Result};
use crate::world::{InFlightGuard, RecordId};

/// How often open calls are polled while the host waits for room in the queue, and how often
/// otherwise.
const POLL_WHEN_FULL: Duration = Duration::from_micros(100);
const POLL: Duration = Duration::from_millis(2);
/// How often the job's health, NCCL's errors and the deadlines are looked at.
const GUARD: Duration = Duration::from_millis(50);
/// A rank that has made no call for so long may be stuck, so it has its last calls checked.
const QUIET: Duration = Duration::from_millis(500);

/// The most calls by which a host runs ahead of its GPU. After an abort each queued kernel still starts,
/// and spins for some milliseconds before it gives up, so this also bounds the time that an abort takes.
const MAX_CALLS: usize = 64;

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// A call that is on its stream, and is not known to have ended.
pub(super) struct Watched {
    pub name: CallName,
    /// The guard alone looks at it.
    pub since: Mutex<Stopwatch>,
    pub end: CudaEvent,
    pub record: RecordId,
    /// The rank does not say goodbye while it has calls under way.
    pub _in_flight: InFlightGuard,
}

struct Shared {
    comms: Arc<Communicators>,
    fingerprints: Arc<Fingerprints>,
    /// Oldest first. `None` once the threads have been told to stop, or the job has failed.
    calls: Mutex<Option<VecDeque<Arc<Watched>>>>,
    /// When the last call began. `None` once a check has been requested because of [`QUIET`].
    last_call: Mutex<Option<Instant>>,
    /// Wakes the retiring thread, when `calls` is no longer empty and when it becomes full.
    work: Condvar,
    room: Condvar,
    closed: Condvar,
}

impl Watchdog {
    pub fn start(comms: &Arc<Communicators>, fingerprints: &Arc<Fingerprints>) -> Result<Self> {
        let shared = Arc::new(Shared {
            comms: Arc::clone(comms),
            fingerprints: Arc::clone(fingerprints),
            calls: Mutex::new(Some(VecDeque::new())),
            last_call: Mutex::default(),
            work: Condvar::new(),
            room: Condvar::new(),
            closed: Condvar::new(),
        });
        let mut watchdog = Self { shared, threads: Vec::new() };
        watchdog.spawn("devicemesh-retire", |shared| {
            shared.retire().unwrap_or_else(|cause| {
                shared.comms.client.fail_as_own_fault(format_args!("failed: {cause}"));
            });
        })?;
        watchdog.spawn("devicemesh-guard", |shared| {
            shared.guard().unwrap_or_else(|cause| {
                shared.comms.client.fail(cause);
                // This comes before the abort, so that the caller has its error while the kernels
                // drain.
                shared.close();
                shared.comms.abort();
            });
        })?;
        Ok(watchdog)
    }

    fn spawn(&mut self, name: &str, work: fn(&Shared)) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(&shared));
        self.threads.push(thread.map_err(|cause| Error::system("start the watchdog", cause))?);
        Ok(())
    }

    /// Waits until one more call may be launched, and starts the stopwatch of that call.
    pub fn wait_for_room(&self) -> Result<Mutex<Stopwatch>> {
        let is_full = |calls: &mut Option<VecDeque<_>>| {
            calls.as_ref().is_some_and(|it| it.len() >= MAX_CALLS)
        };
        self.shared.room.wait_while(&mut self.shared.calls.lock(), is_full);
        self.shared.comms.client.check()?;
        *self.shared.last_call.lock() = Some(Instant::now());
        Ok(Mutex::new(Stopwatch::start()))
    }

    pub fn watch(&self, call: Watched) {
        if let Some(calls) = &mut *self.shared.calls.lock() {
            calls.push_back(Arc::new(call));
            if [1, MAX_CALLS].contains(&calls.len()) {
                self.shared.work.notify_one();
            }
        }
    }

    pub fn stop(&mut self) {
        self.shared.close();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn close(&self) {
        let _unfinished = self.calls.lock().take();
        for changed in [&self.work, &self.room, &self.closed] {
            changed.notify_all();
        }
    }

    fn retire(&self) -> Result<()> {
        // Only this thread removes calls, so an index stays valid while the lock is released.
        let call_at = |place| self.calls.lock().as_ref()?.get(place).cloned();
        let (mut last_end, mut busy_groups) = (Instant::now(), Vec::new());
        loop {
            let mut place = 0;
            busy_groups.clear();
            while let Some(call) = call_at(place) {
                // A group's calls end in order, so only its oldest is asked about.
                let group = Arc::as_ptr(&call.name.group);
                if busy_groups.contains(&group) {
                    place += 1;
                } else if call.has_ended()? {
                    self.calls.lock().as_mut().map(|calls| calls.remove(place));
                    call.name.group.recorder.finish(call.record);
                    self.room.notify_all();
                    last_end = Instant::now();
                } else {
                    busy_groups.push(group);
                }
            }
            let mut calls = self.calls.lock();
            match calls.as_ref().map(VecDeque::len) {
                None => return Ok(()),
                Some(0) => self.work.wait(&mut calls),
                // Quick polls pay only while calls end quickly. Slow calls keep the GPU busy for longer.
                Some(MAX_CALLS..) if last_end.elapsed() < POLL => {
                    self.work.wait_for(&mut calls, POLL_WHEN_FULL);
                }
                Some(_) => _ = self.work.wait_for(&mut calls, POLL),
            }
        }
    }

    fn guard(&self) -> Result<()> {
        let client = &self.comms.client;
        loop {
            self.comms.check()?;
            let went_quiet = self.last_call.lock().take_if(|it| it.elapsed() >= QUIET).is_some();
            if went_quiet {
                self.fingerprints.request_check();
            }
            let mut calls = self.calls.lock();
            let Some(open) = &*calls else { return client.check() };
            let is_late =
                |call: &&Arc<Watched>| call.since.lock().elapsed() >= call.name.group.timeout;
            if let Some(call) = open.iter().find(is_late).cloned() {
                drop(calls);
                return Err(client.give_up(&call.name.to_string(), &[], call.name.group.timeout));
            }
            self.closed.wait_for(&mut calls, GUARD);
        }
    }
}

impl Watched {
    fn has_ended(&self) -> Result<bool> {
        self.end.try_is_complete().or_cannot(format_args!("complete {}", self.name))
    }
}
