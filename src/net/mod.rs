//! What all of the library's connections share: addresses, the job's *token*, the handshake in
//! which a peer proves that it has the token, and framed messages.

mod address;
mod connect;
pub mod frame;
#[cfg(test)]
pub mod fuzz;
mod listener;
mod token;

use std::net::TcpStream;
use std::time::Duration;
use std::{fmt, io};

use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::address::{
    Reach, interface, listen, listen_if_own, on_loopback, own_addresses, route_to_own,
};
pub use self::connect::{connect, dial_until};
pub use self::listener::{ConnectionId, Listener, handshake};
pub use self::token::{TOKEN, Token, random_number};
use crate::error::{Result, error};

/// The usual soft limit on open files, which a program counts on having for itself.
const USUAL_FILES: u64 = 1024;

/// Raises the limit on open files, so that `users` can open the `needed` files and do not run out
/// halfway. It is an error if the hard limit is too low for that.
pub fn reserve_files(needed: usize, users: impl fmt::Display) -> Result<()> {
    let (limit, needed) = (getrlimit(Resource::Nofile), needed as u64);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    if needed <= soft / 4 {
        return Ok(());
    }
    // While a job starts, each rank has a connection to the store as well.
    let ample = (2 * needed + USUAL_FILES).clamp(soft, hard);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: Some(ample), ..limit });
    match if raised.is_ok() { ample } else { soft } {
        allowed if allowed >= needed => Ok(()),
        allowed => Err(error!(
            System,
            "{users} need {needed} open files, but the limit is {allowed}; raise it with \
             `ulimit -n`, or start fewer"
        )),
    }
}

/// Has the kernel break a connection whose other host has fallen silent, which TCP would otherwise
/// never notice. That takes half of `timeout`, and at most a minute. It does not find a stopped
/// process, whose kernel still answers.
pub fn enable_keepalive(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    let silence = (timeout / 2).clamp(second, 60 * second);
    sockopt::set_tcp_user_timeout(stream, silence.as_millis() as u32)?;
    probe(stream, silence)
}

/// As [`enable_keepalive`], for a peer that may leave data unread for a long time. It finds a silent host only while
/// nothing is being sent.
pub fn enable_probes(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    sockopt::set_tcp_keepcnt(stream, 3)?;
    probe(stream, timeout.min(Duration::from_secs(60)))
}

fn probe(stream: &TcpStream, silence: Duration) -> io::Result<()> {
    let pause = (silence / 6).max(Duration::from_secs(1));
    sockopt::set_tcp_keepidle(stream, pause)?;
    sockopt::set_tcp_keepintvl(stream, pause)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Whether the other end has closed a connection in the middle of a conversation.
pub fn is_hang_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

/// Whether a connection ended because the other host did not answer. The end of a process closes
/// the connection instead.
pub fn is_unreachable(cause: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}
