//! The errors for calls that do not go together. The CPU's transports find such calls themselves,
//! and the check of fingerprints finds them for NCCL.

use std::fmt::Display;

use super::tag::{ModelTag, describe_differences};
use crate::error::{Error, error, who_did_what};

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// A call with its number and its group, for messages. Only collectives are numbered.
pub(super) fn describe(call: &str, number: Option<u64>, group: &str) -> String {
    match number {
        Some(number) => format!("{call}, #{number} on group {group:?}"),
        None => format!("{call} on group {group:?}"),
    }
}

/// `calls` has the call of each of `ranks` in words, and its tag.
pub(super) fn calls_differ(
    number: u64,
    group: &str,
    ranks: &[usize],
    calls: impl Iterator<Item = (String, Option<ModelTag>)>,
) -> Error {
    let calls = describe_differences(&Vec::from_iter(calls));
    let deeds = ranks.iter().zip(calls).map(|(&rank, call)| (rank, format!("called {call}")));
    error!(Mismatch, "collective #{number} on group {group:?} differs: {}", who_did_what(deeds))
}

pub(super) fn amounts_differ(
    group: &str,
    [from, to]: [usize; 2],
    [sent, wanted]: [&str; 2],
) -> Error {
    error!(Mismatch, "on group {group:?}, rank {from} sent {sent}, but rank {to} expected {wanted}")
}

/// The error for a transfer whose `peer` is itself waiting for `rank`: in this `half` of another
/// transfer, or in a collective if `half` is `None`.
pub(super) fn deadlock(
    [rank, peer]: [usize; 2],
    call: impl Display,
    half: Option<Direction>,
) -> Error {
    let theirs = match half {
        None => "is in a collective",
        Some(Direction::Send) => "is sending to it too; use send_recv to swap",
        Some(Direction::Receive) => "is receiving from it too; use send_recv to swap",
    };
    error!(Mismatch, "rank {rank} waits for rank {peer} in {call}, but rank {peer} {theirs}")
}

pub(super) fn left_behind([rank, gone]: [usize; 2], call: impl Display) -> Error {
    error!(RankFailed, "rank {gone} left the job while rank {rank} waited for it in {call}")
        .blaming(gone)
}
