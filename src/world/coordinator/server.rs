//! The coordinator's thread. No socket blocks it, so a rank that is slow or stopped holds up no other.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;
use rustix::net::sockopt;

use crate::net::{self, frame};
use crate::world::membership::Membership;
use crate::world::wire::{FromCoordinator, Hello};

/// The `epoll` key of the socket that wakes the thread for a new connection. Connections have the
/// keys after it.
const WAKER: u64 = 0;

/// What the thread shares with those that wait for a change in it.
pub(super) struct Shared {
    pub membership: Mutex<Membership>,
    pub changed: Condvar,
}

/// The coordinator's thread. Dropping it sends the remaining messages, and closes every connection.
pub(super) struct Server {
    /// A byte on this socket announces a new connection, and closing the socket stops the thread.
    waker: UnixStream,
    thread: Option<JoinHandle<()>>,
}

struct EventLoop {
    shared: Arc<Shared>,
    timeout: Duration,
    epoll: OwnedFd,
    connections: HashMap<u64, Connection>,
    last_key: u64,
    /// The key of each rank's connection.
    keys: HashMap<usize, u64>,
}

struct Connection {
    stream: TcpStream,
    /// `None` until the rank has sent its [`Hello`].
    rank: Option<usize>,
    /// The bytes of a message that has not arrived whole.
    received: Vec<u8>,
    /// The bytes for which the socket has had no room.
    unsent: Vec<u8>,
}

impl Server {
    /// Starts the thread. The returned function hands it a connection that has passed the
    /// handshake.
    pub fn start(
        shared: Arc<Shared>,
        timeout: Duration,
    ) -> io::Result<(Self, impl Fn(TcpStream) + use<>)> {
        let ((waker, woken), (admitted, newcomers)) = (UnixStream::pair()?, mpsc::channel());
        let (wake_end, epoll) = (waker.try_clone()?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &woken, EventData::new_u64(WAKER), EventFlags::IN)?;
        let (connections, keys) = (HashMap::new(), HashMap::new());
        let mut event_loop =
            EventLoop { shared, timeout, epoll, connections, last_key: WAKER, keys };
        let thread =
            thread::Builder::new().name("devicemesh-coordinator".into()).spawn(move || {
                if let Err(cause) = event_loop.run(&woken, &newcomers) {
                    tracing::error!(%cause, "the coordinator cannot poll its connections");
                }
                event_loop.close();
            })?;
        let admit = move |stream| _ = admitted.send(stream).map(|()| (&wake_end).write(&[0]));
        Ok((Self { waker, thread: Some(thread) }, admit))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.waker.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl EventLoop {
    fn run(&mut self, mut waker: &UnixStream, newcomers: &Receiver<TcpStream>) -> io::Result<()> {
        let (mut events, mut chunk) = (Vec::with_capacity(1024), vec![0; 64 << 10]);
        let (shared, mut wake_up) = (Arc::clone(&self.shared), None::<Instant>);
        loop {
            let limit = wake_up.map(|time| time.saturating_duration_since(Instant::now()));
            let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
            retry_on_intr(|| {
                epoll::wait(&self.epoll, spare_capacity(&mut events), limit.as_ref())
            })?;

            let mut membership = shared.membership.lock();
            for event in events.drain(..) {
                let (key, flags) = (event.data.u64(), event.flags);
                if key != WAKER {
                    self.serve(key, flags, &mut chunk, &mut membership);
                } else if waker.read(&mut chunk)? == 0 {
                    return Ok(());
                }
            }
            // A connection that cannot be added to `epoll` is closed, and its rank reports that.
            newcomers.try_iter().for_each(|stream| _ = self.watch(stream));
            wake_up = membership.tick(Instant::now());
            let mail = membership.take_mail();
            drop(membership);
            self.send(mail);
            shared.changed.notify_all();
        }
    }

    fn watch(&mut self, stream: TcpStream) -> io::Result<()> {
        net::enable_keepalive(&stream, self.timeout)?;
        stream.set_nonblocking(true)?;
        self.last_key += 1;
        epoll::add(&self.epoll, &stream, EventData::new_u64(self.last_key), EventFlags::IN)?;
        let connection = Connection { stream, rank: None, received: vec![], unsent: vec![] };
        self.connections.insert(self.last_key, connection);
        Ok(())
    }

    fn serve(
        &mut self,
        key: u64,
        flags: EventFlags,
        chunk: &mut [u8],
        membership: &mut Membership,
    ) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        let was_known = connection.rank.is_some();
        let mut served = connection.receive(chunk, membership);
        if !was_known {
            self.keys.extend(connection.rank.map(|rank| (rank, key)));
        }
        if served.is_ok() && flags.contains(EventFlags::OUT) {
            served = connection.flush(&self.epoll, key, true);
        }
        if let Err(end) = served {
            self.disconnect(key, &end, membership);
        }
    }

    fn send(&mut self, mail: Vec<(usize, Vec<u8>)>) {
        for (rank, bytes) in mail {
            let Some(&key) = self.keys.get(&rank) else { continue };
            let Some(connection) = self.connections.get_mut(&key) else { continue };
            if !connection.unsent.is_empty() {
                connection.unsent.extend(bytes);
                continue;
            }
            connection.unsent = bytes;
            match connection.flush(&self.epoll, key, false) {
                // The socket gives this error only once. A later read would see a plain end, and
                // report a death.
                Err(end) if net::is_unreachable(&end) => {
                    let shared = Arc::clone(&self.shared);
                    self.disconnect(key, &end, &mut shared.membership.lock());
                    let mail = shared.membership.lock().take_mail();
                    self.send(mail);
                }
                // A later read finds the end too, after the rank's last messages.
                Err(_) => connection.unsent.clear(),
                Ok(()) => {}
            }
        }
    }

    fn disconnect(&mut self, key: u64, end: &io::Error, membership: &mut Membership) {
        let Some(Connection { stream, rank, .. }) = self.connections.remove(&key) else { return };
        // A child process may still hold the socket, which would keep it in the `epoll` set.
        let _ = epoll::delete(&self.epoll, &stream);
        let _ = stream.shutdown(Shutdown::Both);
        rank.into_iter().for_each(|rank| membership.lose(rank, end));
    }

    fn close(&mut self) {
        let mail = self.shared.membership.lock().take_last_mail();
        self.send(mail);
        self.connections.values().for_each(|it| _ = it.stream.shutdown(Shutdown::Both));
    }
}

impl Connection {
    /// Reads once, and gives the membership each message that is then complete.
    fn receive(&mut self, chunk: &mut [u8], membership: &mut Membership) -> io::Result<()> {
        // Otherwise the read would send an ACK of its own. That costs as much as the answer, which
        // can carry the ACK.
        sockopt::set_tcp_quickack(&self.stream, false)?;
        match self.stream.read(chunk) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(len) => self.received.extend_from_slice(&chunk[..len]),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(cause) => return Err(cause),
        }
        let mut unread = self.received.as_slice();
        while frame::is_complete(unread) {
            if let Some(rank) = self.rank {
                membership.hear(rank, frame::receive(&mut unread)?);
                continue;
            }
            let hello: Hello = frame::receive(&mut unread)?;
            let rank = hello.rank;
            if let Err(cause) = membership.admit(hello) {
                frame::send(&self.stream, &FromCoordinator::Failed(cause))?;
                return Err(ErrorKind::ConnectionRefused.into());
            }
            self.rank = Some(rank);
        }
        self.received.drain(..self.received.len() - unread.len());
        Ok(())
    }

    /// Writes what the socket has room for, and has `epoll` say when there is room for the rest.
    fn flush(&mut self, epoll: &OwnedFd, key: u64, awaited_room: bool) -> io::Result<()> {
        match self.stream.write(&self.unsent) {
            Ok(len) => drop(self.unsent.drain(..len)),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        let needs_room = !self.unsent.is_empty();
        if needs_room != awaited_room {
            let flags = if needs_room { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(epoll, &self.stream, EventData::new_u64(key), flags)?;
        }
        Ok(())
    }
}
