//! How a rank leaves its job. Its goodbye is what tells a clean end from a death.
//!
//! Dropping the last [`World`] says it. A background thread or a static may keep a handle for ever, so
//! the end of `launch::run` says it too, and in other programs an exit with status 0.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, thread};

use super::World;
use super::membership::Membership;
use super::state::WorldState;

/// A handle whose end is the end of this rank's part in the job, whatever other handles remain.
pub(crate) struct ScopedWorld(World);

impl World {
    /// From now on, an exit of the process while the result lives is a death, whatever its status.
    pub(crate) fn scoped(self) -> ScopedWorld {
        self.state.is_scoped.store(true, Ordering::Relaxed);
        ScopedWorld(self)
    }
}

impl Deref for ScopedWorld {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl Drop for ScopedWorld {
    fn drop(&mut self) {
        if Arc::strong_count(&self.0.state) > 1 {
            self.0.state.leave(Occasion::EndOfScope);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    LastHandle,
    EndOfScope,
    Exit,
}

impl WorldState {
    pub(super) fn leave_at_exit(&self) {
        if !self.is_scoped.load(Ordering::Relaxed) {
            self.leave(Occasion::Exit);
        }
    }

    fn leave(&self, occasion: Occasion) {
        if !self.client.is_in_own_process() || self.has_left.swap(true, Ordering::Relaxed) {
            return;
        }
        if thread::panicking() {
            self.client.fail_as_own_fault("panicked");
        }
        self.services.iter().for_each(|service| service.before_goodbye());
        // A failure has been recorded and spread by whoever found it.
        let _ = self.settle();
        self.client.say_goodbye();
        // At the exit, NVIDIA's libraries may have shut down already.
        if occasion != Occasion::Exit {
            self.resources.lock().clear();
        }
        #[cfg(feature = "mpi")]
        if let Some(mpi) = self.mpi.lock().take()
            && self.client.await_goodbyes(&Vec::from_iter(0..self.place.size), self.timeout)
        {
            mpi.end();
        }
        self.client.hang_up();
        if occasion != Occasion::LastHandle {
            self.client.refuse_further_calls();
        }
        // Rank 0 keeps the coordinator up for the other ranks, which could not learn of a death
        // without it.
        if let Some(coordinator) = self.coordinator.lock().take().and_then(Arc::into_inner) {
            coordinator.wait(Membership::all_left, self.timeout);
        }
    }
}

impl Drop for WorldState {
    fn drop(&mut self) {
        self.leave(Occasion::LastHandle);
        if !self.client.is_in_own_process() {
            // Dropping these in a forked child would shut down its parent's sockets, and wait for
            // threads that the child does not have.
            let resources = mem::take(self.resources.get_mut());
            mem::forget((self.coordinator.get_mut().take(), self.debug_socket.take(), resources));
        }
    }
}
