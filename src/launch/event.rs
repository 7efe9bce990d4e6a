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
    Rendezvous(FromRendezvous),
    /// No more of the ranks' output will be written.
    OutputDone,
}

impl Event {
    /// Turns an abort or a signal from the rendezvous into the [`Stop`] that it means here.
    pub fn normalized(self) -> Self {
        match self {
            Self::Rendezvous(FromRendezvous::Abort(cause)) => Self::Stop(Stop::Elsewhere(cause)),
            Self::Rendezvous(FromRendezvous::Signal(raw, host)) => Self::Stop(Stop::Signal(
                Signal::from_named_raw(raw).unwrap_or(Signal::TERM),
                Some(host),
            )),
            other => other,
        }
    }
}
