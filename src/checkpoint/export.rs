//! Writing weights alone, for other programs.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use super::files::attempt;
use super::save::{Form, file_names, save, stage};
use super::staging::{self, PARTIAL, Staging, with_suffix};
use super::write::Encoding;
use super::{State, all_succeed};
use crate::device::DType;
use crate::error::{Result, ensure};
use crate::model::{DataParallel, Sharding};

const PURPOSE: &str = "export weights";

/// A model's weights and buffers alone, for Hugging Face's loaders and [`Pretrained`](super::Pretrained).
///
/// The folder must be new or empty, and appears whole or not at all.
///
/// ```
/// use devicemesh::checkpoint::{Export, Pretrained};
/// use devicemesh::model::{Init, Units};
/// use devicemesh::{DType, DeviceMesh, Hsdp, HsdpConfig};
///
/// let (mut units, folder) = (Units::new(), tempfile::tempdir()?);
/// let unit = units.add_unit("head");
/// units.add_param(unit, "head.weight", [5, 10], Init::Constant(1.0));
/// let model = Hsdp::new(&DeviceMesh::new("cpu", [1], ["shard"])?, units, HsdpConfig::default())?;
/// Export::new(folder.path().join("out"), DType::BF16).save(&model)?;
/// assert_eq!(Pretrained::new(folder.path().join("out")).shapes()?["head.weight"], [5, 10]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Export {
    folder: PathBuf,
    dtype: DType,
    attached: BTreeMap<String, Vec<u8>>,
}

impl Export {
    /// `dtype` is `F32`, `BF16` or `F16`.
    pub fn new(folder: impl AsRef<Path>, dtype: DType) -> Self {
        Self { folder: folder.as_ref().into(), dtype, attached: BTreeMap::new() }
    }

    /// Also writes a small file of the mesh's first rank, such as `config.json`.
    #[must_use]
    pub fn file(mut self, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        self.attached.insert(name.into(), contents.into());
        self
    }

    /// Finds out whether [`save`](Self::save) would refuse the model, the files or the folder, so that a run
    /// need not find out at its end. All ranks call it.
    pub fn check(&self, model: &dyn DataParallel) -> Result<()> {
        model.engine().barrier("(export)")?;
        let (sharding, state) = (model.engine().sharding(), self.state(model));
        let target = self.target(sharding)?;
        let files = state.memory.weights();
        let purpose = format!("{PURPOSE} as {}", self.dtype);
        let names = all_succeed(
            sharding,
            &purpose,
            file_names(&state, &files, Encoding::Export(self.dtype)),
        )?;
        let parent = target.parent().unwrap_or(&target);
        stage(sharding, &purpose, parent, || self.begin(&target, &names)).map(drop)
    }

    /// Writes the folder.
    pub fn save(&self, model: &dyn DataParallel) -> Result<()> {
        model.engine().barrier("(export)")?;
        let (target, form) = (self.target(model.engine().sharding())?, Form::Export(self.dtype));
        let parent = target.parent().unwrap_or(&target);
        save(&self.state(model), form, parent, |names| self.begin(&target, names), || ()).map(drop)
    }

    fn state<'a>(&'a self, model: &'a dyn DataParallel) -> State<'a> {
        self.attached.iter().fold(State::of(model), |state, (name, bytes)| state.file(name, bytes))
    }

    fn target(&self, sharding: &Sharding) -> Result<PathBuf> {
        let target = fs::canonicalize(&self.folder).or_else(|_| path::absolute(&self.folder));
        // Through its components, which drops a slash at the end.
        let target = attempt("find", &self.folder, target.map(|path| PathBuf::from_iter(&path)));
        all_succeed(sharding, PURPOSE, target)
    }

    fn begin(&self, target: &Path, names: &[&str]) -> Result<Staging> {
        let folder = &self.folder;
        if let Ok(found) = target.metadata() {
            ensure!(
                attempt("list", target, fs::read_dir(target))?.next().is_none(),
                "cannot export to {folder:?}, which is not empty; remove it, or choose another"
            );
            ensure!(
                target.join("..").metadata().is_ok_and(|parent| parent.dev() == found.dev()),
                "cannot export to {folder:?}, which is a mount point and cannot be replaced; choose a folder inside it"
            );
        }
        // Its parent is not locked, because others may export there too.
        let partial = with_suffix(target, PARTIAL);
        ensure!(!partial.is_symlink(), "cannot export to {folder:?}: {partial:?} is in the way");
        let lock = staging::lock(&partial)?;
        staging::clear(&partial)?;
        Staging::begin(target.into(), names, lock)
    }
}
