//! The thread that sees each call through. NCCL has no timeout, and does not notice every death.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;
use parking_lot::{Condvar, Mutex};

use super::communicators::Communicators;
use crate::device::cuda::Attempt;
use crate::error::{Error, Result};
use crate::world::{Errand, Mark};

/// How often calls are looked at, and how often NCCL is asked for errors.
const BUSY: Duration = Duration::from_millis(2);
const IDLE: Duration = Duration::from_millis(50);

/// The most calls by which a host runs ahead of its GPU and its peers.
const MAX_CALLS: usize = 1024;

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// A call that is not known to have ended and matched.
pub(super) struct Watched {
    pub what: String,
    pub since: Instant,
    pub timeout: Duration,
    pub end: CudaEvent,
    pub mark: Mark,
    /// The rank does not say goodbye while it has calls under way.
    pub _errand: Errand,
}

struct Shared {
    comms: Arc<Communicators>,
    /// `None` once the thread has been told to stop, or the job has failed.
    calls: Mutex<Option<VecDeque<Watched>>>,
    room: Condvar,
}

impl Watchdog {
    pub fn start(comms: &Arc<Communicators>) -> Result<Self> {
        let calls = Mutex::new(Some(VecDeque::new()));
        let shared = Arc::new(Shared { comms: Arc::clone(comms), calls, room: Condvar::new() });
        let watcher = Arc::clone(&shared);
        let thread =
            thread::Builder::new().name("devicemesh-watch".into()).spawn(move || watcher.run());
        let thread = thread.map_err(|cause| Error::system("start the watchdog's thread", cause))?;
        Ok(Self { shared, thread: Some(thread) })
    }

    /// Has the ledgers' new entries sent.
    pub fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    pub fn watch(&self, call: Watched) {
        let mut calls = self.shared.calls.lock();
        self.shared.room.wait_while(&mut calls, |calls| {
            calls.as_ref().is_some_and(|calls| calls.len() >= MAX_CALLS)
        });
        if let Some(calls) = &mut *calls {
            calls.push_back(call);
        }
        self.wake();
    }

    pub fn stop(&mut self) {
        self.shared.calls.lock().take();
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) {
        if let Err(cause) = self.watch() {
            self.comms.link.fail(cause);
            self.comms.abort();
            self.calls.lock().take();
            self.room.notify_all();
        }
    }

    fn watch(&self) -> Result<()> {
        let (link, mut asked) = (&self.comms.link, Instant::now());
        loop {
            link.check()?;
            link.flush();
            if asked.elapsed() >= IDLE {
                self.comms.check()?;
                asked = Instant::now();
            }
            let mut guard = self.calls.lock();
            let Some(calls) = &mut *guard else { return Ok(()) };
            // The oldest alone: NCCL runs calls in the order of their launch.
            while let Some(oldest) = calls.front() {
                let ended =
                    oldest.end.try_is_complete().attempt(format_args!("complete {}", oldest.what));
                if !(ended.map_err(|cause| link.own_fault(format_args!("failed: {cause}")))?
                    && link.is_matched(oldest.mark))
                {
                    break;
                }
                calls.pop_front();
                self.room.notify_all();
            }
            let late = calls.iter().find(|call| call.since.elapsed() >= call.timeout);
            let (late, pause) = (
                late.map(|call| (call.what.clone(), call.timeout)),
                if calls.is_empty() { IDLE } else { BUSY },
            );
            drop(guard);
            if let Some((what, timeout)) = late {
                return Err(link.give_up(&what, timeout));
            }
            thread::park_timeout(pause);
        }
    }
}
