//! The socket between a rank and the coordinator.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Deadline;
use crate::net::{self, ConnectionId, Token, frame};
use crate::world::wire::{Hello, ToCoordinator};

/// The half that sends, which any thread may use.
pub(super) struct Connection(Mutex<TcpStream>);

impl Connection {
    /// Connects and says `hello`. It also returns the half that receives.
    pub fn open(
        addresses: &[SocketAddr],
        token: Token,
        hello: &Hello,
        timeout: Duration,
    ) -> io::Result<(Self, TcpStream)> {
        let (deadline, id) = (Deadline::after(timeout), ConnectionId::default());
        let stream = net::connect(addresses, token, id, &|| !deadline.has_passed())?;
        net::enable_keepalive(&stream, timeout)?;
        stream.set_write_timeout(Some(timeout))?;
        frame::send(&stream, hello)?;
        let incoming = stream.try_clone()?;
        Ok((Self(Mutex::new(stream)), incoming))
    }

    pub fn send(&self, message: &ToCoordinator) {
        // The thread that receives reports a broken connection.
        let _ = frame::send(&*self.0.lock(), message);
    }

    pub fn close(&self) {
        let _ = self.0.lock().shutdown(Shutdown::Both);
    }
}
