//! The launchers of a job on several hosts.
//!
//! Each launcher is a *node*, and keeps a connection to the *rendezvous*, a server in the launcher
//! of node 0. The rendezvous starts each attempt, passes on signals and failures, and gives all
//! nodes the same verdict.

mod rendezvous;
mod wire;

use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use self::rendezvous::RendezvousServer;
use self::wire::Connection;
pub(super) use self::wire::{FromRendezvous, NodeSettings, ToRendezvous};
use super::event::Event;
use super::stop::Stop;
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
    pub fn join(
        (host, port): (&str, u16),
        id: &str,
        mut settings: NodeSettings,
        timeout: Duration,
        events: Sender<Event>,
    ) -> Result<Self> {
        let token = Token::of(&format!("{id:?} {:?}", world::token()));
        let listener = match settings.node {
            Some(0) => Some(net::listen(host, port, Reach::AnyHost)?),
            Some(_) => None,
            // Only the host that has the address can listen on it, and that host becomes node 0.
            None => net::listen_if_own(host, port, timeout)?,
        };
        settings.node = settings.node.or(listener.as_ref().map(|_| 0));
        let own = listener.as_ref().and_then(|it| it.local_addr().ok());
        let route = own.map_or(host, |own| net::route_to_own(host, own));
        let rendezvous = listener
            .map(|it| RendezvousServer::start(it, host, &settings, token, timeout))
            .transpose()?;

        let stream = net::dial(route, port, timeout).map_err(|cause| {
            error!(
                Timeout,
                "no launcher answered on {host} port {port} within {timeout:?}: {cause}; check the \
                 address, and that the one with --node-rank 0 has started there"
            )
        })?;
        let start = Instant::now();
        net::handshake(&stream, token, ConnectionId::default(), &|| start.elapsed() < timeout).map_err(|cause| {
            error!(
                Environment,
                "what listens on {host} port {port} does not let this launcher in: {cause}; all hosts \
                 need the same --rdzv-id, and a port that no other program has"
            )
        })?;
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
            Stop::ReaderLeft | Stop::CannotGoOn(_) => self.tell(ToRendezvous::Quit(stop.error())),
            Stop::Signal(_, Some(_)) | Stop::Elsewhere(_) => {}
        }
    }

    pub fn tell(&self, message: ToRendezvous) {
        self.connection.send(&message);
    }
}
