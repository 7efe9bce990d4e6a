//! Making a model folder, with or without what makes it a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::gather::Writer;
use super::manifest::{self, Files, Manifest};
use super::memory::{Home, TensorFile};
use super::staging::{self, Staging};
use super::write::{self, Encoding};
use super::{State, all_succeed, files, index, is_first, together};
use crate::device::DType;
use crate::error::{Error, Result, ensure, error};
use crate::model::Sharding;

#[derive(Clone, Copy, Debug)]
pub(super) enum Form {
    Checkpoint { step: u64 },
    Export(DType),
}

/// Saves in a folder inside `parent`, and returns that. The first rank calls `begin` with the names
/// of the files, and `tidy` once the folder is durable.
pub(super) fn save(
    state: &State<'_>,
    form: Form,
    parent: &Path,
    begin: impl FnOnce(&[&str]) -> Result<Staging>,
    tidy: impl FnOnce(),
) -> Result<PathBuf> {
    let (memory, sharding) = (&state.memory, state.memory.sharding());
    let (engine, world) = (memory.model.engine(), sharding.mesh.world());
    let tensor_files = Vec::from_iter(memory.weights().into_iter().chain(memory.slots()));
    let (encoding, purpose) = match form {
        Form::Checkpoint { step } => {
            (Encoding::Checkpoint, format!("save step {step} with {}", state.describe()))
        }
        Form::Export(dtype) => (Encoding::Export(dtype), format!("export weights as {dtype}")),
    };
    let prepare = || {
        // On a GPU, this is where a collective that did not match shows.
        sharding.mesh.device().synchronize()?;
        let names = file_names(state, &tensor_files, encoding)?;
        engine.expect_fit_to_save()?;
        ensure!(
            matches!(form, Form::Export(_)) || !engine.is_averaged()?,
            "a checkpoint needs the weights themselves, not their average; export the average, or save it with `State::average`"
        );
        Ok((names, Writer::new(memory, &tensor_files, encoding)?))
    };
    let (names, writer) = all_succeed(sharding, &purpose, prepare())?;
    state.expect_alike(&tensor_files)?;

    let (folder, staging) = stage(sharding, &purpose, parent, || begin(&names))?;
    let written = all_succeed(sharding, &purpose, writer.write(&folder))?;
    let notes =
        world.gather(&sharding.all_ranks, &purpose, &(written, state.rank_values_as_text()))?;
    let (written, rank_values): (Vec<_>, Vec<_>) = notes.into_iter().unzip();
    let finish = |staging: Staging| {
        for file in &tensor_files {
            files::open(&folder.join(&file.name)).map_err(|cause| unshared(&cause))?;
        }
        let weights = tensor_files.iter().filter(|file| !matches!(file.home(), Home::Slot(_)));
        let index = index::of(weights, encoding.dtype());
        files::create(&folder.join(index::NAME), index.as_bytes())?;
        for (name, contents) in &state.attached {
            files::create_inside(&folder, name, contents)?;
        }
        if let Form::Checkpoint { step } = form {
            let written = written.into_iter().flatten().collect();
            let manifest = Manifest {
                rank_values: manifest::by_name(&rank_values)?,
                index_crc32: manifest::text_crc(&index),
                ..manifest(state, step, &tensor_files, written)?
            };
            files::create(&folder.join(manifest::NAME), manifest.encode()?.as_bytes())?;
        }
        staging.publish().map(|()| tidy())
    };
    all_succeed(sharding, &purpose, staging.map_or(Ok(()), finish))?;
    Ok(folder.with_extension(""))
}

/// The first rank calls `begin`, and all learn the folder inside `parent` that it has made.
pub(super) fn stage(
    sharding: &Sharding,
    purpose: &str,
    parent: &Path,
    begin: impl FnOnce() -> Result<Staging>,
) -> Result<(PathBuf, Option<Staging>)> {
    let staging = is_first(sharding).then(begin).transpose();
    let name = staging.as_ref().map(|staging| {
        staging.as_ref().and_then(|staging| staging.folder().file_name()).map(ToOwned::to_owned)
    });
    let folder = parent.join(
        together(sharding, purpose, name.map_err(Error::clone))?.swap_remove(0).unwrap_or_default(),
    );
    let staging = staging?;
    // Even a rank with nothing to write must be able to load this later.
    all_succeed(
        sharding,
        purpose,
        files::open(&folder.join(staging::LIST)).map_err(|cause| unshared(&cause)),
    )?;
    Ok((folder, staging))
}

fn unshared(cause: &Error) -> Error {
    error!(System, "{cause}; all ranks must save to one folder, on a file system that they share")
}

/// All files of the folder, if the state can be saved.
pub(super) fn file_names<'a>(
    state: &'a State<'_>,
    tensor_files: &'a [TensorFile],
    encoding: Encoding,
) -> Result<Vec<&'a str>> {
    state.check()?;
    tensor_files.iter().try_for_each(|file| write::header(file, encoding).map(drop))?;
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
    Ok(names.into_iter().collect())
}

/// All but the index's checksum and the ranks' own values.
fn manifest(
    state: &State<'_>,
    step: u64,
    tensor_files: &[TensorFile],
    mut written: Files,
) -> Result<Manifest> {
    let (model, mut optimizers) = (state.memory.model, Vec::new());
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
        if let Home::Slot(id) = file.home() {
            let slot = state.memory.optimizers[id.optimizer].names[id.slot].clone();
            let files = optimizers[id.optimizer].slots.entry(slot).or_default();
            files.extend(written.remove_entry(&file.name));
        }
    }
    let checksum = |(&name, contents): (&&str, &&[u8])| (name.into(), crc32fast::hash(contents));
    Ok(Manifest {
        step,
        run: Some(manifest::Run::new(model.engine().run_identity(), model.engine().steps()?)),
        values: state.values.clone(),
        sampler: state.sampler.as_ref().map(|sampler| sampler.place),
        attached: state.attached.iter().map(checksum).collect(),
        weights: written,
        optimizers,
        ..Manifest::default()
    })
}
