//! What a rank has heard from the coordinator, and waiting for more.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::clock::Deadline;
use crate::world::wire::{Context, Notes};

#[derive(Default)]
pub(super) struct Inbox {
    heard: Mutex<Heard>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct Heard {
    /// The results of this rank's meetings, until they are taken.
    pub notes: HashMap<Context, Notes>,
    /// The turns that have been granted and have not ended, in the coordinator's order.
    pub turns: VecDeque<Context>,
    /// The ranks that have said goodbye.
    pub left: HashSet<usize>,
    pub coordinator_closed: bool,
    /// Whether the coordinator left the last ping unanswered.
    pub coordinator_silent: bool,
    pub pongs: u64,
    /// The stall report that this rank has asked for, until it is taken.
    pub report: Option<String>,
}

impl Inbox {
    /// For reading, or for a change that no other thread waits for.
    pub fn lock(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock()
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Heard) -> T) -> T {
        let result = change(&mut self.heard.lock());
        self.changed.notify_all();
        result
    }

    /// Has waiting threads check their conditions again, after a change outside the inbox.
    pub fn wake_waiters(&self) {
        self.update(|_| ());
    }

    /// Returns false if the `timeout` passed first.
    pub fn wait(&self, timeout: Duration, done: impl Fn(&Heard) -> bool) -> bool {
        Deadline::after(timeout).wait_until(&self.changed, &mut self.heard.lock(), done)
    }
}
