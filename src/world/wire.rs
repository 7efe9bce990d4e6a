//! The messages between a rank and the hub: a `u32` length, then that many bytes of postcard.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ledger::{Entry, LedgerId};
use crate::error::{Error, Result, error};

/// The most that a connection may send before it has shown the job's token.
pub(super) const MAX_HELLO: usize = 1 << 10;
pub(super) const MAX_MESSAGE: usize = 1 << 28;

/// How to reach the hub of this attempt at the job.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Invitation {
    pub address: SocketAddr,
    pub token: [u8; 16],
}

/// A rank's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub token: [u8; 16],
    pub rank: usize,
    pub size: usize,
    pub host: String,
    pub pid: u32,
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
    /// The sender has waited this long for its meeting, and gives up.
    Overdue(Duration),
    Fail(Error),
    Goodbye,
    /// With the group's name and ranks.
    OpenLedger(LedgerId, String, Vec<usize>),
    Entries(Vec<(LedgerId, Vec<Entry>)>),
    /// Asks who still answers, ahead of `Stuck`.
    RollCall,
    Present,
    /// The sender has waited this long in this call, and gives up.
    Stuck(String, Duration),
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
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|cause| error!(System, "cannot encode a message: {cause}"))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(Mismatch, "cannot read a peer's message ({cause}); do all ranks run one program?")
    })
}

pub(super) fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    stream.write_all(&frame)
}

pub(super) fn receive<T: DeserializeOwned>(mut stream: impl Read, limit: usize) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > limit {
        return Err(io::Error::other(format!("a message of {length} bytes exceeds {limit}")));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
