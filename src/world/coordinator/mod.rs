//! The server in rank 0 to which every rank keeps one connection.
//!
//! A store cannot tell that a client has died, but a server that sees its connection close can. So
//! ranks use the store only to find the coordinator, which then spreads the first cause of a
//! failure, arranges meetings and runs the servers of [services](super::service). The
//! [`Membership`] holds the coordinator's state, and one thread serves all connections.

mod server;

use std::io;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use self::server::{Server, Shared};
use super::host::Whereabouts;
use super::membership::Membership;
use super::service::ServiceServer;
use super::wire::Invitation;
use crate::clock::Deadline;
use crate::error::{Error, Ranks, Result, error};
use crate::net::{self, Listener, Token};

/// Open files that rank 0 needs for other things than its ranks' connections.
const OTHER_FILES: usize = 32;

pub(super) struct Coordinator {
    shared: Arc<Shared>,
    listener: Listener,
    _server: Server,
    job: u64,
}

impl Coordinator {
    pub fn start(
        ip: IpAddr,
        size: usize,
        token: Token,
        timeout: Duration,
        services: Vec<Box<dyn ServiceServer>>,
    ) -> Result<Self> {
        net::reserve_files(size + OTHER_FILES, format_args!("the connections of {size} ranks"))?;
        let membership = Mutex::new(Membership::new(size, services));
        let shared = Arc::new(Shared { membership, changed: Condvar::new() });
        let listen = || -> io::Result<_> {
            let (server, admit) = Server::start(Arc::clone(&shared), timeout)?;
            let listener = TcpListener::bind((ip, 0))?;
            Ok((server, Listener::open(listener, Some(token), move |stream, _| admit(stream))?))
        };
        let (server, listener) =
            listen().map_err(|cause| Error::system(format!("listen for ranks on {ip}"), cause))?;
        Ok(Self { shared, listener, _server: server, job: token.derive(&Token::draw()?) as u64 })
    }

    pub fn invitation(&self) -> Invitation {
        let (address, first_rank) = (self.listener.address(), Whereabouts::here());
        Invitation { address, other_ips: Vec::new(), token: None, job: self.job, first_rank }
    }

    /// The error for ranks that have not arrived in time.
    pub fn absence_error(&self, waited: Duration) -> Error {
        let absent = self.shared.membership.lock().absent();
        error!(Timeout, "rank 0 waited {waited:?} for {} to join the job", Ranks(&absent))
            .blaming(absent.first().copied().unwrap_or(0))
    }

    /// Fails while it cannot accept a rank.
    pub fn check(&self) -> io::Result<()> {
        self.listener.check()
    }

    /// Waits until `done` holds or the job has failed. Returns false if the `timeout` passes first.
    pub fn wait(&self, done: fn(&Membership) -> bool, timeout: Duration) -> bool {
        let Shared { membership, changed } = &*self.shared;
        let is_over = |membership: &Membership| done(membership) || membership.has_failed();
        Deadline::after(timeout).wait_until(changed, &mut membership.lock(), is_over)
    }
}
