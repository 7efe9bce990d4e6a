//! The key-value store where ranks meet.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, so one [`Client`] serves whether the [`Server`]
//! is our launcher's, rank 0's, or the one that torchrun already runs on `MASTER_PORT`. Ours
//! stands behind a door, if the job has a token.

mod client;
mod launcher;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub(crate) use client::Client;
pub(crate) use launcher::{FIRST_CAUSE, LauncherStore, SAVES_ON_SIGTERM};
pub(crate) use server::Server;
