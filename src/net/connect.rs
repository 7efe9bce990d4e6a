//! Connecting to a host, and trying again while its name, its listener or the link to it is missing.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::address::resolve;
use super::listener::{CROWDED_LIMIT, ConnectionId, GREETING, handshake};
use super::token::Token;
use super::{is_hang_up, is_unreachable};
use crate::clock::{Deadline, LONGEST_NAP};
use crate::os::limits::is_exhaustion;

/// How long one address may take to accept. TCP sends a lost first packet again after a second.
const ATTEMPT: Duration = Duration::from_millis(2500);
/// How long an address may take over the handshake, while there are others to try.
const ONE_OF_SEVERAL: Duration = Duration::from_secs(4);
/// How long a resolver takes to give up on all its servers.
const LOOKUP: Duration = Duration::from_secs(30);
/// How long a job that listens already takes to show that.
const GLANCE: Duration = Duration::from_millis(300);

/// Connects, and keeps trying until the `deadline`. The other host may start later, and its name may
/// resolve only then.
pub fn dial_until(host: &str, port: u16, deadline: &Deadline) -> io::Result<TcpStream> {
    retry(deadline, || {
        let once = |address| attempt(address, &|| !deadline.has_passed());
        let none = Err(ErrorKind::AddrNotAvailable.into());
        let addresses = deadline.during(LOOKUP, || resolve(host, port))?;
        addresses.into_iter().fold(none, |so_far, address| so_far.or_else(|_| once(address)))
    })
}

pub(super) fn resolve_within(
    host: &str,
    port: u16,
    timeout: Duration,
) -> io::Result<Vec<SocketAddr>> {
    let deadline = Deadline::after(timeout);
    retry(&deadline, || deadline.during(LOOKUP, || resolve(host, port)))
}

fn retry<T>(deadline: &Deadline, once: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let mut backoff = Duration::from_millis(1);
    loop {
        match once() {
            Err(cause) if !is_exhaustion(&cause) && !deadline.has_passed() => {}
            outcome => return outcome,
        }
        thread::sleep(backoff.min(deadline.nap()));
        backoff = LONGEST_NAP.min(backoff * 2);
    }
}

/// Connects to a listener that is up at one of `addresses`, and passes its handshake. It outlasts a
/// link that is down, for as long as `keep_waiting` allows, which is called after each nap. A refusal
/// is final, since it means that the listener has gone. The error is that of the first address.
pub fn connect(
    addresses: &[SocketAddr],
    token: Token,
    id: ConnectionId,
    keep_waiting: &dyn Fn() -> bool,
) -> io::Result<TcpStream> {
    let limit = if addresses.len() > 1 { ONE_OF_SEVERAL } else { Duration::MAX };
    let once = |address| {
        let (stream, deadline) = (attempt(address, keep_waiting)?, Deadline::after(limit));
        handshake(&stream, token, id, &|| keep_waiting() && !deadline.has_passed()).map(|()| stream)
    };
    loop {
        let (mut first_cause, mut may_pass) = (None, false);
        for &address in addresses {
            let start = Instant::now();
            let cause = match once(address) {
                Ok(stream) => return Ok(stream),
                Err(cause) => cause,
            };
            // A listener drops a slow peer, even one that was slow because it was stopped.
            let was_dropped = is_hang_up(&cause) && start.elapsed() >= CROWDED_LIMIT;
            // An interface that is down has lost its IPv6 addresses.
            let is_down = is_unreachable(&cause) || cause.kind() == ErrorKind::AddrNotAvailable;
            may_pass |= was_dropped || is_down;
            first_cause.get_or_insert(cause);
        }
        if !(may_pass && keep_waiting()) {
            return Err(first_cause.unwrap_or(ErrorKind::AddrNotAvailable.into()));
        }
        thread::sleep(LONGEST_NAP);
    }
}

/// Whether some job's listener greets at `address`.
pub(super) fn is_served(address: SocketAddr) -> bool {
    let (deadline, mut greeting) = (Deadline::after(GLANCE), [0; GREETING.len()]);
    let heard = attempt(address, &|| !deadline.has_passed()).and_then(|mut stream| {
        stream.set_read_timeout(Some(GLANCE))?;
        stream.read_exact(&mut greeting)
    });
    heard.is_ok() && greeting == GREETING
}

/// As `TcpStream::connect_timeout`, but in naps.
fn attempt(address: SocketAddr, keep_waiting: &dyn Fn() -> bool) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = TcpStream::from(socket_with(family, SocketType::STREAM, flags, None)?);
    match rustix::net::connect(&stream, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(cause.into()),
    }
    let (deadline, nap) = (Deadline::after(ATTEMPT), Timespec::try_from(LONGEST_NAP).ok());
    while retry_on_intr(|| poll(&mut [PollFd::new(&stream, PollFlags::OUT)], nap.as_ref()))? == 0 {
        if deadline.has_passed() || !keep_waiting() {
            return Err(io::Error::new(ErrorKind::TimedOut, "no reply"));
        }
    }
    sockopt::socket_error(&stream)??;
    // Redialling a local port where nobody listens yet can pick that very port as the source, and
    // TCP then connects the socket to itself.
    if stream.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    stream.set_nonblocking(false).map(|()| stream)
}
