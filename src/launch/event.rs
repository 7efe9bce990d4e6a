//! What the supervisor waits for. Each source blocks on its own thread and sends to one channel,
//! so nothing polls, and events arrive in the order in which they happened.

use std::thread;

use rustix::process::Signal;

use super::process::End;
use crate::{Error, Result};

pub(super) enum Event {
    Ended {
        rank: usize,
        end: End,
    },
    /// A rank has left the job's first cause in the store.
    Reported,
    Stop(Stop),
    /// No more of the ranks' output will be written.
    OutputDone,
}

/// A reason to end the job that is no rank's fault, and that no restart would cure.
pub(super) enum Stop {
    Signal(Signal),
    /// Whoever read our output has left, as `head` does.
    ReaderLeft,
    CannotWrite(Error),
}

pub(super) fn spawn_source(name: &str, source: impl FnOnce() + Send + 'static) -> Result<()> {
    match thread::Builder::new().name(name.into()).spawn(source) {
        Ok(_detached) => Ok(()),
        Err(cause) => Err(Error::system(format_args!("start the launcher's {name} thread"), cause)),
    }
}
