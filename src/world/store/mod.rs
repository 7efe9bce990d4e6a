//! The key-value store through which ranks find each other.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, so one [`Client`] serves whether the [`Server`]
//! is our launcher's, rank 0's, or the one that torchrun already runs on `MASTER_PORT`. Ours
//! requires the handshake of `net`, if the job has a token.

mod client;
mod launcher;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub(crate) use client::Client;
pub(crate) use launcher::{FIRST_CAUSE, LauncherStore, Notice, SAVES_ON_SIGTERM};
pub(crate) use server::Server;
