//! What all of the library's connections share: addresses, the job's *token*, the *door* at which a
//! peer proves that it has it, and framed messages.

mod address;
mod door;
pub mod frame;
#[cfg(test)]
pub mod fuzz;
mod token;

use std::io;
use std::net::TcpStream;
use std::time::Duration;

use rustix::net::sockopt;

pub use self::address::{Reach, dial, interface, listen, on_loopback};
pub use self::door::{Door, Label, knock};
pub use self::token::{TOKEN, Token};

/// Has the kernel break a connection whose other host has fallen silent, which it otherwise never
/// learns. That takes half of `timeout`, and at most a minute. A stopped process still answers.
pub fn keep_watch(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let second = Duration::from_secs(1);
    let silence = (timeout / 2).clamp(second, 60 * second);
    let probes = (silence / 6).max(second);
    sockopt::set_tcp_keepidle(stream, probes)?;
    sockopt::set_tcp_keepintvl(stream, probes)?;
    sockopt::set_tcp_user_timeout(stream, silence.as_millis() as u32)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Whether a connection ended for want of any answer, where the end of a process closes it.
pub fn is_unreachable(cause: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(cause.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}
