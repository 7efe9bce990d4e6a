//! Comparing the calls of a group's members, for a transport that compares nothing itself.
//!
//! Each rank keeps a *log* of its calls on each group, with a running hash of the collectives. It
//! goes on without waiting, and reports a *fingerprint* (a count of collectives, and their hash) at
//! the end of a step, before it reads a result, and when it has been idle for a while. The
//! coordinator's *checker* answers once all members have reported the same fingerprint. So a step
//! costs the coordinator one message from and one to each rank, however many calls the step has.
//!
//! Members need not report at the same counts. A rank that is blocked says so, and the checker then
//! asks the other members for their hashes at that rank's count. The calls' descriptions travel
//! only after a difference.
//!
//! Sends and receives differ between members, so no common hash covers them. They ride in the reports,
//! and the checker pairs them up.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only NCCL needs these checks"))]

mod checker;
mod client;
mod log;
mod messages;
mod server;
#[cfg(test)]
mod tests;
mod transfers;

pub(crate) use self::client::Fingerprints;
#[cfg(feature = "cuda")]
pub(super) use self::{
    log::LogPosition,
    messages::{Half, Halves},
};
#[cfg(any(feature = "cli", feature = "cuda"))]
pub(crate) use self::{log::LoggedCall, messages::GroupId};
#[cfg(feature = "cli")]
pub(crate) use self::{log::Logs, messages::ToChecker, server::CheckerService};
