//! Measuring waits without the time in which this process stood still.
//!
//! A scheduler may suspend a whole job for hours. No peer was late meanwhile, but the system's clock runs on.
//! So a wait sleeps in *naps* of at most [`LONGEST_NAP`], and looks at its [`Stopwatch`] or [`Deadline`]
//! after each. Of the time between two looks, no more than [`LONGEST_GAP`] counts. That needs no thread
//! and no signal handler, and covers SIGSTOP, a frozen cgroup and a paused machine alike.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, MutexGuard};

/// A wait that sleeps for longer between two looks is taken to have been stopped, and so lasts too long.
pub(crate) const LONGEST_NAP: Duration = Duration::from_millis(100);
/// It leaves room for a nap that ends late on a busy machine.
const LONGEST_GAP: Duration = Duration::from_millis(300);

/// How long a wait has lasted while this process ran. A look costs what `Instant::now` does.
#[derive(Clone, Debug)]
pub(crate) struct Stopwatch {
    last_look: Cell<Instant>,
    counted: Cell<Duration>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last_look: Instant::now().into(), counted: Cell::default() }
    }

    pub fn elapsed(&self) -> Duration {
        self.look(Instant::now(), LONGEST_GAP)
    }

    fn look(&self, now: Instant, longest_gap: Duration) -> Duration {
        let gap = now.saturating_duration_since(self.last_look.replace(now));
        self.counted.set(self.counted.get() + gap.min(longest_gap));
        self.counted.get()
    }
}

/// The end of a wait, in the time of a [`Stopwatch`].
#[derive(Clone, Debug)]
pub(crate) struct Deadline {
    waited: Stopwatch,
    limit: Duration,
}

impl Deadline {
    /// `Duration::MAX` never passes.
    pub fn after(limit: Duration) -> Self {
        Self { waited: Stopwatch::start(), limit }
    }

    pub fn has_passed(&self) -> bool {
        self.nap().is_zero()
    }

    /// How long to sleep before the next look. It is zero once the deadline has passed.
    pub fn nap(&self) -> Duration {
        self.limit.saturating_sub(self.waited.elapsed()).min(LONGEST_NAP)
    }

    /// Makes a call that cannot be cut into naps, such as the lookup of a name, and counts up to
    /// `longest` of its time.
    pub fn during<T>(&self, longest: Duration, call: impl FnOnce() -> T) -> T {
        self.waited.elapsed();
        let result = call();
        self.waited.look(Instant::now(), longest);
        result
    }

    /// As `Receiver::recv_timeout`.
    pub fn receive<T>(&self, channel: &Receiver<T>) -> Result<T, RecvTimeoutError> {
        loop {
            let nap = self.nap();
            match channel.recv_timeout(nap) {
                Err(RecvTimeoutError::Timeout) if !nap.is_zero() => {}
                received => return received,
            }
        }
    }

    /// Waits for `changed` until `done` holds. Returns false if the deadline passes first.
    pub fn wait_until<T>(
        &self,
        changed: &Condvar,
        state: &mut MutexGuard<'_, T>,
        done: impl Fn(&T) -> bool,
    ) -> bool {
        while !done(state) {
            match self.nap() {
                Duration::ZERO => return false,
                nap => _ = changed.wait_for(state, nap),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_count_in_full_and_an_hour_s_stop_as_one_gap() {
        let watch = Stopwatch::start();
        let after = |gap| watch.look(watch.last_look.get() + gap, LONGEST_GAP);
        assert_eq!(after(LONGEST_NAP), LONGEST_NAP);
        assert_eq!(after(Duration::from_secs(3600)), LONGEST_NAP + LONGEST_GAP);
        assert_eq!(after(LONGEST_NAP), 2 * LONGEST_NAP + LONGEST_GAP);
    }

    #[test]
    fn a_deadline_of_several_naps_passes_and_a_message_still_comes_after_it() {
        let ((sender, channel), start) = (std::sync::mpsc::channel(), Instant::now());
        let deadline = Deadline::after(3 * LONGEST_NAP);
        assert_eq!(deadline.receive(&channel), Err(RecvTimeoutError::Timeout));
        assert!(deadline.has_passed() && start.elapsed() >= 3 * LONGEST_NAP);
        sender.send(7).unwrap();
        assert_eq!(deadline.receive(&channel), Ok(7));
    }
}
