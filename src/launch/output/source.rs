//! One stream of one rank, on its way from a pipe to the console and the log.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::path::{Path, PathBuf};

use rustix::io::ioctl_fionread;

use super::console::{Console, RankStream};
use super::lines::Splitter;
use crate::launch::stop::Stop;
use crate::{Error, Result};

pub(super) struct OutputPipe {
    pipe: PipeReader,
    open: bool,
    origin: RankStream,
    /// `None` for a rank that is not shown.
    splitter: Option<Splitter>,
    log: Option<(PathBuf, File)>,
}

impl OutputPipe {
    pub fn new(pipe: PipeReader, origin: RankStream, shown: bool, statuses: bool) -> Self {
        let splitter = shown.then(|| Splitter::new(statuses));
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
    /// been closed.
    pub fn forward(&mut self, console: &mut Console) -> Result<(), Stop> {
        let bytes = self.read_available().unwrap_or_default();
        if bytes.is_empty() {
            return self.finish(console);
        }
        if let Some((path, file)) = &mut self.log {
            file.write_all(&bytes).map_err(|cause| {
                Stop::CannotGoOn(Error::system(format_args!("write {}", path.display()), cause))
            })?;
        }
        let Some(splitter) = &mut self.splitter else { return Ok(()) };
        splitter.push(&bytes, |piece| console.show(self.origin, piece))
    }

    pub fn finish(&mut self, console: &mut Console) -> Result<(), Stop> {
        self.open = false;
        let Some(splitter) = self.splitter.take() else { return Ok(()) };
        splitter.finish(|piece| console.show(self.origin, piece))
    }

    fn read_available(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; ioctl_fionread(&self.pipe)? as usize];
        self.pipe.read_exact(&mut bytes).map(|()| bytes)
    }
}
