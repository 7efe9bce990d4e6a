//! The store's server: one thread that polls every connection, so a slow client holds up no other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::protocol::{self, KEY_EXISTS, ParseError, Request, WAIT_CANCELLED};
use crate::net::{self, Listener, Reach, Token};
use crate::{Error, Result};

/// The most that keys and values take together. A job needs about 200 bytes for each rank and attempt.
const MAX_BYTES: usize = 256 << 20;

/// A running store. Dropping it closes every connection and frees the port.
pub(crate) struct Server {
    listener: Listener,
    table: Arc<Mutex<Table>>,
    /// A byte on this socket announces a new connection, and closing the socket stops the thread.
    waker: UnixStream,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Table {
    values: HashMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
}

impl Table {
    fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.values.get(key).map(Vec::as_slice)
    }

    fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<(), HangUp> {
        let cost = |value: &[u8]| key.len() + value.len() + 100;
        let bytes = self.bytes + cost(value) - self.get(key).map_or(0, cost);
        self.bytes = (bytes <= MAX_BYTES).then_some(bytes).ok_or(HangUp)?;
        self.values.insert(key.into(), value.into());
        Ok(())
    }
}

impl Server {
    /// Port 0 picks a free one.
    pub fn bind(host: &str, port: u16, reach: Reach, token: Option<Token>) -> Result<Self> {
        Self::start(net::listen(host, port, reach)?, token)
            .map_err(|cause| Error::system("start the store", cause))
    }

    fn start(listener: TcpListener, token: Option<Token>) -> io::Result<Self> {
        let ((waker, woken), (admitted, newcomers)) = (UnixStream::pair()?, mpsc::channel());
        let (mut wake_end, table) = (waker.try_clone()?, Arc::default());
        let admit = move |stream, _| _ = admitted.send(stream).map(|()| wake_end.write(&[0]));
        let listener = Listener::open(listener, token, admit)?;
        let thread = thread::Builder::new().name("store".into()).spawn({
            let table = Arc::clone(&table);
            move || {
                if let Err(cause) = serve(&woken, &newcomers, &table) {
                    tracing::error!(%cause, "the store cannot poll its connections");
                }
            }
        })?;
        Ok(Self { listener, table, waker, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.listener.address()
    }

    /// Fails while it cannot accept a client.
    pub fn check(&self) -> io::Result<()> {
        self.listener.check()
    }

    /// What `key` holds now.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.table.lock().get(&protocol::wire_key(key)).map(Vec::from)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.waker.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(
    mut waker: &UnixStream,
    newcomers: &Receiver<TcpStream>,
    table: &Mutex<Table>,
) -> io::Result<()> {
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let mut fds = vec![PollFd::new(waker, PollFlags::IN)];
        fds.extend(connections.iter().map(Connection::interest));
        retry_on_intr(|| poll(&mut fds, None))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (was_woken, mut ready) = (ready[0], ready[1..].iter().copied());
        if was_woken && waker.read(&mut [0; 64])? == 0 {
            return Ok(());
        }

        let mut table = table.lock();
        connections.retain_mut(|c| ready.next() == Some(false) || c.advance(&mut table).is_ok());
        connections.iter_mut().for_each(|connection| connection.end_wait(&table));
        connections.extend(newcomers.try_iter().flat_map(Connection::new));
    }
}

struct Connection {
    stream: TcpStream,
    validated: bool,
    /// The key of a wait that has not been answered.
    awaited: Option<Vec<u8>>,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

/// The client has left or broken the protocol. Either way, its connection is dropped.
struct HangUp;

impl Connection {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, validated: false, awaited: None, inbox: vec![], outbox: vec![] })
    }

    /// A client's requests are read only once it has taken its replies, which bounds both buffers.
    fn interest(&self) -> PollFd<'_> {
        let events = if self.outbox.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(&self.stream, events)
    }

    /// Reads, answers and writes as much as it can without waiting.
    fn advance(&mut self, table: &mut Table) -> Result<(), HangUp> {
        if self.outbox.is_empty() {
            let mut chunk = [0; 16 << 10];
            let len = transferred(self.stream.read(&mut chunk))?;
            self.inbox.extend_from_slice(&chunk[..len]);
        }
        let mut inbox = std::mem::take(&mut self.inbox);
        let mut unread = inbox.as_slice();
        while self.flush()? {
            match Request::parse(unread) {
                Ok((request, rest)) => {
                    self.answer(request, table)?;
                    unread = rest;
                }
                Err(ParseError::Incomplete) => break,
                Err(ParseError::Malformed) => return Err(HangUp),
            }
        }
        inbox.drain(..inbox.len() - unread.len());
        self.inbox = inbox;
        Ok(())
    }

    /// Whether every reply has left.
    fn flush(&mut self) -> Result<bool, HangUp> {
        if !self.outbox.is_empty() {
            let len = transferred(self.stream.write(&self.outbox))?;
            self.outbox.drain(..len);
        }
        Ok(self.outbox.is_empty())
    }

    fn answer(&mut self, request: Request<'_>, table: &mut Table) -> Result<(), HangUp> {
        let reply = &mut self.outbox;
        match request {
            Request::Validate => self.validated = true,
            _ if !self.validated => return Err(HangUp),
            Request::Set { key, value } => table.insert(key, value)?,
            Request::CompareSet { key, expected, desired } => {
                if table.get(key).unwrap_or_default() == expected {
                    table.insert(key, desired)?;
                }
                protocol::put_blob(reply, table.get(key).unwrap_or(expected));
            }
            Request::Get { key } => protocol::put_blob(reply, table.get(key).ok_or(HangUp)?),
            Request::Add { key, amount } => {
                let held = table.get(key).map_or(Some(0), decimal);
                let sum = held.and_then(|held| held.checked_add(amount)).ok_or(HangUp)?;
                table.insert(key, sum.to_string().as_bytes())?;
                reply.extend(sum.to_le_bytes());
            }
            Request::Wait { key } => {
                self.awaited = Some(key.into());
                self.end_wait(table);
            }
            Request::CancelWait => {
                self.awaited = None;
                reply.push(WAIT_CANCELLED);
            }
        }
        Ok(())
    }

    fn end_wait(&mut self, table: &Table) {
        if self.awaited.take_if(|key| table.get(key).is_some()).is_some() {
            self.outbox.push(KEY_EXISTS);
        }
    }
}

/// The bytes that a non-blocking read or write moved.
fn transferred(outcome: io::Result<usize>) -> Result<usize, HangUp> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(0),
        Ok(0) | Err(_) => Err(HangUp),
        Ok(len) => Ok(len),
    }
}

fn decimal(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}
