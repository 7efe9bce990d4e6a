//! Seeing each call through. NCCL has no timeout, and does not notice every death.
//!
//! One thread *retires* the calls that have ended and matched. Another *guards* the rest: it keeps
//! their deadlines, and aborts. They are two because the driver can block a query for as long as
//! another thread, such as one that loads a kernel, waits behind a stuck collective.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;
use parking_lot::{Condvar, Mutex};

use super::communicators::Communicators;
use crate::device::cuda::Attempt;
use crate::error::{Error, Result};
use crate::world::{Errand, LineId, Mark};

/// How often calls are looked at, and how often NCCL is asked for errors.
const BUSY: Duration = Duration::from_millis(2);
const IDLE: Duration = Duration::from_millis(50);

/// The most calls by which a host runs ahead of its GPU and its peers.
const MAX_CALLS: usize = 1024;

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// A call that is not known to have ended and matched.
pub(super) struct Watched {
    pub what: String,
    pub since: Instant,
    pub timeout: Duration,
    pub end: CudaEvent,
    pub mark: Mark,
    pub line: LineId,
    /// The rank does not say goodbye while it has calls under way.
    pub _errand: Errand,
}

struct Shared {
    comms: Arc<Communicators>,
    /// Oldest first. `None` once the threads have been told to stop, or the job has failed.
    calls: Mutex<Option<VecDeque<Arc<Watched>>>>,
    room: Condvar,
}

impl Watchdog {
    pub fn start(comms: &Arc<Communicators>) -> Result<Self> {
        let calls = Mutex::new(Some(VecDeque::new()));
        let shared = Arc::new(Shared { comms: Arc::clone(comms), calls, room: Condvar::new() });
        let mut watchdog = Self { shared, threads: Vec::new() };
        watchdog.spawn("devicemesh-retire", |shared| {
            shared.retire().unwrap_or_else(|cause| {
                shared.comms.link.fail_by_itself(format_args!("failed: {cause}"));
            });
        })?;
        watchdog.spawn("devicemesh-guard", |shared| {
            shared.guard().unwrap_or_else(|cause| {
                shared.comms.link.fail(cause);
                shared.comms.abort();
                shared.close();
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

    /// Has the ledgers' new entries sent.
    pub fn wake(&self) {
        self.threads.iter().for_each(|thread| thread.thread().unpark());
    }

    pub fn watch(&self, call: Watched) {
        let mut calls = self.shared.calls.lock();
        self.shared.room.wait_while(&mut calls, |calls| {
            calls.as_ref().is_some_and(|calls| calls.len() >= MAX_CALLS)
        });
        if let Some(calls) = &mut *calls {
            calls.push_back(Arc::new(call));
        }
        self.wake();
    }

    pub fn stop(&mut self) {
        self.shared.close();
        self.wake();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    fn close(&self) {
        let _unfinished = self.calls.lock().take();
        self.room.notify_all();
    }

    fn retire(&self) -> Result<()> {
        let snapshot = || self.calls.lock().clone();
        while let Some(calls) = snapshot() {
            let mut in_turn = true;
            // Calls mostly end in order, so a later one is asked about only as its deadline nears.
            for call in &calls {
                if !in_turn && call.since.elapsed() < call.timeout / 2 {
                    continue;
                }
                let ended =
                    call.end.try_is_complete().attempt(format_args!("complete {}", call.what))?;
                if !(ended && self.comms.link.is_matched(call.mark)) {
                    in_turn = false;
                } else if let Some(calls) = &mut *self.calls.lock() {
                    calls
                        .iter()
                        .position(|open| Arc::ptr_eq(open, call))
                        .map(|at| calls.remove(at));
                    self.comms.link.journal.finish(call.line);
                    self.room.notify_all();
                }
            }
            let pause = if calls.is_empty() { IDLE } else { BUSY };
            drop(calls);
            thread::park_timeout(pause);
        }
        Ok(())
    }

    fn guard(&self) -> Result<()> {
        let (link, mut asked) = (&self.comms.link, Instant::now());
        loop {
            link.check()?;
            link.flush();
            if asked.elapsed() >= IDLE {
                self.comms.check()?;
                asked = Instant::now();
            }
            let late = match &*self.calls.lock() {
                Some(calls) => {
                    calls.iter().find(|call| call.since.elapsed() >= call.timeout).cloned()
                }
                None => return Ok(()),
            };
            if let Some(call) = late {
                return Err(link.give_up(&call.what, &[], call.timeout));
            }
            thread::park_timeout(IDLE);
        }
    }
}
