//! The reasons to end a job that are no rank's fault, and that no restart would cure.

use rustix::process::Signal;

use super::Exit;
use super::end::signal_name;
use crate::error::{Error, ErrorKind, error};

#[derive(Clone)]
pub(super) enum Stop {
    /// A signal, with the host whose launcher got it if that is another host.
    Signal(Signal, Option<String>),
    /// The reader of our output has closed it, as the `head` command does.
    ReaderLeft,
    /// Our output or a log cannot be written.
    OutputFailed(Error),
    /// One of those two has happened to another launcher.
    OutputLostElsewhere(Error),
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
            Self::OutputFailed(cause)
            | Self::OutputLostElsewhere(cause)
            | Self::CannotGoOn(cause)
            | Self::Elsewhere(cause) => cause.clone(),
        }
    }

    /// Whether only the output is lost, so that the ranks can still save.
    pub fn is_loss_of_output(&self) -> bool {
        matches!(self, Self::ReaderLeft | Self::OutputFailed(_) | Self::OutputLostElsewhere(_))
    }

    /// The launcher's exit. `cause` is a failure of the ranks, which as a rule says more than the
    /// stop.
    pub fn exit(&self, cause: Option<Error>) -> Exit {
        match (self, cause) {
            (Self::Signal(signal, _), cause) => {
                Exit::from(cause.unwrap_or(self.error())).by_signal(*signal)
            }
            (Self::ReaderLeft, None) => Exit::from(self.error()).by_signal(Signal::PIPE).quietly(),
            (Self::ReaderLeft, Some(cause)) if cause.kind() == ErrorKind::Preempted => {
                Exit::from(cause).by_signal(Signal::PIPE)
            }
            // Ranks die with their launcher, and their deaths may be heard of first. The lost
            // launcher is the better cause.
            (Self::Elsewhere(_), _) | (_, None) => self.error().into(),
            (_, Some(cause)) => Exit::from(cause).with_status_of_failure(),
        }
    }
}
