//! The folder of a series: the names of its checkpoints, finding the latest, and keeping the last few.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::files::{self, attempt};
use super::manifest::{self, Manifest};
use super::staging::{self, OLD, PARTIAL, with_suffix};
use crate::error::{Result, ensure};

#[derive(Clone, Copy)]
pub(super) struct Folder<'a>(pub &'a Path);

/// A step that is saved again gets a new name, so that the old one stays until the new one is durable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub step: u64,
    repeat: u32,
}

impl Folder<'_> {
    pub fn latest(&self) -> Result<Option<Name>> {
        Ok(self.list("")?.pop())
    }

    /// Removes what interrupted saves have left, and finds a name that is free.
    pub fn make_room(&self, step: u64) -> Result<Name> {
        self.remove_leftovers()?;
        self.free_name(step)
    }

    /// As [`make_room`](Self::make_room), where a save that was interrupted may yet wake up and write under its name.
    pub fn make_room_under_new_name(&self, step: u64) -> Result<Name> {
        let name = self.free_name(step)?;
        self.remove_leftovers().map(|()| name)
    }

    fn remove_leftovers(&self) -> Result<()> {
        for suffix in [PARTIAL, OLD] {
            let leftovers =
                self.list(suffix)?.into_iter().map(|name| with_suffix(&self.path(name), suffix));
            leftovers
                .filter(|path| {
                    !path.is_symlink() && (suffix == OLD || !staging::has_finished_files(path))
                })
                .for_each(|path| warn_of(staging::remove(&path)));
        }
        Ok(())
    }

    fn free_name(&self, step: u64) -> Result<Name> {
        let mut name = Name { step, repeat: 0 };
        if let Some(latest) = self.latest()? {
            ensure!(
                latest.step <= step,
                "cannot save step {step}, because {:?} is later; resume from that, move it away, or use another folder",
                self.path(latest)
            );
            name = name.max(latest);
        }
        while ["", PARTIAL, OLD].iter().any(|suffix| with_suffix(&self.path(name), suffix).exists())
        {
            name.repeat += 1;
        }
        Ok(name)
    }

    /// Of the checkpoints that `may_go`, removes all but those of the last few steps. It leaves alone links, and
    /// whatever has no manifest that this release can read.
    pub fn prune(&self, may_go: impl Fn(&Manifest) -> bool, keep: usize) -> Result<()> {
        let is_ours = |path: &PathBuf| {
            !path.is_symlink() && Manifest::read(path).is_ok_and(|(found, _)| may_go(&found))
        };
        let mut kept = 0;
        for of_one_step in self.list("")?.chunk_by(|a, b| a.step == b.step).rev() {
            if keep == usize::MAX && of_one_step.len() == 1 {
                continue;
            }
            let mut ours = of_one_step.iter().rev().map(|&name| self.path(name)).filter(is_ours);
            if kept < keep && ours.next().is_some() {
                kept += 1;
            }
            for path in ours {
                // Renamed first, so that a half-removed folder never passes for a checkpoint.
                let old = with_suffix(&path, OLD);
                attempt("rename", &path, fs::rename(&path, &old))?;
                files::sync_folder(self.0)?;
                warn_of(staging::remove(&old));
            }
        }
        Ok(())
    }

    /// The folders whose names are a checkpoint's followed by `suffix`, earliest first.
    fn list(&self, suffix: &str) -> Result<Vec<Name>> {
        let folder = self.0;
        ensure!(
            Manifest::read(folder).is_err(),
            "{folder:?} is one checkpoint, as it has a {}; give the folder above it",
            manifest::NAME
        );
        let entries = match fs::read_dir(folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return files::expect_no_dangling_link(folder).map(|()| Vec::new());
            }
            entries => {
                attempt("list", folder, entries.and_then(Iterator::collect::<io::Result<Vec<_>>>))?
            }
        };
        let name = |entry: &fs::DirEntry| {
            Name::parse(entry.file_name().to_str()?.strip_suffix(suffix)?)
                .filter(|_| !entry.path().is_file())
        };
        let mut names = Vec::from_iter(entries.iter().filter_map(name));
        names.sort_unstable();
        Ok(names)
    }

    pub fn path(&self, name: Name) -> PathBuf {
        self.0.join(name.to_string())
    }
}

/// What cannot be removed costs room, which is no reason to stop a run.
pub(super) fn warn_of(removal: Result<()>) {
    if let Err(cause) = removal {
        tracing::warn!("an old checkpoint stays: {cause}");
    }
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let numbers = text.strip_prefix("step-")?;
        let (step, repeat) = numbers.split_once('-').unwrap_or((numbers, "0"));
        let name = Self { step: step.parse().ok()?, repeat: repeat.parse().ok()? };
        (name.to_string() == text && name.repeat < u32::MAX).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step-{:08}", self.step)?;
        if self.repeat > 0 { write!(f, "-{}", self.repeat) } else { Ok(()) }
    }
}
