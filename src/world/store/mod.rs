//! The key-value store where ranks meet.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, so one [`Client`] serves whether the [`Server`]
//! is our launcher's, rank 0's, or the one that torchrun already runs on `MASTER_PORT`. Ours
//! stands behind a door, if the job has a token.

mod client;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub(crate) use client::Client;
pub(crate) use server::Server;

/// The key under which supervised ranks leave the job's first failure for the launcher.
pub(crate) const FIRST_CAUSE: &str = "devicemesh/first-cause";

/// The key that supervised ranks set if they need time to save after SIGTERM.
pub(crate) const SAVES_ON_SIGTERM: &str = "devicemesh/saves-on-sigterm";
