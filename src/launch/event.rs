//! What the supervisor waits for. Each source blocks on its own thread and sends to one channel,
//! so nothing polls, and events arrive in the order in which they happened.

use rustix::process::Signal;

use super::cluster::FromRendezvous;
use super::end::End;
use super::stop::Stop;

pub(super) enum Event {
    Ended {
        rank: usize,
        end: End,
    },
    /// A rank has left the job's first cause in the store.
    Reported,
    Stop(Stop),
    /// Ctrl-Z, which reaches the launcher alone.
    Suspend,
    Rendezvous(FromRendezvous),
    /// No more of the ranks' output will be written.
    OutputDone,
}

impl Event {
    /// Turns a message that ends the job into the [`Stop`] that it means here.
    pub fn normalized(self) -> Self {
        match self {
            Self::Rendezvous(FromRendezvous::Abort(cause)) => Self::Stop(Stop::Elsewhere(cause)),
            Self::Rendezvous(FromRendezvous::OutputLost(cause)) => {
                Self::Stop(Stop::OutputLostElsewhere(cause))
            }
            Self::Rendezvous(FromRendezvous::Signal(raw, host)) => Self::Stop(Stop::Signal(
                Signal::from_named_raw(raw).unwrap_or(Signal::TERM),
                Some(host),
            )),
            other => other,
        }
    }
}
