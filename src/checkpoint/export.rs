//! Writing weights alone, for other programs.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::panic::AssertUnwindSafe;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use super::State;
use super::access::Access;
use super::files::{self, attempt};
use super::memory::{Memory, TensorFile};
use super::save::{self, Form, Save};
use super::slices::Live;
use super::staging::{self, PARTIAL, Staging, with_suffix};
use crate::device::DType;
use crate::error::{Result, ensure};
use crate::model::DataParallel;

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
#[derive(Clone)]
pub struct Export {
    folder: PathBuf,
    dtype: DType,
    attached: BTreeMap<String, Vec<u8>>,
    rename: Arc<AssertUnwindSafe<Box<Rename>>>,
    single_file: Option<String>,
}

type Rename = dyn Fn(&str) -> Option<String> + Send + Sync;

impl Export {
    /// `dtype` is `F32`, `BF16` or `F16`. A value that is too large for it is an error.
    pub fn new(folder: impl AsRef<Path>, dtype: DType) -> Self {
        let rename: Box<Rename> = Box::new(|name| Some(name.into()));
        let rename = Arc::new(AssertUnwindSafe(rename));
        Self {
            folder: folder.as_ref().into(),
            dtype,
            attached: BTreeMap::new(),
            rename,
            single_file: None,
        }
    }

    /// Maps the name of each parameter and buffer to its name in the files, or to `None` to leave it out.
    #[must_use]
    pub fn rename(self, rename: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { rename: Arc::new(AssertUnwindSafe(Box::new(rename))), ..self }
    }

    /// Writes all tensors to one file of this name, and no index. One rank does all of the writing.
    #[must_use]
    pub fn single_file(self, name: impl Into<String>) -> Self {
        Self { single_file: Some(name.into()), ..self }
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
        let (access, state) = (Access::new(model, "(export)")?, self.state(model));
        let (peers, purpose) = (&access.peers, Form::Export(self.dtype).purpose(&state));
        let (save, target) = peers.all_succeed(&purpose, self.plan(&state))?;
        state.expect_alike(&save.files, peers)?;
        let parent = target.parent().unwrap_or(&target);
        save::rehearse(peers, &purpose, parent, || self.begin(&target, &save.names()))
    }

    /// Writes the folder.
    pub fn save(&self, model: &dyn DataParallel) -> Result<()> {
        let (access, state) = (Access::new(model, "(export)")?, self.state(model));
        let (peers, form) = (&access.peers, Form::Export(self.dtype));
        let prepared = self.plan(&state).and_then(|(save, target)| {
            save::expect_fit(&state, form)?;
            Ok((Live::new(&state.memory, &save.files)?, save, target))
        });
        let (mut live, save, target) = peers.all_succeed(&form.purpose(&state), prepared)?;
        state.expect_alike(&save.files, peers)?;
        let parent = target.parent().unwrap_or(&target);
        save.write(&mut live, peers, parent, |names| self.begin(&target, names), || ()).map(drop)
    }

    fn state<'a>(&'a self, model: &'a dyn DataParallel) -> State<'a> {
        self.attached.iter().fold(State::of(model), |state, (name, bytes)| state.file(name, bytes))
    }

    /// With the absolute path of the folder.
    fn plan(&self, state: &State<'_>) -> Result<(Save, PathBuf)> {
        files::expect_no_dangling_link(&self.folder)?;
        let target = fs::canonicalize(&self.folder).or_else(|_| path::absolute(&self.folder));
        // Through its components, which drops a slash at the end.
        let target = attempt("find", &self.folder, target.map(|path| PathBuf::from_iter(&path)))?;
        let (form, files) = (Form::Export(self.dtype), self.renamed(&state.memory)?);
        let Some(name) = self.single_file.clone() else {
            return Ok((Save::new(state, form, files)?, target));
        };
        ensure!(
            name.ends_with(".safetensors") && !name.contains(['/', '\0']) && !files.is_empty(),
            "an export's single file needs a tensor, and a plain name that ends in .safetensors, not {name:?}"
        );
        let sections = files.into_iter().flat_map(|file| file.sections).collect();
        Ok((Save::new(state, form, vec![TensorFile { name, sections }])?.without_index(), target))
    }

    fn renamed(&self, memory: &Memory<'_>) -> Result<Vec<TensorFile>> {
        let (mut origins, mut left_out) = (BTreeMap::<_, Vec<_>>::new(), 0);
        let files = memory.weights_where(|tensor| {
            let Some(name) = (self.rename.0)(&tensor.name) else {
                left_out += 1;
                return false;
            };
            origins
                .entry(name.clone())
                .or_default()
                .push(std::mem::replace(&mut tensor.name, name));
            true
        });
        ensure!(
            left_out == 0 || !files.is_empty(),
            "`rename` leaves out all {left_out} tensors of the model"
        );
        for (name, origins) in origins {
            ensure!(origins.len() == 1, "tensors {origins:?} are all renamed to {name:?}");
        }
        Ok(files)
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
        ensure!(
            !staging::has_finished_files(&partial),
            "cannot export to {folder:?}: {partial:?} has the files of an earlier export; move it away"
        );
        staging::clear(&partial)?;
        Staging::begin(target.into(), names, lock)
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export")
            .field("folder", &self.folder)
            .field("dtype", &self.dtype)
            .field("attached", &self.attached.keys())
            .finish_non_exhaustive()
    }
}
