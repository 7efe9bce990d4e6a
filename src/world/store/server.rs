//! The store's host: one thread that polls every connection, so a slow client holds up no other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

use super::protocol::{self, KEY_EXISTS, ParseError, Request, WAIT_CANCELLED};
use crate::error::error;
use crate::{Error, Result};

type Table = HashMap<Vec<u8>, Vec<u8>>;

/// A running store. Dropping it closes every connection and frees the port.
pub(crate) struct Server {
    address: SocketAddr,
    table: Arc<Mutex<Table>>,
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Listens on the address of `host` alone. Port 0 picks a free one.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        Self::start(listen(host, port)?).map_err(|cause| Error::system("start the store", cause))
    }

    fn start(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (stop, stopped) = UnixStream::pair()?;
        let table = Arc::default();
        let thread = thread::Builder::new().name("store".into()).spawn({
            let table = Arc::clone(&table);
            move || {
                if let Err(cause) = serve(&listener, &stopped, &table) {
                    tracing::error!(%cause, "the store cannot poll its connections");
                }
            }
        })?;
        Ok(Self { address, table, stop, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What `key` holds now.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.table.lock().get(&protocol::wire_key(key)).cloned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn listen(host: &str, port: u16) -> Result<TcpListener> {
    let mut refusal = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in super::resolve(host, port)? {
        match TcpListener::bind(address) {
            Ok(listener) => return Ok(listener),
            // Moving on to the next address would leave our clients talking to the port's owner.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                return Err(error!(
                    System,
                    "port {port} on {host} is already in use; end the job that holds it, or choose \
                     another with --master-port, --rdzv-endpoint or MASTER_PORT"
                ));
            }
            Err(cause) => refusal = cause,
        }
    }
    Err(error!(
        System,
        "cannot listen on {host} port {port}: {refusal}; the store needs an address of this host \
         and a port that it may use"
    ))
}

fn serve(listener: &TcpListener, stopped: &UnixStream, table: &Mutex<Table>) -> io::Result<()> {
    let mut connections: Vec<Connection> = Vec::new();
    loop {
        let mut fds =
            vec![PollFd::new(stopped, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        fds.extend(connections.iter().map(Connection::interest));
        retry_on_intr(|| poll(&mut fds, None))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let (stop, knock, mut ready) = (ready[0], ready[1], ready[2..].iter().copied());
        if stop {
            return Ok(());
        }

        let mut table = table.lock();
        connections.retain_mut(|c| ready.next() == Some(false) || c.advance(&mut table).is_ok());
        connections.iter_mut().for_each(|connection| connection.end_wait(&table));
        drop(table);
        if knock {
            admit(listener, &mut connections);
        }
    }
}

fn admit(listener: &TcpListener, connections: &mut Vec<Connection>) {
    match listener.accept() {
        Ok((stream, _)) => connections.extend(Connection::new(stream)),
        // Silent strays must not keep a rank out. The pause keeps us from spinning if none is left.
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => {
            connections.retain(|connection| connection.validated);
            thread::sleep(Duration::from_millis(10));
        }
        Err(_) => {}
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
        stream.set_nodelay(true)?;
        Ok(Self { stream, validated: false, awaited: None, inbox: vec![], outbox: vec![] })
    }

    /// A client is heard only once it has taken its replies, which bounds both buffers.
    fn interest(&self) -> PollFd<'_> {
        let events = if self.outbox.is_empty() { PollFlags::IN } else { PollFlags::OUT };
        PollFd::new(&self.stream, events)
    }

    /// Does all that needs no waiting.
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
            Request::Set { key, value } => {
                table.insert(key.into(), value.into());
            }
            Request::CompareSet { key, expected, desired } => {
                if table.get(key).map_or(&[][..], Vec::as_slice) == expected {
                    table.insert(key.into(), desired.into());
                }
                protocol::put_blob(reply, table.get(key).map_or(expected, Vec::as_slice));
            }
            Request::Get { key } => protocol::put_blob(reply, table.get(key).ok_or(HangUp)?),
            Request::Add { key, amount } => {
                let held = table.get(key).map_or(Some(0), |text| decimal(text));
                let sum = held.and_then(|held| held.checked_add(amount)).ok_or(HangUp)?;
                table.insert(key.into(), sum.to_string().into());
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
            Request::Ping { nonce } => reply.extend(nonce.to_le_bytes()),
        }
        Ok(())
    }

    fn end_wait(&mut self, table: &Table) {
        if self.awaited.take_if(|key| table.contains_key(key)).is_some() {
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
