//! Our own stdout and stderr, and the status line below them.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::Sender;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr, write};

use super::backlog::Entry;
use crate::Error;
use crate::launch::event::Event;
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
    /// The status line. It is on the screen, unless it is empty or another line is unfinished.
    status: Vec<u8>,
    /// The stream that is partway through an overlong line.
    unfinished: Option<RankStream>,
    /// The streams that have failed. What is meant for them is thrown away.
    broken: Vec<Stream>,
    events: Sender<Event>,
}

impl Console {
    /// A stream's failure is sent to `events`.
    pub fn new(events: Sender<Event>) -> Self {
        Self { status: Vec::new(), unfinished: None, broken: Vec::new(), events }
    }

    pub fn show(&mut self, entry: Entry) {
        self.erase_status();
        match entry {
            Entry::Status(status) => self.status = status,
            Entry::Text(origin, text) => {
                // Another stream's unfinished line is broken here, since waiting for its end could
                // deadlock the job.
                if self.unfinished != Some(origin) {
                    self.end_line();
                }
                self.write(origin.stream, &text);
                self.unfinished = (!text.ends_with(b"\n")).then_some(origin);
            }
            Entry::Gap(bytes) => {
                self.end_line();
                let note = format!(
                    "warning: {bytes} bytes of the ranks' output were dropped, as nobody read them\n"
                );
                self.write(Stream::Stderr, note.as_bytes());
            }
        }
        self.draw_status();
    }

    /// Leaves the cursor at the start of an empty line.
    pub fn finish(mut self) {
        self.erase_status();
        self.end_line();
    }

    fn end_line(&mut self) {
        if let Some(origin) = self.unfinished.take() {
            self.write(origin.stream, b"\n");
        }
    }

    fn status_is_visible(&self) -> bool {
        !self.status.is_empty() && self.unfinished.is_none()
    }

    fn erase_status(&mut self) {
        if self.status_is_visible() {
            self.write(Stream::Stderr, ERASE_LINE);
        }
    }

    fn draw_status(&mut self) {
        if self.status_is_visible() {
            self.write(Stream::Stderr, &[WRAP_OFF, &self.status, WRAP_ON].concat());
        }
    }

    /// Writes without the standard library's locks, which the thread that waits for the job may
    /// hold.
    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        if self.broken.contains(&stream) {
            return;
        }
        let written = match stream {
            Stream::Stdout => write_all(io::stdout().as_fd(), bytes),
            Stream::Stderr => write_all(io::stderr().as_fd(), bytes),
        };
        let stop = match written {
            Ok(()) => return,
            Err(Errno::PIPE) => Stop::ReaderLeft,
            Err(cause) => {
                Stop::OutputFailed(Error::system(format_args!("write to {stream}"), cause))
            }
        };
        self.broken.push(stream);
        let _ = self.events.send(Event::Stop(stop));
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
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
