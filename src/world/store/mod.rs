//! The key-value store where ranks meet.
//!
//! It speaks the protocol of PyTorch's `TCPStore`, so one [`Client`] serves whether the [`Server`]
//! is our launcher's, rank 0's, or the one that torchrun already runs on `MASTER_PORT`.

mod client;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

use std::net::{SocketAddr, ToSocketAddrs};

pub(crate) use client::Client;
pub(crate) use server::Server;

use crate::{Error, Result};

/// The key under which supervised ranks leave the job's first failure for the launcher.
pub(crate) const FIRST_CAUSE: &str = "devicemesh/first-cause";

/// The addresses of `host`, IPv4 first, so that server and clients try them in the same order.
fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let mut addresses: Vec<_> = (host, port)
        .to_socket_addrs()
        .map_err(|cause| Error::system(format_args!("resolve the store's host {host:?}"), cause))?
        .collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
