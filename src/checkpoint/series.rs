//! The checkpoints of one run: finding the latest, and keeping the last few.

use std::fmt;
use std::fs;
use std::io;
use std::path::{self, Path, PathBuf};

use super::files::{self, attempt};
use super::manifest::{self, Manifest};
use super::save::{Form, save};
use super::staging::{self, PARTIAL, Staging, with_suffix};
use super::{Loaded, State, all_succeed, is_first, load, pretrained, together};
use crate::error::{Result, ensure};

/// The suffix of a checkpoint that is being removed.
const OLD: &str = ".being-removed";

/// A folder of checkpoints, each in a folder of its own such as `step-00000100`.
///
/// A save is atomic and durable: after a kill, a full disk or a power cut, the last complete one loads.
///
/// ```
/// use devicemesh::checkpoint::{Checkpoints, State};
/// use devicemesh::model::{Init, Units};
/// use devicemesh::{Ddp, DdpConfig, DeviceMesh};
///
/// let mut units = Units::new();
/// let unit = units.add_unit("point");
/// units.add_param(unit, "point", [2], Init::Normal { std: 1.0 });
/// let model = Ddp::new(&DeviceMesh::new("cpu", [1], ["dp"])?, units, DdpConfig::default())?;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let checkpoints = Checkpoints::new(&folder).keep(2);
/// assert!(checkpoints.resume(State::of(&model))?.is_none());
/// checkpoints.save(100, State::of(&model).value("best", &0.25))?;
/// let loaded = checkpoints.resume(State::of(&model))?.unwrap();
/// assert_eq!((loaded.step(), loaded.value("best")?), (100, Some(0.25)));
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
}

/// A step that is saved again gets a new name, so that the old one stays until the new one is durable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    step: u64,
    repeat: u32,
}

impl Checkpoints {
    /// The folder is made by the first save.
    pub fn new(folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().into(), keep: usize::MAX }
    }

    /// Has each save remove all but the last `count`. By default all are kept. One that cannot be
    /// removed is a warning through `tracing`.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// The folder of the checkpoint with the highest step. One rank may ask alone.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        Ok(self.list("")?.last().map(|name| self.path(*name)))
    }

    /// [Loads](load) the latest checkpoint, if there is one. If that is damaged, it is an error.
    pub fn resume(&self, state: State<'_>) -> Result<Option<Loaded>> {
        state.memory.model.engine().barrier("(resume)")?;
        let sharding = state.memory.sharding();
        let find = || {
            state.check()?;
            if !is_first(sharding) {
                return Ok(None);
            }
            let (folder, latest) = (&self.folder, self.list("")?.last().map(Name::to_string));
            ensure!(
                latest.is_some() || pretrained::entry_of(folder).is_none(),
                "{folder:?} has a model's weights, and no checkpoints; load it with Pretrained, and keep checkpoints elsewhere"
            );
            Ok(latest)
        };
        let latest = together(sharding, "find the latest checkpoint", find())?.swap_remove(0);
        latest.map(|name| load(self.folder.join(name), state)).transpose()
    }

    /// Saves `state`, and returns its folder once that is durable. It takes the place of a checkpoint of
    /// the same step. A step before the latest is an error, because it would never be resumed.
    pub fn save(&self, step: u64, state: State<'_>) -> Result<PathBuf> {
        state.memory.model.engine().barrier("(save)")?;
        let folder = attempt("find", &self.folder, path::absolute(&self.folder));
        let folder = all_succeed(state.memory.sharding(), "save a checkpoint", folder)?;
        let begin = |names: &[&str]| {
            ensure!(self.keep > 0, "at least one checkpoint must be kept");
            let lock = staging::lock(&folder)?;
            Staging::begin(folder.join(self.make_room(step)?.to_string()), names, lock)
        };
        let tidy = || warn_of(self.prune());
        save(&state, Form::Checkpoint { step }, &self.folder, begin, tidy)
    }

    /// Removes what interrupted saves have left, and finds a name that is free.
    fn make_room(&self, step: u64) -> Result<Name> {
        for suffix in [PARTIAL, OLD] {
            let leftovers =
                self.list(suffix)?.into_iter().map(|name| with_suffix(&self.path(name), suffix));
            leftovers
                .filter(|path| !path.is_symlink())
                .for_each(|path| warn_of(staging::remove(&path)));
        }
        let mut name = Name { step, repeat: 0 };
        if let Some(&latest) = self.list("")?.last() {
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

    /// Leaves alone links, and whatever has no manifest that this release can read.
    fn prune(&self) -> Result<()> {
        let is_ours = |path: PathBuf| !path.is_symlink() && Manifest::read(&path).is_ok();
        let (mut kept, mut last_step) = (0, None);
        for name in self.list("")?.into_iter().rev() {
            let repeated = last_step.replace(name.step) == Some(name.step);
            if !repeated && self.keep == usize::MAX || !is_ours(self.path(name)) {
                continue;
            }
            if !repeated && kept < self.keep {
                kept += 1;
                continue;
            }
            // Renamed first, so that a half-removed folder never passes for a checkpoint.
            let (path, old) = (self.path(name), with_suffix(&self.path(name), OLD));
            attempt("rename", &path, fs::rename(&path, &old))?;
            files::sync_folder(&self.folder)?;
            warn_of(staging::remove(&old));
        }
        Ok(())
    }

    /// The folders whose names are a checkpoint's followed by `suffix`, earliest first.
    fn list(&self, suffix: &str) -> Result<Vec<Name>> {
        let folder = &self.folder;
        ensure!(
            Manifest::read(folder).is_err(),
            "{folder:?} is one checkpoint, as it has a {}; give the folder above it",
            manifest::NAME
        );
        let entries = match fs::read_dir(folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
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

    fn path(&self, name: Name) -> PathBuf {
        self.folder.join(name.to_string())
    }
}

/// What cannot be removed costs room, which is no reason to stop a run.
fn warn_of(removal: Result<()>) {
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
