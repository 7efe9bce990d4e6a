//! The messages between a rank and the hub.

use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::host::Whereabouts;
use super::journal::Position;
use super::ledger::{Entry, LedgerId};
use crate::error::{Error, Result, error};
use crate::net::Token;

/// How to reach the hub of this attempt at the job.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Invitation {
    pub address: SocketAddr,
    /// Only if the job was given none.
    pub token: Option<Token>,
    /// It tells jobs apart.
    pub job: u64,
    pub first_rank: Whereabouts,
}

/// A rank's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub rank: usize,
    pub size: usize,
    pub whereabouts: Whereabouts,
}

/// A rank's request to swap notes with some others. All of them must ask for the same `purpose`.
#[derive(Serialize, Deserialize)]
pub(super) struct Meeting {
    pub members: Vec<usize>,
    /// Completes "rank 3 wants to ...".
    pub purpose: String,
    pub note: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToHub {
    Meet(Meeting),
    Fail(Error),
    Goodbye,
    /// With the group's name and ranks.
    OpenLedger(LedgerId, String, Vec<usize>),
    Entries(Vec<(LedgerId, Vec<Entry>)>),
    /// The sender has waited this long in this call, or else in its meeting, and gives up.
    Stuck(Option<String>, Duration),
    /// Asks where all ranks are.
    Inquire,
    /// Answers a roll call.
    Present(Position),
    Ping,
    /// Text for the trace.
    Trace(String),
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromHub {
    /// The notes of all members, in the members' order.
    Met(Vec<Vec<u8>>),
    Failed(Error),
    Left(usize),
    /// How many of the receiver's calls on a group are matched.
    Matched(LedgerId, u64),
    RollCall,
    Report(String),
    Pong,
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| error!(System, "cannot encode a message: {cause}"))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(Mismatch, "cannot read a peer's message ({cause}); do all ranks run one program?")
    })
}

#[test]
fn damaged_messages_cause_no_panic_and_take_little_memory() {
    use super::journal::Line;
    use crate::net::fuzz;

    let (cause, line) =
        (error!(Timeout, "late").blaming(1), Line { awaited: vec![1], ..Line::default() });
    fuzz::messages(&[Hello {
        rank: 1,
        size: 2,
        whereabouts: Whereabouts { host: "b".into(), pid: 7 },
    }]);
    fuzz::messages(&[
        ToHub::Meet(Meeting { members: vec![0, 1], purpose: "meet".into(), note: vec![1, 2] }),
        ToHub::Fail(cause.clone()),
        ToHub::Entries(Vec::new()),
        ToHub::Stuck(Some("barrier".into()), Duration::MAX),
        ToHub::Present(Position { open: vec![line.clone()], finished: vec![line; 2] }),
    ]);
    fuzz::messages(&[
        FromHub::Met(vec![vec![1], vec![]]),
        FromHub::Failed(cause),
        FromHub::Left(3),
    ]);
}
