//! A group's operations, kept in the order in which they were asked for.
//!
//! Each group has its own queue and thread, so a slow all-reduce never holds up the next gather.
//! On a GPU the queue is a stream, which the caller fills, and there is no thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;

use parking_lot::Mutex;

use super::active_call::Caller;
use super::call::Call;
use super::channel::Channel;
use super::deadlock::WatchedGroup;
use super::pending::Outcome;
use crate::error::{Error, Result};
use crate::world::{CoordinatorClient, InFlight, World};

type Job = Box<dyn FnOnce(&mut Channel) + Send>;

pub(super) struct Queue {
    channel: Arc<Mutex<Channel>>,
    client: Arc<CoordinatorClient>,
    in_flight: Arc<InFlight>,
    watched: Arc<WatchedGroup>,
    backlog: Mutex<Backlog>,
    #[cfg(feature = "cuda")]
    on_gpu: bool,
}

#[derive(Default)]
struct Backlog {
    /// The thread starts with the first job, and ends after the last once the group is dropped.
    thread: Option<Sender<Job>>,
    last: Option<Arc<Outcome>>,
}

impl Queue {
    pub fn new(channel: Channel, watched: &Arc<WatchedGroup>, world: &World) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            on_gpu: channel.is_on_gpu(),
            channel: Arc::new(Mutex::new(channel)),
            client: Arc::clone(world.client()),
            in_flight: Arc::clone(world.in_flight()),
            watched: Arc::clone(watched),
            backlog: Mutex::default(),
        }
    }

    /// Runs a call on this thread, after all that were started before it.
    pub fn run(&self, call: Call<'_>, caller: Caller) -> Result<()> {
        self.client.expect_own_process()?;
        let mut backlog = self.backlog.lock();
        self.watched.note_caller();
        if let Some(last) = backlog.last.take() {
            last.wait_on_host();
        }
        let mut channel = self.channel.lock();
        channel.caller = caller;
        #[cfg(feature = "cuda")]
        if self.on_gpu {
            let outcome = Outcome::default();
            channel.launch(&[], &outcome, |channel| channel.run(call));
            return outcome.wait();
        }
        channel.run(call)
    }

    /// Runs `work` in the background once the `earlier` operations have succeeded, and leaves its
    /// result in `outcome`. `outcome` is set only after all of them have ended, even if one has
    /// failed.
    pub fn start<const N: usize>(
        &self,
        earlier: [Arc<Outcome>; N],
        outcome: Arc<Outcome>,
        work: impl FnOnce(&mut Channel) -> Result<()> + Send + 'static,
    ) {
        if let Err(cause) = self.client.expect_own_process() {
            return outcome.result.set(Err(cause)).unwrap_or_default();
        }
        let client = Arc::clone(&self.client);
        let work = move |channel: &mut Channel| {
            channel.caller = Caller::Background;
            // A container's `as_view` is the user's code. If it panics, waiters must still wake.
            let panicked = |_| Err(client.fail_as_own_fault("panicked in a started collective"));
            catch_unwind(AssertUnwindSafe(|| work(channel))).unwrap_or_else(panicked)
        };
        #[cfg(feature = "cuda")]
        if self.on_gpu {
            return self.channel.lock().launch(&earlier, &outcome, work);
        }
        let all_ended =
            move || earlier.map(|earlier| earlier.wait()).into_iter().collect::<Result<()>>();
        let mut backlog = self.backlog.lock();
        let thread = match &mut backlog.thread {
            Some(thread) => thread,
            none => match self.spawn() {
                Ok(thread) => none.insert(thread),
                Err(cause) => {
                    let failed = Err::<(), _>(self.client.fail(cause));
                    return outcome.result.set(failed.and(all_ended())).unwrap_or_default();
                }
            },
        };
        let (in_flight, end) = (self.in_flight.begin(), Arc::clone(&outcome));
        let operation = outcome.operation.get_or_init(|| self.watched.start_operation()).clone();
        let job = move |channel: &mut Channel| {
            let result = all_ended().and_then(|()| work(channel));
            operation.end();
            let _ = end.result.set(result);
            drop(in_flight);
        };
        thread.send(Box::new(job)).expect("the thread lives as long as its sender");
        backlog.last = Some(outcome);
    }

    fn spawn(&self) -> Result<Sender<Job>> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let (channel, watched) = (Arc::clone(&self.channel), Arc::clone(&self.watched));
        let serve = move || {
            watched.note_worker();
            jobs.into_iter().for_each(|job| job(&mut channel.lock()));
        };
        let thread = thread::Builder::new().name("devicemesh-comm".into()).spawn(serve);
        thread.map(|_| sender).map_err(|cause| Error::system("start a group's thread", cause))
    }
}
