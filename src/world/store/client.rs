//! One connection to a store.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::protocol::{self, KEY_EXISTS, MAX_KEY, MAX_VALUE, Request, WAIT_CANCELLED};
use crate::error::{ensure, error};
use crate::net::{self, ConnectionId, Token};
use crate::{Error, Result};

/// How long the other end may take to show that it is a store.
const HANDSHAKE: Duration = Duration::from_secs(4);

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
        let dialled = net::dial(host, port, timeout).and_then(|it| Ok((it.peer_addr()?, it)));
        let (store, stream) = dialled.map_err(|refusal| {
            error!(
                Timeout,
                "no store answered on {host} port {port} within {timeout:?}: {refusal}; check \
                 MASTER_ADDR and MASTER_PORT, and that rank 0 has started"
            )
            .blaming(0)
        })?;
        Self::greet(stream, store, token, timeout.max(HANDSHAKE))
    }

    fn greet(
        stream: TcpStream,
        store: SocketAddr,
        token: Option<Token>,
        patience: Duration,
    ) -> Result<Self> {
        let start = Instant::now();
        let handshake = || {
            if let Some(token) = token {
                net::handshake(&stream, token, ConnectionId::default(), &|| {
                    start.elapsed() < HANDSHAKE
                })?;
            }
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(patience))?;
            stream.set_read_timeout(Some(HANDSHAKE))?;
            let client = Self { local_ip: stream.local_addr()?.ip(), stream, store, patience };
            client.send_confirmed(Request::Validate)?;
            client.stream.set_read_timeout(Some(patience))?;
            io::Result::Ok(client)
        };
        handshake().map_err(|cause| {
            let port = store.port();
            let silent = timed_out(&cause) || cause.kind() == io::ErrorKind::TimedOut;
            let found = if silent { "no reply; rank 0 may be stopped".into() } else { cause.to_string() };
            let error = error!(
                Environment,
                "what listens on {store} does not answer as a store of this job ({found}); all ranks \
                 need the same DEVICEMESH_TOKEN, if any, and if another program uses port {port}, \
                 choose a free one with --master-port or MASTER_PORT"
            );
            if silent { error.blaming(0) } else { error }
        })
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
            client.send_confirmed(Request::Set { key, value })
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
            client.receive().map(i64::from_le_bytes)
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
        if timed_out(&cause) {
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
            self.stream.set_read_timeout(Some(timeout))?;
            let reply = self.expect([KEY_EXISTS]);
            self.stream.set_read_timeout(Some(self.patience))?;
            if !reply.as_ref().is_err_and(timed_out) {
                return reply.map(|()| true);
            }
        }
        self.send(&[Request::CancelWait])?;
        self.stream.set_read_timeout(Some(CANCEL))?;
        let reply = self.receive();
        self.stream.set_read_timeout(Some(self.patience))?;
        match reply? {
            [WAIT_CANCELLED] => Ok(false),
            [KEY_EXISTS] => self.expect([WAIT_CANCELLED]).map(|()| true),
            _ => Err(unexpected_reply()),
        }
    }

    fn send(&self, requests: &[Request<'_>]) -> io::Result<()> {
        let mut bytes = Vec::new();
        requests.iter().for_each(|request| request.encode(&mut bytes));
        (&self.stream).write_all(&bytes)
    }

    /// Sends a request that has no reply, and a ping to learn that it was served.
    fn send_confirmed(&self, request: Request<'_>) -> io::Result<()> {
        let nonce = u32::from_le_bytes(*b"mesh");
        self.send(&[request, Request::Ping { nonce }])?;
        self.expect(nonce.to_le_bytes())
    }

    fn expect<const N: usize>(&self, reply: [u8; N]) -> io::Result<()> {
        if self.receive()? == reply { Ok(()) } else { Err(unexpected_reply()) }
    }

    fn receive<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn receive_blob(&self) -> io::Result<Vec<u8>> {
        let len = protocol::blob_len(self.receive()?, MAX_VALUE).ok_or_else(unexpected_reply)?;
        let mut blob = vec![0; len];
        self.fill(&mut blob).map(|()| blob)
    }

    fn fill(&self, bytes: &mut [u8]) -> io::Result<()> {
        (&self.stream).read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("the connection was closed"),
            _ => cause,
        })
    }
}

/// Linux reports the end of a socket's timeout as `EAGAIN`.
fn timed_out(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::WouldBlock
}

fn unexpected_reply() -> io::Error {
    io::Error::other("an unexpected reply")
}
