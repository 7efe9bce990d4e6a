//! One connection to a store.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use super::protocol::{self, KEY_EXISTS, MAX_KEY, MAX_VALUE, Request, WAIT_CANCELLED};
use crate::clock::{Deadline, LONGEST_NAP};
use crate::error::{ensure, error};
use crate::net::{self, ConnectionId, Token};
use crate::os::limits::is_exhaustion;
use crate::{Error, Result};

/// How long the other end may take to show that it is a store, on a first connection and on a second.
const HANDSHAKE: Duration = Duration::from_secs(4);
const SECOND_HANDSHAKE: Duration = Duration::from_secs(2);

/// A counter that stays at 0. Its value shows that the store has served all earlier requests, and older
/// stores, such as that of PyTorch 2.4, have no ping for that.
const ALWAYS_ZERO: &[u8] = b"/devicemesh/zero";

/// How long the store may take to cancel a wait that has timed out.
const CANCEL: Duration = Duration::from_secs(2);

pub(crate) struct Client {
    stream: TcpStream,
    store: SocketAddr,
    local_ip: IpAddr,
    /// How long the store may take over a request that waits for no other rank.
    patience: Duration,
}

impl Client {
    /// Connects, and keeps trying for `timeout`, since the store's host may start after us.
    pub fn connect(host: &str, port: u16, token: Option<Token>, timeout: Duration) -> Result<Self> {
        let (deadline, mut limit) = (Deadline::after(timeout), HANDSHAKE);
        let (store, cause) = loop {
            let client = Self::dial(host, port, timeout, &deadline)?;
            let cause = match deadline.during(limit, || client.greet(token, limit)) {
                Ok(()) => return Ok(client),
                Err(cause) => cause,
            };
            // The link may have gone down just after the connection was made. A new one waits for it.
            let may_be_down = net::is_unreachable(&cause) && limit == HANDSHAKE;
            // A proxy, such as that of Docker's published ports, hangs up until the store is there.
            if !(may_be_down || net::is_hang_up(&cause)) || deadline.has_passed() {
                break (client.store, cause);
            }
            limit = if may_be_down { SECOND_HANDSHAKE } else { limit };
            thread::sleep(deadline.nap());
        };
        let silent = net::is_unreachable(&cause);
        let found =
            if silent { "no reply; rank 0 may be stopped".into() } else { cause.to_string() };
        let error = error!(
            Environment,
            "what listens on {store} does not answer as a store of this job ({found}); all ranks \
             need the same DEVICEMESH_TOKEN, if any, and if another program uses port {port}, \
             choose a free one with --master-port or MASTER_PORT"
        );
        Err(if silent { error.blaming(0) } else { error })
    }

    fn dial(host: &str, port: u16, timeout: Duration, deadline: &Deadline) -> Result<Self> {
        let dial = || {
            let stream = net::dial_until(host, port, deadline)?;
            let patience = timeout.max(HANDSHAKE);
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(patience))?;
            let (store, local_ip) = (stream.peer_addr()?, stream.local_addr()?.ip());
            io::Result::Ok(Self { stream, store, local_ip, patience })
        };
        dial().map_err(|refusal| {
            if is_exhaustion(&refusal) {
                return Error::system("connect to the store", refusal);
            }
            error!(
                Timeout,
                "no store answered on {host} port {port} within {timeout:?}: {refusal}; check \
                 MASTER_ADDR and MASTER_PORT, and that rank 0 has started"
            )
            .blaming(0)
        })
    }

    fn greet(&self, token: Option<Token>, limit: Duration) -> io::Result<()> {
        if let Some(token) = token {
            let (deadline, id) = (Deadline::after(limit), ConnectionId::default());
            net::handshake(&self.stream, token, id, &|| !deadline.has_passed())?;
        }
        self.stream.set_read_timeout(Some(LONGEST_NAP))?;
        self.send_confirmed(Request::Validate, limit)
    }

    pub fn address(&self) -> SocketAddr {
        self.store
    }

    /// Our address on the route to the store, which is where peers can reach us too.
    pub fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    /// Stores `value`. It has arrived when this returns, so the process may exit at once.
    pub fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.exchange(key, &[value], |client, key| {
            client.send_confirmed(Request::Set { key, value }, client.patience)
        })
    }

    /// Waits for `key` to be set. `None` means that `timeout` passed first.
    pub fn get(&mut self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.exchange(key, &[], |client, key| {
            if !client.wait(key, timeout)? {
                return Ok(None);
            }
            client.send(&[Request::Get { key }])?;
            client.receive_blob().map(Some)
        })
    }

    /// Adds to a counter that starts at 0, and returns the sum.
    pub fn add(&mut self, key: &str, amount: i64) -> Result<i64> {
        self.exchange(key, &[], |client, key| {
            client.send(&[Request::Add { key, amount }])?;
            client.receive(client.patience).map(i64::from_le_bytes)
        })
    }

    /// Stores `desired` if the key holds `expected`, and returns what it holds afterwards.
    ///
    /// A missing key matches an empty `expected`. For any other, it stays missing and `expected`
    /// comes back, as in PyTorch.
    pub fn compare_set(&mut self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.exchange(key, &[expected, desired], |client, key| {
            client.send(&[Request::CompareSet { key, expected, desired }])?;
            client.receive_blob()
        })
    }

    /// Checks sizes, runs one conversation about `key`, and explains its failure.
    fn exchange<T>(
        &mut self,
        key: &str,
        values: &[&[u8]],
        talk: impl FnOnce(&Self, &[u8]) -> io::Result<T>,
    ) -> Result<T> {
        tracing::trace!("a request to the store");
        let wire_key = protocol::wire_key(key);
        ensure!(wire_key.len() <= MAX_KEY, "a store key of {} bytes is too long", key.len());
        for len in values.iter().map(|value| value.len()) {
            ensure!(len <= MAX_VALUE, "{key:?} has {len} bytes, but the store takes {MAX_VALUE}");
        }
        talk(self, &wire_key).map_err(|cause| {
            // A reply that came late would be taken for the answer to the next request.
            let _ = self.stream.shutdown(Shutdown::Both);
            self.explain(cause)
        })
    }

    fn explain(&self, cause: io::Error) -> Error {
        let Self { store, patience, .. } = self;
        if cause.kind() == io::ErrorKind::TimedOut {
            error!(
                Timeout,
                "the store at {store}, on the host of rank 0, did not answer within {patience:?}"
            )
            .blaming(0)
        } else {
            error!(
                System,
                "lost the store at {store} ({cause}); its host, the launcher or else rank 0, has \
                 probably ended"
            )
        }
    }

    /// Whether `key` came to exist within `timeout`.
    fn wait(&self, key: &[u8], timeout: Duration) -> io::Result<bool> {
        self.send(&[Request::Wait { key }])?;
        if !timeout.is_zero() {
            match self.expect([KEY_EXISTS], timeout) {
                Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {}
                reply => return reply.map(|()| true),
            }
        }
        self.send(&[Request::CancelWait])?;
        match self.receive(CANCEL)? {
            [WAIT_CANCELLED] => Ok(false),
            [KEY_EXISTS] => self.expect([WAIT_CANCELLED], self.patience).map(|()| true),
            _ => Err(unexpected_reply()),
        }
    }

    fn send(&self, requests: &[Request<'_>]) -> io::Result<()> {
        let mut bytes = Vec::new();
        requests.iter().for_each(|request| request.encode(&mut bytes));
        // Linux reports the end of a socket's timeout as `EAGAIN`.
        (&self.stream).write_all(&bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => cause,
        })
    }

    /// Sends a request that has no reply, and learns that it was served.
    fn send_confirmed(&self, request: Request<'_>, limit: Duration) -> io::Result<()> {
        self.send(&[request, Request::Add { key: ALWAYS_ZERO, amount: 0 }])?;
        self.expect(0_i64.to_le_bytes(), limit)
    }

    fn expect<const N: usize>(&self, reply: [u8; N], limit: Duration) -> io::Result<()> {
        if self.receive(limit)? == reply { Ok(()) } else { Err(unexpected_reply()) }
    }

    fn receive<const N: usize>(&self, limit: Duration) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes, limit).map(|()| bytes)
    }

    fn receive_blob(&self) -> io::Result<Vec<u8>> {
        let header = self.receive(self.patience)?;
        let mut blob = vec![0; protocol::blob_len(header, MAX_VALUE).ok_or_else(unexpected_reply)?];
        self.fill(&mut blob, self.patience).map(|()| blob)
    }

    fn fill(&self, mut bytes: &mut [u8], limit: Duration) -> io::Result<()> {
        use io::ErrorKind::{Interrupted, TimedOut, UnexpectedEof, WouldBlock};
        let deadline = Deadline::after(limit);
        while !bytes.is_empty() {
            match (&self.stream).read(bytes) {
                Ok(0) => return Err(io::Error::new(UnexpectedEof, "the connection was closed")),
                Ok(len) => bytes = &mut bytes[len..],
                Err(cause) if !matches!(cause.kind(), WouldBlock | Interrupted) => {
                    return Err(cause);
                }
                Err(_) if deadline.has_passed() => return Err(TimedOut.into()),
                Err(_) => {}
            }
        }
        Ok(())
    }
}

fn unexpected_reply() -> io::Error {
    io::Error::other("an unexpected reply")
}
