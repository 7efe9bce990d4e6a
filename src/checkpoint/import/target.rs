//! The folder that an import writes: a series whose one checkpoint appears whole or not at all.

use std::fs;
use std::path::{self, Path, PathBuf};

use crate::checkpoint::files::attempt;
use crate::checkpoint::folder::Folder;
use crate::checkpoint::staging::{self, PARTIAL, Staging};
use crate::error::{Result, ensure, error};

pub(super) struct Target {
    given: PathBuf,
    series: PathBuf,
}

impl Target {
    /// Fails unless the folder is new, is empty, or has only what an interrupted import has left.
    pub fn new(folder: &Path) -> Result<Self> {
        let target =
            Self { given: folder.into(), series: attempt("find", folder, path::absolute(folder))? };
        target.expect_unused().map(|()| target)
    }

    /// Has `write` make the files with these names, of about so many bytes, in the folder that it is given.
    /// Returns the checkpoint's folder.
    pub fn fill(
        &self,
        step: u64,
        names: &[&str],
        bytes: u64,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let (series, is_new) = (Folder(&self.series), !self.series.exists());
        let fill = || {
            let lock = staging::lock(&self.series)?;
            self.expect_unused()?;
            let name = series.make_room(step)?;
            self.expect_room(bytes)?;
            let staging = Staging::begin(series.path(name), names, lock)?;
            write(staging.folder())?;
            staging.publish().map(|()| Folder(&self.given).path(name))
        };
        let filled = fill();
        if filled.is_err() && is_new {
            // This removes it only if it is empty.
            let _ = fs::remove_dir(&self.series);
        }
        filled
    }

    fn expect_unused(&self) -> Result<()> {
        if self.series.symlink_metadata().is_err() {
            return Ok(());
        }
        for entry in attempt("list", &self.given, fs::read_dir(&self.series))? {
            let entry = attempt("list", &self.given, entry)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            // A fresh volume has this.
            if name == "lost+found" {
                continue;
            }
            let is_unfinished = !staging::has_finished_files(&entry.path());
            let is_staging = name.starts_with("step-") && name.ends_with(PARTIAL);
            ensure!(
                is_staging && is_unfinished && !entry.path().is_symlink(),
                "cannot import into {:?}, which already has {name:?}; give a new or empty folder",
                self.given
            );
        }
        Ok(())
    }

    fn expect_room(&self, bytes: u64) -> Result<()> {
        // Some network file systems do not know their size.
        let Some(disk) = rustix::fs::statvfs(&self.series).ok().filter(|disk| disk.f_blocks > 0)
        else {
            return Ok(());
        };
        match disk.f_bfree.saturating_mul(disk.f_frsize) {
            free if free >= bytes => Ok(()),
            free => Err(error!(
                System,
                "the import takes {bytes} bytes, and {:?} has {free} free", self.given
            )),
        }
    }
}
