//! A process's one listener for data connections. An accepted connection waits here until its group
//! claims it.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::net::{self, Listener};
use crate::world::Network;

pub(super) struct Acceptor {
    listener: Listener,
    unclaimed: Arc<Mutex<Unclaimed>>,
}

#[derive(Default)]
struct Unclaimed {
    issued: u64,
    /// How many connections the groups that have tickets may make in all.
    connections: usize,
    /// The accepted connections, by their group's ticket and then by the member that made them.
    waiting: HashMap<u64, HashMap<u64, TcpStream>>,
}

/// A group's registration with the acceptor. A member that connects gives this number, and its own
/// index in the group.
pub(super) struct Ticket {
    pub number: u64,
    peers: usize,
    acceptor: Arc<Acceptor>,
}

impl Acceptor {
    pub fn open(Network { ip, token, .. }: Network) -> Result<Self> {
        let unclaimed = Arc::<Mutex<Unclaimed>>::default();
        let shared = Arc::clone(&unclaimed);
        let admit = move |stream, [ticket, member]: [u64; 2]| {
            shared.lock().waiting.get_mut(&ticket).map(|group| group.insert(member, stream));
        };
        let listener = (TcpListener::bind((ip, 0))
            .and_then(|it| Listener::open(it, Some(token), admit)))
        .map_err(|cause| Error::system(format!("listen for other hosts on {ip}"), cause))?;
        Ok(Self { listener, unclaimed })
    }

    /// For a group in which this rank has so many `peers`.
    pub fn ticket(self: Arc<Self>, peers: usize) -> Ticket {
        let mut unclaimed = self.unclaimed.lock();
        unclaimed.issued += 1;
        unclaimed.connections += peers;
        let (number, connections) = (unclaimed.issued, unclaimed.connections);
        unclaimed.waiting.insert(number, HashMap::new());
        drop(unclaimed);
        // A limit that stays too low is no error yet, since a pair may never connect.
        let _ = net::reserve_files(connections, "the groups");
        Ticket { number, peers, acceptor: self }
    }
}

impl Ticket {
    pub fn address(&self) -> SocketAddr {
        self.acceptor.listener.address()
    }

    /// `None` until `member` has connected. It is an error if the listener cannot accept it.
    pub fn claim(&self, member: usize) -> io::Result<Option<TcpStream>> {
        let Acceptor { listener, unclaimed } = &*self.acceptor;
        let waiting = &mut unclaimed.lock().waiting;
        match waiting.get_mut(&self.number).and_then(|group| group.remove(&(member as u64))) {
            None => listener.check().map(|()| None),
            stream => Ok(stream),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut unclaimed = self.acceptor.unclaimed.lock();
        unclaimed.waiting.remove(&self.number);
        unclaimed.connections -= self.peers;
    }
}
