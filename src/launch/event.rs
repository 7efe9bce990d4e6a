//! What the supervisor waits for. Each source blocks on its own thread and sends to one channel,
//! so nothing polls, and events arrive in the order in which they happened.

use std::sync::mpsc::Sender;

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
    /// A replica of an elastic job will not be started again, perhaps for a reason that ends all.
    ReplicaEnded(Option<Stop>),
    /// An elastic run has been over for a while. A replica that has not noticed is frozen.
    RunFinished,
    /// The sender is dropped once the ranks have been sent the signal.
    SignalRanks(Signal, Sender<()>),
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
