//! What the coordinator knows of one replica's processes.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use super::protocol::{Id, Standing};
use super::wire::{FromCoordinator, Join, Key, View};
use crate::clock::Stopwatch;
use crate::net::frame;

/// The connections of one replica's ranks.
pub(super) struct Connections {
    /// As in "replica 2".
    pub name: String,
    pub ranks: Vec<Option<Connection>>,
    pub id: Option<Id>,
    /// A hello that waits until all ranks are there.
    pub hello: Option<Standing>,
    pub presence: Presence,
    /// The replica that heals this one.
    pub healing: Option<(Key, Id)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Absent,
    /// The protocol has had its hello.
    Present,
    /// A rank has ended, and the others are about to.
    Dead,
}

pub(super) struct Connection {
    pub stream: Arc<TcpStream>,
    pub join: Join,
    /// `None` before the first ping.
    pub silence: Option<Stopwatch>,
    /// The last one that was sent.
    pub view: Option<View>,
}

impl Connections {
    pub fn new(name: String, size: usize) -> Self {
        let ranks = (0..size).map(|_| None).collect();
        Self { name, ranks, id: None, hello: None, presence: Presence::Absent, healing: None }
    }

    /// The first rank that has not been heard within the `deadline`.
    pub fn silent_rank(&self, deadline: Duration) -> Option<usize> {
        // Each stopwatch must be looked at, or it takes the coordinator to have been stopped.
        let ranks = self.ranks.iter().enumerate();
        ranks
            .filter(|(_, rank)| rank.as_ref().is_none_or(|it| it.is_silent(deadline)))
            .map(|(rank, _)| rank)
            .min()
    }

    pub fn tell_first(&self, message: &FromCoordinator) {
        self.ranks[0].iter().for_each(|first| first.send(message));
    }

    pub fn tell_all(&self, message: &FromCoordinator) {
        self.ranks.iter().flatten().for_each(|rank| rank.send(message));
    }
}

impl Connection {
    pub fn is_silent(&self, deadline: Duration) -> bool {
        self.silence.as_ref().is_none_or(|silence| silence.elapsed() > deadline)
    }

    /// A rank that takes nothing gets nothing more on this connection, and so makes a new one.
    pub fn send(&self, message: &FromCoordinator) {
        if frame::send(&*self.stream, message).is_err() {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Where this rank can reach one that listens at `address`. One that listens on all addresses is on our host.
    pub fn route_to(&self, address: SocketAddr) -> SocketAddr {
        match self.stream.local_addr() {
            Ok(ours) if address.ip().is_unspecified() => {
                (ours.ip().to_canonical(), address.port()).into()
            }
            _ => address,
        }
    }
}

/// This ends the thread that reads it.
impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
