//! A process's one listener for data connections. An accepted connection waits here until its group
//! claims it.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::net::Listener;
use crate::world::Network;

pub(super) struct Acceptor {
    listener: Listener,
    unclaimed: Arc<Mutex<Unclaimed>>,
}

#[derive(Default)]
struct Unclaimed {
    issued: u64,
    /// The accepted connections, by their group's ticket and then by the member that made them.
    waiting: HashMap<u64, HashMap<u64, TcpStream>>,
}

/// A group's registration with the acceptor. A member that connects gives this number, and its own
/// index in the group.
pub(super) struct Ticket {
    pub number: u64,
    pub address: SocketAddr,
    unclaimed: Arc<Mutex<Unclaimed>>,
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

    pub fn ticket(&self) -> Ticket {
        let unclaimed = &mut *self.unclaimed.lock();
        unclaimed.issued += 1;
        unclaimed.waiting.insert(unclaimed.issued, HashMap::new());
        Ticket {
            number: unclaimed.issued,
            address: self.listener.address(),
            unclaimed: Arc::clone(&self.unclaimed),
        }
    }
}

impl Ticket {
    pub fn claim(&self, member: usize) -> Option<TcpStream> {
        self.unclaimed.lock().waiting.get_mut(&self.number)?.remove(&(member as u64))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.unclaimed.lock().waiting.remove(&self.number);
    }
}
