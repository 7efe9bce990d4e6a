//! Reading from another replica, or writing to it, for as long as the coordinator lets both take part.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::session::Shared;
use crate::clock::Deadline;
use crate::quorum::wire::Key;

/// A stream to another replica, on which a wait lasts only while its key is open.
pub(super) struct Guarded {
    pub stream: TcpStream,
    shared: Arc<Shared>,
    key: Key,
    /// The longest time with no progress.
    pub patience: Duration,
}

impl Guarded {
    /// The stream must have short timeouts.
    pub fn new(stream: TcpStream, shared: &Arc<Shared>, key: Key) -> Self {
        Self { stream, shared: Arc::clone(shared), key, patience: Duration::MAX }
    }

    fn patiently(
        &self,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let deadline = Deadline::after(self.patience);
        loop {
            match call(&self.stream) {
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if self.shared.is_open(self.key) && !deadline.has_passed() => {}
                Err(_) => return Err(ErrorKind::ConnectionAborted.into()),
                done => return done,
            }
        }
    }
}

impl Read for Guarded {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.patiently(|mut stream| stream.read(bytes))
    }
}

impl Write for Guarded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
