//! The list of what a checkpoint saves or restores.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::memory::{Memory, TensorFile};
use super::peers::Peers;
use crate::data::Sampler;
use crate::error::{Error, Result, ensure, error, who_did_what};
use crate::hash::{random, stable_hash};
use crate::model::{DataParallel, Optimizer, OptimizerState};
use crate::optim::Ema;

/// What to save, or to restore. Make one for each call; a mistake in it is reported by that call.
/// [`Checkpoints`](super::Checkpoints) has an example.
pub struct State<'a> {
    pub(super) memory: Memory<'a>,
    /// Whether there is an optimizer, and not only an average.
    pub(super) is_for_training: bool,
    pub(super) sampler: Option<&'a mut Sampler>,
    pub(super) values: BTreeMap<String, Value>,
    pub(super) rank_values: BTreeMap<String, Value>,
    pub(super) attached: BTreeMap<&'a str, &'a [u8]>,
    pub(super) mistake: Option<Error>,
}

impl<'a> State<'a> {
    /// A model's weights and buffers. Gradients are not saved, so save between a step and the next backward.
    pub fn of(model: &'a dyn DataParallel) -> Self {
        let memory = Memory { model, optimizers: Vec::new() };
        Self {
            memory,
            is_for_training: false,
            sampler: None,
            values: BTreeMap::new(),
            rank_values: BTreeMap::new(),
            attached: BTreeMap::new(),
            mistake: None,
        }
    }

    /// Also an optimizer's state, step counts and learning rate. Its config stays the program's. Call it once
    /// for each optimizer; on loading, each gets the saved state of its own rule and parameters.
    #[must_use]
    pub fn optimizer(self, optimizer: &'a mut dyn Optimizer) -> Self {
        Self { is_for_training: true, ..self }.unless(|state| {
            state.add(optimizer.state().ok_or_else(|| {
                error!(Invalid, "this optimizer cannot be saved or loaded, because it does not implement `Optimizer::state`")
            })?)
        })
    }

    /// Also an average of the weights. Its decay stays the program's.
    #[must_use]
    pub fn average(self, average: &'a mut Ema) -> Self {
        self.unless(|state| state.add(&mut average.state))
    }

    fn add(&mut self, optimizer: &'a mut OptimizerState) -> Result<()> {
        let (is_like, index) =
            (optimizer.units.is_like(self.memory.model.units()), self.memory.optimizers.len());
        self.memory.optimizers.push(optimizer);
        let fits = |(unit, stretches): (usize, &Vec<Vec<crate::Buffer>>)| {
            let ranges = self.memory.stretches(index, unit);
            let has_len = |(at, slots): (usize, &Vec<crate::Buffer>)| {
                slots
                    .iter()
                    .all(|slot| ranges.get(at).is_some_and(|range| range.len() == slot.len()))
            };
            stretches.iter().enumerate().all(has_len)
        };
        if !is_like || !self.memory.optimizers[index].slots.iter().enumerate().all(fits) {
            self.memory.optimizers.pop();
            return Err(error!(Invalid, "this optimizer belongs to another model"));
        }
        Ok(())
    }

    /// Also a sampler's seed and place.
    #[must_use]
    pub fn sampler(self, sampler: &'a mut Sampler) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// Also saves a small value of the mesh's first rank, as JSON. [`Loaded::value`](super::Loaded::value)
    /// returns it.
    #[must_use]
    pub fn value<T: Serialize + DeserializeOwned + PartialEq>(self, name: &str, value: &T) -> Self {
        self.unless(|state| {
            to_json(name, value).map(|json| _ = state.values.insert(name.into(), json))
        })
    }

    /// Also saves a small value of every rank, such as its place in a data stream of its own.
    /// [`Loaded::rank_values`](super::Loaded::rank_values) returns those of all ranks.
    #[must_use]
    pub fn rank_value<T: Serialize + DeserializeOwned + PartialEq>(
        self,
        name: &str,
        value: &T,
    ) -> Self {
        self.unless(|state| {
            to_json(name, value).map(|json| _ = state.rank_values.insert(name.into(), json))
        })
    }

    /// Also saves a small file of the mesh's first rank, such as `config.json`. Loading ignores it.
    /// The name may lead into a subfolder, as `templates/chat.jinja` does.
    #[must_use]
    pub fn file(self, name: &'a str, contents: &'a [u8]) -> Self {
        self.unless(|state| {
            let is_plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains('\0');
            let plain = name.split('/').all(is_plain);
            ensure!(plain, "{name:?} is not the name of a file in the checkpoint's folder");
            state.attached.insert(name, contents);
            Ok(())
        })
    }

    fn unless(mut self, fails: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        if let Err(mistake) = fails(&mut self) {
            self.mistake.get_or_insert(mistake);
        }
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        self.memory.model.units().expect_whole_tensors("a checkpoint or an export")?;
        self.mistake.clone().map_or(Ok(()), Err)
    }

    /// What goes into the purpose of a save or a load, which ranks compare.
    pub(super) fn describe(&self) -> String {
        let optimizers = self.memory.optimizers.iter().map(|it| format!(" and {} state", it.rule));
        let sampler = self.sampler.is_some().then(|| " and a sampler".to_owned());
        ["weights".into()].into_iter().chain(optimizers).chain(sampler).collect()
    }

    /// Fails unless all ranks would save the same of what only the first rank's copy is written.
    pub(super) fn expect_alike(&self, files: &[TensorFile], peers: &Peers) -> Result<()> {
        let mut facts = Vec::new();
        for optimizer in &self.memory.optimizers {
            let (rule, steps) =
                (&optimizer.rule, stable_hash(bytemuck::cast_slice(optimizer.steps())));
            facts.push(format!("has {rule} at the learning rate {}", optimizer.lr() as f32));
            facts.push(format!("has step counts of {rule} with the hash {:08x}", steps as u32));
        }
        let tensors = files.iter().map(|file| file.tensors().count()).sum::<usize>();
        facts.push(format!(
            "has {tensors} tensors in {} files, with its optimizers' slots",
            files.len()
        ));
        let names = files
            .iter()
            .flat_map(TensorFile::tensors)
            .map(|tensor| stable_hash(tensor.name.as_bytes()));
        facts.push(format!(
            "has tensors whose names have the hash {:08x}",
            names.fold(0, random) as u32
        ));
        facts.extend(
            self.sampler.as_ref().map(|sampler| format!("has a sampler at {:?}", sampler.place)),
        );
        facts.push(format!("has its own values {:?}", Vec::from_iter(self.rank_values.keys())));

        let all = peers.together("compare what they save", Ok(facts))?;
        let differs = |at: &usize| all.iter().any(|facts| facts[*at] != all[0][*at]);
        let Some(at) = (0..all[0].len()).find(differs) else { return Ok(()) };
        let ranks =
            peers.ranks.iter().zip(all).map(|(&rank, mut facts)| (rank, facts.swap_remove(at)));
        Err(error!(Mismatch, "ranks would save different states: {}", who_did_what(ranks)))
    }

    pub(super) fn rank_values_as_text(&self) -> BTreeMap<String, String> {
        self.rank_values.iter().map(|(name, value)| (name.clone(), value.to_string())).collect()
    }
}

fn to_json<T: Serialize + DeserializeOwned + PartialEq>(name: &str, value: &T) -> Result<Value> {
    // Through text, as when it is loaded, and as deep as in the manifest.
    let text = serde_json::to_string(&[[[value]]]);
    let stored = text.and_then(|text| serde_json::from_str::<[[[Value; 1]; 1]; 1]>(&text));
    let stored = stored.ok().map(|[[[stored]]]| stored);
    stored.filter(|stored| T::deserialize(stored).is_ok_and(|back| back == *value)).ok_or_else(|| {
        error!(Invalid, "value {name:?} would not come back the same from JSON, which has no NaN or infinity, and only text as keys")
    })
}

impl fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "State({})", self.describe())
    }
}
