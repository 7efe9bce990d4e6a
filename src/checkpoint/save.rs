//! Making a model folder, with or without what makes it a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use super::gather::Writer;
use super::manifest::{self, Checksums, Files, Manifest};
use super::memory::{Home, TensorFile};
use super::peers::Peers;
use super::slices::Slices;
use super::staging::{self, Staging};
use super::write::{self, Encoding};
use super::{State, files, index};
use crate::device::DType;
use crate::error::{Error, Result, ensure, error};

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    Checkpoint { step: u64 },
    Export(DType),
}

/// All of a save but its tensors' values. It borrows nothing, so it can be written while training goes on.
pub(super) struct Save {
    pub files: Vec<TensorFile>,
    /// That of a checkpoint, without its run, its checksums and the ranks' own values.
    pub manifest: Option<Manifest>,
    purpose: String,
    encoding: Encoding,
    /// Of all files of the folder.
    names: Vec<String>,
    index: Option<String>,
    attached: BTreeMap<String, Vec<u8>>,
    /// This rank's, as text.
    rank_values: BTreeMap<String, String>,
}

impl Form {
    pub fn purpose(self, state: &State<'_>) -> String {
        match self {
            Self::Checkpoint { step } => format!("save step {step} with {}", state.describe()),
            Self::Export(dtype) => format!("export weights as {dtype}"),
        }
    }
}

impl Save {
    /// Fails if the state does not fit the format. It does not communicate.
    pub fn new(state: &State<'_>, form: Form, weights: Vec<TensorFile>) -> Result<Self> {
        state.check()?;
        let encoding = match form {
            Form::Checkpoint { .. } => Encoding::Checkpoint,
            Form::Export(dtype) => Encoding::Export(dtype),
        };
        let index = index::of(weights.iter(), encoding.dtype());
        let files = Vec::from_iter(weights.into_iter().chain(state.memory.slots()));
        files.iter().try_for_each(|file| write::header(file, encoding).map(drop))?;
        files::expect_readable_size(index::NAME, index.len())?;
        Ok(Self {
            manifest: match form {
                Form::Checkpoint { step } => Some(manifest(state, step, &files)?),
                Form::Export(_) => None,
            },
            purpose: form.purpose(state),
            names: file_names(state, &files)?,
            attached: state
                .attached
                .iter()
                .map(|(&name, &bytes)| (name.into(), bytes.into()))
                .collect(),
            rank_values: state.rank_values_as_text(),
            files,
            encoding,
            index: Some(index),
        })
    }

    pub fn without_index(mut self) -> Self {
        self.names.retain(|name| name != index::NAME);
        Self { index: None, ..self }
    }

    pub fn names(&self) -> Vec<&str> {
        self.names.iter().map(String::as_str).collect()
    }

    /// Writes a folder inside `parent`, and returns its name. The first rank calls `begin` with the names of the
    /// files, and `tidy` once the folder is durable.
    pub fn write(
        mut self,
        slices: &mut impl Slices,
        peers: &Peers,
        parent: &Path,
        begin: impl FnOnce(&[&str]) -> Result<Staging>,
        tidy: impl FnOnce(),
    ) -> Result<OsString> {
        let (manifest, purpose) = (self.manifest.take(), &self.purpose);
        let writer = peers.all_succeed(purpose, Writer::new(slices, &self.files, peers))?;
        let (name, staging) = stage(peers, purpose, parent, || begin(&self.names()))?;
        let folder = parent.join(name);
        let written = peers.all_succeed(purpose, writer.write(&folder, self.encoding))?;
        let notes =
            peers.world.gather(&peers.ranks, purpose, &(written, self.rank_values.clone()))?;
        let (written, rank_values): (Vec<_>, Vec<_>) = notes.into_iter().unzip();
        let commit = |staging: Staging| {
            for file in &self.files {
                files::open(&folder.join(&file.name)).map_err(|cause| unshared(&cause))?;
            }
            if let Some(index) = &self.index {
                files::create(&folder.join(index::NAME), index.as_bytes())?;
            }
            for (name, contents) in &self.attached {
                files::create_inside(&folder, name, contents)?;
            }
            if let Some((mut manifest, index)) = manifest.zip(self.index.as_ref()) {
                fill_in_checksums(&mut manifest, written.into_iter().flatten().collect());
                manifest.rank_values = manifest::by_name(&rank_values)?;
                manifest.index_crc32 = manifest::text_crc(index);
                manifest.attached = self
                    .attached
                    .iter()
                    .map(|(name, bytes)| (name.clone(), crc32fast::hash(bytes)))
                    .collect();
                files::create(&folder.join(manifest::NAME), manifest.encode()?.as_bytes())?;
            }
            staging.publish().map(|()| tidy())
        };
        peers.all_succeed(purpose, staging.map_or(Ok(()), commit))?;
        Ok(folder.file_stem().unwrap_or_default().into())
    }
}

/// Fails unless the model's weights are those of a whole number of steps.
pub(super) fn expect_fit(state: &State<'_>, form: Form) -> Result<()> {
    let model = state.memory.model;
    // On a GPU, this is where a collective that did not match shows.
    model.mesh().device().synchronize()?;
    model.engine().expect_fit_to_save()?;
    ensure!(
        matches!(form, Form::Export(_)) || !model.engine().is_averaged()?,
        "a checkpoint needs the weights themselves, not their average; export the average, or save it with `State::average`"
    );
    ensure!(
        state.sampler.is_none() || !model.engine().has_pending_gradients()?,
        "cannot save a sampler between a backward and its step: gradients are not saved, so a resumed run would lose \
         those samples. Save after the step, or after zero_grad"
    );
    Ok(())
}

/// Takes all ranks through the steps of a save that a folder or a file system can refuse, and leaves nothing behind.
pub(super) fn rehearse(
    peers: &Peers,
    purpose: &str,
    parent: &Path,
    begin: impl FnOnce() -> Result<Staging>,
) -> Result<()> {
    let (_, staging) = stage(peers, purpose, parent, begin)?;
    peers.all_succeed(purpose, staging.map_or(Ok(()), Staging::discard_by_renaming))
}

/// The first rank calls `begin`, and all learn the name of the folder inside `parent` that it has made.
fn stage(
    peers: &Peers,
    purpose: &str,
    parent: &Path,
    begin: impl FnOnce() -> Result<Staging>,
) -> Result<(OsString, Option<Staging>)> {
    let staging = peers.is_first().then(begin).transpose();
    let name = staging.as_ref().map(|staging| {
        staging.as_ref().and_then(|staging| staging.folder().file_name()).map(ToOwned::to_owned)
    });
    let name =
        peers.together(purpose, name.map_err(Error::clone))?.swap_remove(0).unwrap_or_default();
    let staging = staging?;
    // Even a rank with nothing to write must be able to load this later.
    let list = files::open(&parent.join(&name).join(staging::LIST));
    peers.all_succeed(purpose, list.map_err(|cause| unshared(&cause)))?;
    Ok((name, staging))
}

fn unshared(cause: &Error) -> Error {
    error!(System, "{cause}; all ranks must save to one folder, on a file system that they share")
}

/// All files of the folder, if no two are in each other's way.
fn file_names(state: &State<'_>, tensor_files: &[TensorFile]) -> Result<Vec<String>> {
    let mut names = BTreeSet::from_iter(
        tensor_files.iter().map(|file| &*file.name).chain([index::NAME, manifest::NAME]),
    );
    for &name in state.attached.keys() {
        ensure!(
            name != staging::LIST && names.insert(name),
            "a checkpoint has a file {name:?} of its own"
        );
    }
    for &name in state.attached.keys() {
        for (end, _) in name.match_indices('/') {
            let folder = &name[..end];
            ensure!(
                folder != staging::LIST && !names.contains(folder),
                "cannot save {name:?}, because {folder:?} is a file"
            );
        }
    }
    Ok(names.into_iter().map(Into::into).collect())
}

fn manifest(state: &State<'_>, step: u64, tensor_files: &[TensorFile]) -> Result<Manifest> {
    let (model, mut optimizers, mut weights) = (state.memory.model, Vec::new(), Files::new());
    for optimizer in &state.memory.optimizers {
        let own = model.units().params().iter().filter(|param| optimizer.params.contains(param));
        optimizers.push(manifest::Optimizer {
            rule: optimizer.rule.clone(),
            lr: optimizer.lr(),
            steps: own
                .map(|param| (param.name().into(), optimizer.steps()[param.index()]))
                .collect(),
            slots: BTreeMap::new(),
        });
    }
    for file in tensor_files {
        let files = match file.home() {
            Home::Slot(id) => {
                let slot = state.memory.optimizers[id.optimizer].names[id.slot].clone();
                optimizers[id.optimizer].slots.entry(slot).or_default()
            }
            Home::Weights { .. } | Home::Buffers => &mut weights,
        };
        files.insert(file.name.clone(), Checksums::default());
    }
    Ok(Manifest {
        step,
        values: state.values.clone(),
        sampler: state.sampler.as_ref().map(|sampler| sampler.place),
        weights,
        optimizers,
        ..Manifest::default()
    })
}

fn fill_in_checksums(manifest: &mut Manifest, mut written: Files) {
    let slots = manifest.optimizers.iter_mut().flat_map(|optimizer| optimizer.slots.values_mut());
    for (name, checksums) in slots.chain([&mut manifest.weights]).flatten() {
        *checksums = written.remove(name).unwrap_or_default();
    }
}
