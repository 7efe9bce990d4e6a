//! The reasons to end a job that are no rank's fault, and that no restart would cure.

use rustix::process::Signal;

use super::Exit;
use super::end::signal_name;
use crate::error::{Error, error};

pub(super) enum Stop {
    /// A signal, with the host whose launcher got it if that is another host.
    Signal(Signal, Option<String>),
    /// The reader of our output has closed it, as the `head` command does.
    ReaderLeft,
    CannotGoOn(Error),
    /// Another launcher is lost, or cannot go on.
    Elsewhere(Error),
}

impl Stop {
    pub fn error(&self) -> Error {
        match self {
            Self::Signal(signal, host) => {
                let place = host.as_ref().map_or(String::new(), |host| format!(" on host {host}"));
                error!(
                    Interrupted,
                    "the job was stopped by {}{place}",
                    signal_name(signal.as_raw())
                )
            }
            Self::ReaderLeft => {
                error!(Interrupted, "the job was stopped, as its output was closed")
            }
            Self::CannotGoOn(cause) | Self::Elsewhere(cause) => cause.clone(),
        }
    }

    /// The launcher's exit. `cause` is a failure of the ranks, which as a rule says more than the
    /// stop.
    pub fn exit(&self, cause: Option<Error>) -> Exit {
        match (self, cause) {
            (Self::Signal(signal, _), cause) => {
                Exit::from(cause.unwrap_or(self.error())).by_signal(*signal)
            }
            (Self::ReaderLeft, None) => Exit::from(self.error()).by_signal(Signal::PIPE).quietly(),
            // Ranks die with their launcher, and their deaths may be heard of first. The lost
            // launcher is the better cause.
            (Self::Elsewhere(_), _) | (Self::CannotGoOn(_), None) => self.error().into(),
            (_, Some(cause)) => cause.into(),
        }
    }
}
