//! A rank's side: what each of its threads is blocked on, and which groups that holds up.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::search::Search;
use super::{CollectiveId, Hold};
use crate::hash::{random, stable_hash};
use crate::world::service::{ServiceClient, ServiceId, ServiceServer};
use crate::world::{CoordinatorClient, World};

/// A thread's number in this process. Unlike a `ThreadId`, it fits an atomic and can be chosen ahead.
type Thread = u64;

thread_local! {
    static THREAD: Cell<Thread> = Cell::new(new_thread());
}

fn new_thread() -> Thread {
    static THREADS: AtomicU64 = AtomicU64::new(0);
    THREADS.fetch_add(1, Ordering::Relaxed)
}

pub(crate) struct DeadlockWatch {
    client: Arc<CoordinatorClient>,
    id: ServiceId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    groups: Vec<Weak<WatchedGroup>>,
    /// For each hash of a name and ranks, how many such groups this rank has made.
    made: HashMap<u64, u64>,
    /// A thread needs this lock to leave, so those that are listed stand still while holds are worked out.
    blocked: HashMap<Thread, BlockedOn>,
    reported: Vec<Hold>,
}

enum BlockedOn {
    Collective(CollectiveId, String),
    Operation(Operation),
}

/// How far one group has come, and which thread takes it further.
pub(in crate::comm) struct WatchedGroup {
    watch: Arc<DeadlockWatch>,
    key: u64,
    /// The thread that last made or started a call.
    caller: AtomicU64,
    /// The thread of the group's queue.
    worker: Thread,
    operations_started: AtomicU64,
    operations_ended: AtomicU64,
    collectives_begun: AtomicU64,
}

/// An operation in a group's queue.
#[derive(Clone)]
pub(in crate::comm) struct Operation {
    group: Arc<WatchedGroup>,
    number: u64,
}

/// This thread counts as blocked until it drops this.
pub(in crate::comm) struct Blocked(Arc<DeadlockWatch>);

impl DeadlockWatch {
    pub fn service(client: &Arc<CoordinatorClient>, id: ServiceId) -> Arc<dyn ServiceClient> {
        Arc::new(Self { client: Arc::clone(client), id, state: Mutex::default() })
    }

    fn block(self: &Arc<Self>, on: BlockedOn) -> Blocked {
        self.state.lock().blocked.insert(THREAD.get(), on);
        Blocked(Arc::clone(self))
    }

    fn report(&self, state: &mut State) {
        let holds =
            Vec::from_iter(state.groups.iter().filter_map(|it| state.hold_on(&*it.upgrade()?)));
        if holds != state.reported {
            self.client.send_to_service(self.id, &holds);
            state.reported = holds;
        }
    }
}

impl ServiceClient for DeadlockWatch {
    fn server(&self) -> Box<dyn ServiceServer> {
        Box::new(Search::default())
    }
}

impl State {
    fn hold_on(&self, group: &WatchedGroup) -> Option<Hold> {
        let is_idle = group.operations_ended.load(Ordering::Acquire)
            == group.operations_started.load(Ordering::Relaxed);
        let mut thread = if is_idle { group.caller.load(Ordering::Relaxed) } else { group.worker };
        let number = group.collectives_begun.load(Ordering::Relaxed) + 1;
        // An operation waits only for earlier ones, so this ends.
        loop {
            match self.blocked.get(&thread)? {
                BlockedOn::Operation(operation) if operation.has_ended() => return None,
                BlockedOn::Operation(operation) => thread = operation.group.worker,
                BlockedOn::Collective(until, _) if until.group == group.key => return None,
                BlockedOn::Collective(until, call) => {
                    let next = CollectiveId { group: group.key, number };
                    return Some(Hold { next, until: *until, call: call.clone() });
                }
            }
        }
    }
}

impl WatchedGroup {
    pub fn new(world: &World, name: &str, ranks: &[usize]) -> Arc<Self> {
        let watch: Arc<DeadlockWatch> =
            world.shared_service().expect("every world is made with this service");
        let hash = ranks.iter().map(|&rank| rank as u64).fold(stable_hash(name.as_bytes()), random);
        let mut state = watch.state.lock();
        let group = Arc::new(Self {
            watch: Arc::clone(&watch),
            key: random(hash, *state.made.entry(hash).and_modify(|made| *made += 1).or_default()),
            caller: THREAD.get().into(),
            worker: new_thread(),
            operations_started: 0.into(),
            operations_ended: 0.into(),
            collectives_begun: 0.into(),
        });
        state.groups.retain(|group| group.strong_count() > 0);
        state.groups.push(Arc::downgrade(&group));
        group
    }

    /// Notes that this thread is the one that calls the group.
    pub fn note_caller(&self) {
        self.caller.store(THREAD.get(), Ordering::Relaxed);
    }

    pub fn is_called_by_this_thread(&self) -> bool {
        self.caller.load(Ordering::Relaxed) == THREAD.get()
    }

    /// Notes that this thread is the one of the group's queue.
    pub fn note_worker(&self) {
        THREAD.set(self.worker);
    }

    pub fn start_operation(self: &Arc<Self>) -> Operation {
        self.note_caller();
        let number = self.operations_started.fetch_add(1, Ordering::Relaxed) + 1;
        Operation { group: Arc::clone(self), number }
    }

    pub fn begin_collective(&self, number: u64) {
        self.collectives_begun.store(number, Ordering::Relaxed);
    }

    /// Notes that this thread waits in the collective of this `number`, which `call` puts into words.
    pub fn block_in_collective(&self, number: u64, call: String) -> Blocked {
        self.watch.block(BlockedOn::Collective(CollectiveId { group: self.key, number }, call))
    }
}

impl Operation {
    pub fn end(&self) {
        self.group.operations_ended.store(self.number, Ordering::Release);
    }

    /// Notes that this thread waits for the operation.
    pub fn block(&self) -> Blocked {
        self.group.watch.block(BlockedOn::Operation(self.clone()))
    }

    fn has_ended(&self) -> bool {
        self.group.operations_ended.load(Ordering::Acquire) >= self.number
    }
}

impl Blocked {
    /// Tells the coordinator of this rank's holds, if they have changed.
    pub fn report(&self) {
        self.0.report(&mut self.0.state.lock());
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let state = &mut self.0.state.lock();
        state.blocked.remove(&THREAD.get());
        // Old holds would do no harm, but the coordinator would follow them in every later search.
        if !state.reported.is_empty() {
            self.0.report(state);
        }
    }
}
