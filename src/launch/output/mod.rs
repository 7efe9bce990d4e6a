//! Carries the ranks' output to ours, in whole lines.
//!
//! One thread reads the ranks' pipes into a [`Backlog`], and another does all the writing, so lines
//! cannot mix. The pipes are read for as long as the ranks live, whatever becomes of our own reader,
//! so a rank's `println!` neither blocks for long nor panics.

mod backlog;
mod console;
mod lines;
mod routing;
mod source;

use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use self::backlog::Backlog;
use self::console::{Console, RankStream, Stream};
use self::lines::Splitter;
pub(super) use self::routing::{RankName, Routing};
use self::source::OutputPipe;
use super::event::Event;
use super::stop::Stop;
use super::threads::spawn_source;
use crate::{Error, Result, world};

/// How long pipes may stay open after the ranks have been killed. Only a child that left its rank's
/// process group can keep one open, and we do not wait for those.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Relay {
    backlog: Arc<Backlog>,
    sources: Vec<OutputPipe>,
    logs: Option<PathBuf>,
    events: Sender<Event>,
}

/// The ends of the pipes that a rank writes to.
pub(super) struct RankOutput {
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    /// Whether its stderr is shown on a terminal.
    pub on_terminal: bool,
}

/// The running relay, which sends [`Event::OutputDone`] as its last act.
pub(super) struct RelayHandle {
    ranks_running: Option<PipeWriter>,
    backlog: Arc<Backlog>,
}

impl RelayHandle {
    /// Says that the ranks have ended.
    pub fn wind_down(&mut self) {
        self.ranks_running = None;
    }

    /// Says that the job is stopping. A rank must then get to its save, even if output is lost for that.
    pub fn stop_holding_up(&self) {
        self.backlog.stop_holding_up();
    }

    /// About how many bytes our reader has yet to take.
    pub fn unread(&self) -> usize {
        self.backlog.bytes()
    }
}

impl Relay {
    pub fn new(logs: Option<PathBuf>, events: Sender<Event>) -> Self {
        // A timeout that cannot be read is the ranks' error to report.
        let patience = world::timeout().unwrap_or_default() / 3;
        Self { backlog: Arc::new(Backlog::new(patience)), sources: Vec::new(), logs, events }
    }

    pub fn add(&mut self, name: RankName<'_>, routing: &Routing) -> Result<RankOutput> {
        let on_terminal =
            io::stderr().is_terminal() && routing.prefix(name, Stream::Stderr).is_some();
        let mut add = |stream| {
            let (reader, writer) = pipe()?;
            let statuses = stream == Stream::Stderr && on_terminal;
            let splitter = routing.prefix(name, stream).map(|it| Splitter::new(it, statuses));
            let mut source =
                OutputPipe::new(reader, RankStream { rank: name.rank, stream }, splitter);
            if let Some(logs) = &self.logs {
                source.log_under(logs)?;
            }
            self.sources.push(source);
            Result::<_>::Ok(writer.into())
        };
        Ok(RankOutput { stdout: add(Stream::Stdout)?, stderr: add(Stream::Stderr)?, on_terminal })
    }

    pub fn start(mut self) -> Result<RelayHandle> {
        let (ranks_ended, handle) = pipe()?;
        let handle =
            RelayHandle { ranks_running: Some(handle), backlog: Arc::clone(&self.backlog) };
        let (backlog, events) = (Arc::clone(&self.backlog), self.events.clone());
        spawn_source("relay", move || {
            if let Err(cause) = self.relay(&ranks_ended) {
                let _ = self.events.send(Event::Stop(Stop::CannotGoOn(cause)));
            }
            self.backlog.close();
        })?;
        spawn_source("console", move || {
            let mut console = Console::new(events.clone());
            while let Some(entry) = backlog.pop() {
                console.show(entry);
            }
            console.finish();
            let _ = events.send(Event::OutputDone);
        })?;
        Ok(handle)
    }

    fn relay(&mut self, ranks_ended: &PipeReader) -> Result<()> {
        while !self.pump(Some(ranks_ended), None)? {}

        let deadline = Instant::now() + LINGER;
        while !self.sources.is_empty() && Instant::now() < deadline {
            self.pump(None, Some(deadline.saturating_duration_since(Instant::now())))?;
        }
        // A slow reader may have used up the time, so the pipes are emptied once more.
        self.pump(None, Some(Duration::ZERO))?;
        self.sources.iter_mut().for_each(|source| source.finish(&self.backlog));
        Ok(())
    }

    /// Waits for output and forwards it. Returns whether `alarm` has been closed.
    fn pump(&mut self, alarm: Option<&PipeReader>, limit: Option<Duration>) -> Result<bool> {
        let pipes = self.sources.iter().map(OutputPipe::pipe).chain(alarm);
        let mut fds: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        retry_on_intr(|| poll(&mut fds, limit.as_ref()))
            .map_err(|cause| Error::system("wait for output", cause))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();

        let alarmed = ready.get(self.sources.len()) == Some(&true);
        for (source, _) in self.sources.iter_mut().zip(ready).filter(|(_, ready)| *ready) {
            if let Err(cause) = source.forward(&self.backlog) {
                let _ = self.events.send(Event::Stop(Stop::OutputFailed(cause)));
            }
        }
        self.sources.retain(OutputPipe::is_open);
        Ok(alarmed)
    }
}

fn pipe() -> Result<(PipeReader, PipeWriter)> {
    io::pipe().map_err(|cause| Error::system("make a pipe for the ranks' output", cause))
}
