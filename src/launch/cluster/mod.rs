//! The launchers of a job on several hosts.
//!
//! Each launcher is a *node*, and keeps a connection to the *rendezvous*, a server in the launcher
//! of node 0. The rendezvous starts each attempt, passes on signals and failures, and gives all
//! nodes the same verdict.

mod rendezvous;
mod wire;

use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::Sender;
use std::thread;
use std::time::Duration;

use self::rendezvous::RendezvousServer;
use self::wire::{Connection, NodeSettings};
pub(super) use self::wire::{FromRendezvous, ToRendezvous};
use super::Job;
use super::event::Event;
use super::stop::Stop;
use crate::clock::Deadline;
use crate::error::{Result, error};
use crate::net::{self, ConnectionId, Reach, Token};
use crate::world;

/// One launcher's connection to the rendezvous, and on node 0 the rendezvous itself.
pub(super) struct Cluster {
    /// It is dropped first, which tells the rendezvous on node 0 to end.
    connection: Connection,
    _server: Option<RendezvousServer>,
}

impl Cluster {
    /// Each message from the rendezvous is sent to `events` as an [`Event::Rendezvous`], and so is
    /// the loss of the connection.
    pub fn join(job: &Job, events: Sender<Event>) -> Result<Self> {
        let (host, timeout) = (job.host.as_str(), world::timeout()?);
        let patience = job.join_timeout.unwrap_or(timeout);
        let token = Token::of(&format!("{:?} {:?}", job.id, world::token()));
        let listener = listen_if_first(job, patience)?;
        let own = listener.as_ref().and_then(|it| it.local_addr().ok());
        let route = own.map_or(host, |own| net::route_to_own(host, own));
        let rendezvous =
            listener.map(|it| RendezvousServer::start(it, job, token, timeout)).transpose()?;

        let stream = connect(route, job, token, patience)?;
        let settings = NodeSettings {
            host: world::host_name(),
            node: job.node_rank.or(rendezvous.as_ref().map(|_| 0)),
            nodes: job.nodes,
            ranks: job.ranks,
            max_restarts: job.max_restarts.unwrap_or(0),
            role: job.role.clone(),
            dialled: stream.peer_addr().ok().map(|address| address.ip().to_canonical()),
        };
        let mut first_host = host.escape_debug().to_string();
        let connection = Connection::open(stream, timeout, move |heard| {
            if let Ok(FromRendezvous::Start(attempt)) = &heard {
                first_host.clone_from(&attempt.first_host);
            }
            let lost = |fate| error!(RankFailed, "the launcher on host {first_host} {fate}");
            let said = heard.unwrap_or_else(|fate| FromRendezvous::Abort(lost(fate).blaming(0)));
            let _ = events.send(Event::Rendezvous(said));
        })?;
        connection.send(&ToRendezvous::Join(settings));
        Ok(Self { connection, _server: rendezvous })
    }

    /// Tells the other launchers of a stop that began here. They heed only the first.
    pub fn announce(&self, stop: &Stop) {
        match stop {
            Stop::Signal(signal, None) => self.tell(ToRendezvous::Signal(signal.as_raw())),
            Stop::ReaderLeft | Stop::OutputFailed(_) => {
                self.tell(ToRendezvous::OutputLost(stop.error()))
            }
            Stop::CannotGoOn(cause) => self.tell(ToRendezvous::Quit(cause.clone())),
            Stop::Signal(_, Some(_)) | Stop::OutputLostElsewhere(_) | Stop::Elsewhere(_) => {}
        }
    }

    pub fn tell(&self, message: ToRendezvous) {
        self.connection.send(&message);
    }
}

/// Connects to the rendezvous by `route`, which is the job's address or stands for it.
fn connect(route: &str, job: &Job, token: Token, patience: Duration) -> Result<TcpStream> {
    let (Job { host, port, .. }, deadline) = (job, Deadline::after(patience));
    loop {
        let stream = net::dial_until(route, *port, &deadline).map_err(|cause| {
            error!(
                Timeout,
                "no launcher answered on {host} port {port} within {patience:?}: {cause}; check the \
                 address, and that the one with --node-rank 0 has started there"
            )
        })?;
        match net::handshake(&stream, token, ConnectionId::default(), &|| !deadline.has_passed()) {
            Ok(()) => return Ok(stream),
            // A proxy hangs up until the rendezvous is there.
            Err(cause) if net::is_hang_up(&cause) && !deadline.has_passed() => {
                thread::sleep(deadline.nap());
            }
            Err(cause) => {
                return Err(error!(
                    Environment,
                    "what listens on {host} port {port} does not let this launcher in: {cause}; all \
                     hosts need the same --rdzv-id, and a port that no other program has"
                ));
            }
        }
    }
}

/// The listener for the rendezvous, if this launcher is that of node 0.
fn listen_if_first(job: &Job, patience: Duration) -> Result<Option<TcpListener>> {
    let listen = || net::listen(&job.host, job.port, Reach::AnyHost);
    match job.node_rank {
        Some(0) => listen().map(Some),
        Some(_) => Ok(None),
        None if !job.may_be_first => Ok(None),
        // A host goes by its name even where that leads to a service's address, as under torchrun.
        None if job.host == world::host_name() => Ok(listen().ok()),
        None => net::listen_if_own(&job.host, job.port, patience),
    }
}
