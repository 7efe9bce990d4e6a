//! A process's one door for data, and the connections that wait there for their groups.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::net::Door;
use crate::world::Network;

pub(super) struct Switchboard {
    door: Door,
    lines: Arc<Mutex<Lines>>,
}

#[derive(Default)]
struct Lines {
    issued: u64,
    /// For each group's ticket, the connections of its members.
    waiting: HashMap<u64, HashMap<u64, TcpStream>>,
}

/// A group's place at the switchboard. Callers give its number, and their own as members.
pub(super) struct Ticket {
    pub number: u64,
    pub address: SocketAddr,
    lines: Arc<Mutex<Lines>>,
}

impl Switchboard {
    pub fn open(Network { ip, token, .. }: Network) -> Result<Self> {
        let lines = Arc::<Mutex<Lines>>::default();
        let shared = Arc::clone(&lines);
        let admit = move |stream, [ticket, member]: [u64; 2]| {
            shared.lock().waiting.get_mut(&ticket).map(|group| group.insert(member, stream));
        };
        let door =
            (TcpListener::bind((ip, 0)).and_then(|it| Door::open(it, Some(token), admit)))
                .map_err(|cause| Error::system(format!("listen for other hosts on {ip}"), cause))?;
        Ok(Self { door, lines })
    }

    pub fn ticket(&self) -> Ticket {
        let lines = &mut *self.lines.lock();
        lines.issued += 1;
        lines.waiting.insert(lines.issued, HashMap::new());
        Ticket {
            number: lines.issued,
            address: self.door.address(),
            lines: Arc::clone(&self.lines),
        }
    }
}

impl Ticket {
    pub fn claim(&self, member: usize) -> Option<TcpStream> {
        self.lines.lock().waiting.get_mut(&self.number)?.remove(&(member as u64))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.lines.lock().waiting.remove(&self.number);
    }
}
