//! One stream of one rank, on its way from a pipe to the backlog and the log.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::path::{Path, PathBuf};

use rustix::io::ioctl_fionread;

use super::backlog::Backlog;
use super::console::RankStream;
use super::lines::Splitter;
use crate::{Error, Result};

pub(super) struct OutputPipe {
    pipe: PipeReader,
    open: bool,
    origin: RankStream,
    /// `None` for a stream that is not shown.
    splitter: Option<Splitter>,
    log: Option<(PathBuf, File)>,
}

impl OutputPipe {
    pub fn new(pipe: PipeReader, origin: RankStream, splitter: Option<Splitter>) -> Self {
        Self { pipe, open: true, origin, splitter, log: None }
    }

    pub fn log_under(&mut self, logs: &Path) -> Result<()> {
        let dir = logs.join(self.origin.rank.to_string());
        let path = dir.join(format!("{}.log", self.origin.stream));
        let file = (fs::create_dir_all(dir).and_then(|()| File::create(&path)))
            .map_err(|cause| Error::system(format_args!("create {}", path.display()), cause))?;
        self.log = Some((path, file));
        Ok(())
    }

    pub fn pipe(&self) -> &PipeReader {
        &self.pipe
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    /// Passes on all that the pipe holds. `poll` has found the pipe ready, so if it is empty it has
    /// been closed. After an error the stream goes on without its log.
    pub fn forward(&mut self, backlog: &Backlog) -> Result<()> {
        let bytes = self.read_available().unwrap_or_default();
        if bytes.is_empty() {
            self.finish(backlog);
            return Ok(());
        }
        let logged = self.write_log(&bytes);
        if let Some(splitter) = &mut self.splitter {
            splitter.push(&bytes, |piece| backlog.push(self.origin, piece));
        }
        logged
    }

    pub fn finish(&mut self, backlog: &Backlog) {
        self.open = false;
        if let Some(splitter) = self.splitter.take() {
            splitter.finish(|piece| backlog.push(self.origin, piece));
        }
    }

    fn write_log(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((path, mut file)) = self.log.take() else { return Ok(()) };
        file.write_all(bytes)
            .map_err(|cause| Error::system(format_args!("write {}", path.display()), cause))?;
        self.log = Some((path, file));
        Ok(())
    }

    fn read_available(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; ioctl_fionread(&self.pipe)? as usize];
        self.pipe.read_exact(&mut bytes).map(|()| bytes)
    }
}
