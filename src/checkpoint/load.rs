//! Restoring a checkpoint. All of it is read and checked once, before anything changes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::access::Access;
use super::catalog::{Catalog, Tolerated};
use super::files::{self, bad};
use super::manifest::{self, Manifest};
use super::memory::{Home, Memory, sections};
use super::read::{self, Reader, Source};
use super::{State, base, index};
use crate::error::{Result, error};
use crate::model::{OptimizerState, RunIdentity};

/// What a checkpoint has besides the [`State`] that it restored.
#[derive(Clone, Debug)]
pub struct Loaded {
    folder: PathBuf,
    step: u64,
    samples: Option<usize>,
    values: BTreeMap<String, Value>,
    rank_values: BTreeMap<String, Vec<Value>>,
}

impl Loaded {
    /// The checkpoint's own folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The step with which it was saved.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// How many samples its sampler has, if it has one, whether or not that was restored.
    pub fn samples(&self) -> Option<usize> {
        self.samples
    }

    /// A value that was saved with [`State::value`], if there is one of this name.
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.values.get(name).map(|value| self.parse(name, value)).transpose()
    }

    /// The values that were saved with [`State::rank_value`], if there are any of this name: one for each rank
    /// that saved, in the order of its mesh. After a change of mesh there may be more or fewer than there are ranks
    /// now, and it is for the program to deal them out.
    pub fn rank_values<T: DeserializeOwned>(&self, name: &str) -> Result<Option<Vec<T>>> {
        let parse_all =
            |values: &Vec<Value>| values.iter().map(|it| self.parse(name, it)).collect();
        self.rank_values.get(name).map(parse_all).transpose()
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, value: &Value) -> Result<T> {
        T::deserialize(value).map_err(|cause| {
            error!(Invalid, "value {name:?} of {:?} has another type: {cause}", self.folder)
        })
    }
}

/// Restores `state` from one checkpoint's folder, and discards any gradients. The checkpoint may be of any
/// mesh, strategy and grouping into units. If it is damaged or does not fit, all stays as it was.
/// If it holds [only what trains](super::Checkpoints::trainable_only), the model must have its frozen weights already.
///
/// ```
/// use devicemesh::checkpoint::{self, Checkpoints, State};
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [2], Init::Constant(3.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// # let series = tempfile::tempdir().unwrap();
/// let folder = Checkpoints::new(&series).save(7, State::of(&model))?;
/// model.write(point, [0.0_f32; 2].as_slice().into())?;
/// assert_eq!(checkpoint::load(folder, State::of(&model))?.step(), 7);
/// assert_eq!(model.read(point)?.sum(), 6.0);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub fn load(folder: impl AsRef<Path>, state: State<'_>) -> Result<Loaded> {
    let mut access = Access::new(state.memory.model, "(load)")?;
    load_with(&mut access, folder.as_ref(), state, Lineage::Fork)
}

/// Which run a model belongs to after a load, when it saves in another folder than the checkpoint's.
#[derive(Clone, Copy)]
pub(super) enum Lineage {
    SameRun,
    /// Its own, so that two jobs which start from one checkpoint never remove each other's.
    Fork,
}

pub(super) fn load_with(
    access: &mut Access<'_>,
    folder: &Path,
    mut state: State<'_>,
    lineage: Lineage,
) -> Result<Loaded> {
    let (model, peers) = (state.memory.model, &access.peers);
    let purpose = format!("load {}", state.describe());
    let opened = peers.all_succeed(&purpose, Opened::new(folder, &state))?;
    peers.expect_same_files(&purpose, opened.identity)?;
    if let Some(base) = &opened.manifest.base {
        base::expect_loaded(base, folder, &state.memory, peers)?;
    }

    let mut reader = Reader::new();
    let checked = opened
        .sources(folder, &mut state.memory)
        .and_then(|sources| Ok((reader.checksums(&sources)?, sources)));
    let (shares, sources) = peers.all_succeed(&purpose, checked)?;
    peers.all_succeed(&purpose, read::verify(peers, &sources, &shares))?;

    model.zero_grad()?;
    reader.fill(&mut state.memory, &sources, Some(&shares))?;
    let Manifest { step, run, values, rank_values, sampler, optimizers, .. } = opened.manifest;
    let id = match lineage {
        Lineage::SameRun => opened.run.id,
        Lineage::Fork => model.engine().run_identity().id,
    };
    model
        .engine()
        .continue_run(RunIdentity { id, ..opened.run }, run.map_or(step, |run| run.steps))?;
    for (optimizer, (index, _)) in state.memory.optimizers.into_iter().zip(opened.optimizers) {
        let (saved, params) = (&optimizers[index], model.units().params().iter());
        optimizer.set_lr(saved.lr)?;
        optimizer
            .set_steps(params.map(|it| saved.steps.get(it.name()).copied().unwrap_or(0)).collect());
    }
    if let Some((sampler, place)) = state.sampler.zip(sampler) {
        sampler.place = place;
    }
    if peers.is_first() {
        access.kept.claims.note_loaded(folder, opened.run.id);
    }
    let samples = sampler.map(|place| place.samples as usize);
    Ok(Loaded { folder: folder.into(), step, samples, values, rank_values })
}

/// A checkpoint whose small files and headers are sound.
struct Opened {
    manifest: Manifest,
    identity: u32,
    run: RunIdentity,
    weights: Catalog,
    /// For each optimizer of the state, its index in the manifest, and a catalog for each of its slots.
    optimizers: Vec<(usize, Vec<Catalog>)>,
}

impl Opened {
    fn new(folder: &Path, state: &State<'_>) -> Result<Self> {
        state.check()?;
        state.memory.expect_none_lent()?;
        let (manifest, identity) = Manifest::read(folder)?;
        // We need no index, but other loaders do.
        let path = folder.join(index::NAME);
        let index = files::read_text(&path)?;
        index::parse(&path, &index)?;
        if manifest::text_crc(&index) != manifest.index_crc32 {
            return Err(bad(&path, "is damaged or was edited: its checksum is wrong"));
        }

        let lacks =
            |what| bad(folder, format_args!("has no {what}; leave that out of the `State`"));
        if let Some(sampler) = &state.sampler {
            let (saved, ours) =
                (manifest.sampler.ok_or_else(|| lacks("sampler"))?, sampler.place.samples);
            if saved.samples != ours || saved.dealt >= ours {
                return Err(bad(
                    folder,
                    format_args!(
                        "is of other data: its sampler has {} samples, and this one {ours}",
                        saved.samples
                    ),
                ));
            }
        }
        let own_seed = state.memory.model.engine().run_identity().seed;
        let run = RunIdentity {
            id: manifest
                .run_id()
                .ok_or_else(|| bad(folder, "has a manifest whose run has no valid id"))?,
            seed: manifest.run.as_ref().map_or(own_seed, |run| run.seed),
        };

        let mut optimizers = Vec::<(usize, _)>::new();
        for optimizer in &state.memory.optimizers {
            let is_free =
                |(index, _): &(usize, _)| optimizers.iter().all(|(taken, _)| taken != index);
            let free = manifest.optimizers.iter().enumerate().filter(is_free);
            let (index, saved) =
                best_fit(optimizer, free).ok_or_else(|| lacks("optimizer state"))?;
            if let Some(name) = stepped_elsewhere(optimizer, &manifest.optimizers, index) {
                let rule = &saved.rule;
                let fault = format!(
                    "has the state of {name:?} in another {rule} than that of the other parameters; divide them among the optimizers as the saving program did"
                );
                return Err(bad(folder, fault));
            }
            optimizers.push((index, open_slots(folder, optimizer, saved)?));
        }
        let weights = Catalog::of_checked(folder, &manifest.weights)?;
        Ok(Self { manifest, identity, run, weights, optimizers })
    }

    /// Pairs the sections with their tensors, having allocated the slots that are stored.
    fn sources(&self, folder: &Path, memory: &mut Memory<'_>) -> Result<Vec<Source<'_>>> {
        let units = memory.model.units();
        let is_in_base =
            |name: &str| self.manifest.base.iter().any(|base| base.tensors.contains_key(name));
        let weights = sections(memory.weights_where(|tensor| !is_in_base(&tensor.name)));
        self.weights.fit(folder, &weights, Tolerated::default())?;
        let source = |section| Source { section, catalog: &self.weights };
        let mut sources = Vec::from_iter(weights.into_iter().map(source));

        for (optimizer, (_, catalogs)) in self.optimizers.iter().enumerate() {
            let params = memory.optimizers[optimizer].params.clone();
            for unit in 0..units.units().len() {
                let stretches =
                    params.stretches(units, unit).zip(memory.stretches(optimizer, unit));
                for (index, (stretch, range)) in stretches.enumerate() {
                    let names = || stretch.params.iter().map(|&index| units.params()[index].name());
                    let is_stored = |slot: &Catalog| names().any(|name| slot.0.contains_key(name));
                    let count = catalogs.iter().rposition(is_stored).map_or(0, |last| last + 1);
                    memory.optimizers[optimizer].allocate(unit, index, range.len(), count)?;
                }
            }
        }
        for section in sections(memory.slots()) {
            let Home::Slot(id) = section.home else { unreachable!("these are slots") };
            sources.push(Source { catalog: &self.optimizers[id.optimizer].1[id.slot], section });
        }
        for catalog in self.optimizers.iter().flat_map(|(_, catalogs)| catalogs) {
            let of_slot = sources.iter().filter(|source| std::ptr::eq(source.catalog, catalog));
            // Parameters may have been frozen or thawed since.
            let tolerated = Tolerated { missing: true, extra: true };
            catalog.fit(folder, of_slot.map(|source| &source.section), tolerated)?;
        }
        Ok(sources)
    }
}

/// The saved optimizer of the same rule that has the most of this one's parameters, or else the first of any rule.
fn best_fit<'a>(
    optimizer: &OptimizerState,
    saved: impl DoubleEndedIterator<Item = (usize, &'a manifest::Optimizer)>,
) -> Option<(usize, &'a manifest::Optimizer)> {
    let own = || optimizer.units.params().iter().filter(|param| optimizer.params.contains(param));
    saved.rev().max_by_key(|(_, saved)| {
        let shared = own().filter(|param| saved.steps.contains_key(param.name())).count();
        (saved.rule == optimizer.rule).then_some(shared)
    })
}

/// A parameter of this optimizer whose state would be lost, because it is in a saved optimizer of the same rule
/// other than the `chosen` one.
fn stepped_elsewhere<'a>(
    optimizer: &'a OptimizerState,
    saved: &[manifest::Optimizer],
    chosen: usize,
) -> Option<&'a str> {
    let has_state = |saved: &manifest::Optimizer, name: &str| {
        saved.rule == optimizer.rule && saved.steps.get(name).is_some_and(|&steps| steps > 0)
    };
    let own = optimizer.units.params().iter().filter(|param| optimizer.params.contains(param));
    own.map(|param| param.name())
        .find(|name| !has_state(&saved[chosen], name) && saved.iter().any(|it| has_state(it, name)))
}

/// A catalog for each of an optimizer's slots.
fn open_slots(
    folder: &Path,
    optimizer: &OptimizerState,
    saved: &manifest::Optimizer,
) -> Result<Vec<Catalog>> {
    if saved.rule != optimizer.rule
        || !saved.slots.keys().all(|name| optimizer.names.contains(name))
    {
        let (theirs, ours) = (Vec::from_iter(saved.slots.keys()), &optimizer.names);
        let (their_rule, our_rule) = (&saved.rule, &optimizer.rule);
        let fault = format!(
            "has the state of {their_rule:?}, {theirs:?}, and not of {our_rule:?}, {ours:?}"
        );
        return Err(bad(folder, fault));
    }
    let open = |name| {
        saved.slots.get(name).map_or(Ok(Catalog::default()), |it| Catalog::of_checked(folder, it))
    };
    optimizer.names.iter().map(open).collect()
}
