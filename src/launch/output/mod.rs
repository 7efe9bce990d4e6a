//! Carries the ranks' output to ours, in whole lines.
//!
//! One thread does all the writing, so lines cannot mix. It is not the supervisor's thread, so a
//! reader that stalls holds up the ranks' printing, but never Ctrl-C.

mod console;
mod lines;
mod source;

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use self::console::{Console, RankStream, Stream};
use self::source::OutputPipe;
use super::event::Event;
use super::stop::Stop;
use super::threads::spawn_source;
use crate::{Error, Result};

/// How long pipes may stay open after the ranks have been killed. Only a child that left its rank's
/// process group can keep one open, and we do not wait for those.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Relay {
    console: Console,
    sources: Vec<OutputPipe>,
    logs: Option<PathBuf>,
}

/// The running relay, which sends [`Event::OutputDone`] as its last act.
pub(super) struct RelayHandle(Option<PipeWriter>);

impl RelayHandle {
    /// Says that the ranks have ended.
    pub fn wind_down(&mut self) {
        self.0 = None;
    }
}

impl Relay {
    pub fn new(logs: Option<PathBuf>) -> Self {
        Self { console: Console::new(), sources: Vec::new(), logs }
    }

    pub fn draws_status(&self) -> bool {
        self.console.is_terminal()
    }

    /// Makes a rank's stdout and stderr.
    pub fn add(&mut self, rank: usize, shown: bool) -> Result<[OwnedFd; 2]> {
        let mut add = |stream| {
            let (reader, writer) = pipe()?;
            let statuses = stream == Stream::Stderr && self.draws_status();
            let mut source = OutputPipe::new(reader, RankStream { rank, stream }, shown, statuses);
            if let Some(logs) = &self.logs {
                source.log_under(logs)?;
            }
            self.sources.push(source);
            Result::<_>::Ok(writer.into())
        };
        Ok([add(Stream::Stdout)?, add(Stream::Stderr)?])
    }

    pub fn start(mut self, events: Sender<Event>) -> Result<RelayHandle> {
        let (ranks_ended, handle) = pipe()?;
        spawn_source("output", move || {
            if let Err(stop) = self.relay(&ranks_ended) {
                let _ = events.send(Event::Stop(stop));
            }
            // An error here has been reported already, or has cost no output.
            let _ = self.console.finish();
            let _ = events.send(Event::OutputDone);
        })?;
        Ok(RelayHandle(Some(handle)))
    }

    fn relay(&mut self, ranks_ended: &PipeReader) -> Result<(), Stop> {
        while !self.pump(Some(ranks_ended), None)? {}

        let deadline = Instant::now() + LINGER;
        while !self.sources.is_empty() && Instant::now() < deadline {
            self.pump(None, Some(deadline.saturating_duration_since(Instant::now())))?;
        }
        // A slow reader may have used up the time, so the pipes are emptied once more.
        self.pump(None, Some(Duration::ZERO))?;
        self.sources.iter_mut().try_for_each(|source| source.finish(&mut self.console))
    }

    /// Waits for output and forwards it. Returns whether `alarm` has been closed.
    fn pump(&mut self, alarm: Option<&PipeReader>, limit: Option<Duration>) -> Result<bool, Stop> {
        let pipes = self.sources.iter().map(OutputPipe::pipe).chain(alarm);
        let mut fds: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        retry_on_intr(|| poll(&mut fds, limit.as_ref()))
            .map_err(|cause| Stop::CannotGoOn(Error::system("wait for output", cause)))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        let alarmed = ready.get(self.sources.len()) == Some(&true);
        for (source, _) in self.sources.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            source.forward(&mut self.console)?;
        }
        self.sources.retain(OutputPipe::is_open);
        Ok(alarmed)
    }
}

fn pipe() -> Result<(PipeReader, PipeWriter)> {
    io::pipe().map_err(|cause| Error::system("make a pipe for the ranks' output", cause))
}
