//! Our own stdout and stderr, and the status line below them.

use std::fmt;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr, write};

use super::lines::Piece;
use crate::Error;
use crate::launch::stop::Stop;

const ERASE_LINE: &[u8] = b"\r\x1b[K";
/// A status that wrapped could not be erased, so the terminal is told to cut it off.
const WRAP_OFF: &[u8] = b"\x1b[?7l";
const WRAP_ON: &[u8] = b"\x1b[?7h";

#[derive(Clone, Copy, PartialEq)]
pub(super) struct RankStream {
    pub rank: usize,
    pub stream: Stream,
}

pub(super) struct Console {
    terminal: bool,
    /// The status line. It is on the screen, unless it is empty or another line is unfinished.
    status: Vec<u8>,
    /// The stream that is partway through an overlong line.
    unfinished: Option<RankStream>,
}

impl Console {
    pub fn new() -> Self {
        Self { terminal: io::stderr().is_terminal(), status: Vec::new(), unfinished: None }
    }

    pub fn is_terminal(&self) -> bool {
        self.terminal
    }

    pub fn show(&mut self, origin: RankStream, piece: Piece<'_>) -> Result<(), Stop> {
        self.erase_status()?;
        match piece {
            Piece::Status(status) => self.status = status.into(),
            Piece::Text(text) => {
                // Another stream's unfinished line is broken here, since waiting for its end could
                // deadlock the job.
                if self.unfinished != Some(origin) {
                    self.end_line()?;
                }
                origin.stream.write(text)?;
                self.unfinished = (!text.ends_with(b"\n")).then_some(origin);
            }
        }
        self.draw_status()
    }

    /// Leaves the cursor at the start of an empty line.
    pub fn finish(mut self) -> Result<(), Stop> {
        self.erase_status()?;
        self.end_line()
    }

    fn end_line(&mut self) -> Result<(), Stop> {
        self.unfinished.take().map_or(Ok(()), |origin| origin.stream.write(b"\n"))
    }

    fn status_is_visible(&self) -> bool {
        !self.status.is_empty() && self.unfinished.is_none()
    }

    fn erase_status(&self) -> Result<(), Stop> {
        if self.status_is_visible() { Stream::Stderr.write(ERASE_LINE) } else { Ok(()) }
    }

    fn draw_status(&self) -> Result<(), Stop> {
        if !self.status_is_visible() {
            return Ok(());
        }
        Stream::Stderr.write(&[WRAP_OFF, &self.status, WRAP_ON].concat())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Writes without the standard library's locks, which the thread that waits for the job may
    /// hold.
    fn write(self, bytes: &[u8]) -> Result<(), Stop> {
        let written = match self {
            Self::Stdout => write_all(io::stdout().as_fd(), bytes),
            Self::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        written.map_err(|cause| match cause {
            Errno::PIPE => Stop::ReaderLeft,
            _ => Stop::CannotGoOn(Error::system(format_args!("write to {self}"), cause)),
        })
    }
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        })
    }
}

fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match retry_on_intr(|| write(fd, bytes)) {
            Ok(len) => bytes = &bytes[len..],
            // Any program that shares the stream with us can have made it non-blocking.
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None))?;
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
