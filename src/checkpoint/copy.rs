//! A [`State`] as it passes from a rank to the same rank of another replica: an outline, and a run of values.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::State;
use super::memory::Memory;
use crate::comm::ModelTag;
use crate::data::Place;
use crate::device::{Buffer, View, ViewMut};
use crate::error::{Result, ensure, error};
use crate::hash::stable_hash;
use crate::model::RunIdentity;

/// All of a state but its tensors' values.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outline {
    /// What must be the same in two replicas, in words.
    description: String,
    history: (RunIdentity, ModelTag),
    optimizers: Vec<OptimizerOutline>,
    sampler: Option<Place>,
    /// The program's own, as JSON.
    pub values: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct OptimizerOutline {
    lr: f64,
    steps: Vec<u64>,
    /// For each unit and each of its shards, the length of each slot that has been made.
    slots: Vec<Vec<Vec<usize>>>,
}

impl State<'_> {
    /// Fails unless another replica could go on from this state alone.
    pub(crate) fn expect_fit_to_copy(&self) -> Result<()> {
        let engine = self.memory.model.engine();
        self.mistake.clone().map_or(Ok(()), Err)?;
        if let Some(name) = self.rank_values.keys().next() {
            return Err(error!(
                Invalid,
                "an elastic run cannot have the rank_value {name:?}, which would be lost with its replica"
            ));
        }
        let (stepped, listed) = (engine.optimizers_with_state()?, self.memory.optimizers.len());
        ensure!(
            stepped <= listed,
            "the `State` lists {listed} of the {stepped} optimizers that step this model; a replica that comes back needs them all"
        );
        ensure!(
            !engine.is_averaged()?,
            "cannot begin a step while an average stands in for the weights"
        );
        ensure!(
            !engine.has_pending_gradients()?,
            "cannot begin a step with gradients that have not been applied; step the optimizer, or call zero_grad"
        );
        Ok(())
    }

    pub(crate) fn is_of(&self, engine: &crate::model::Engine) -> bool {
        std::ptr::eq(self.memory.model.engine().sharding(), engine.sharding())
    }

    pub(crate) fn place_of_sampler(&mut self) -> Option<&mut Place> {
        self.sampler.as_mut().map(|sampler| &mut sampler.place)
    }

    /// The same state, for one call.
    pub(crate) fn reborrow(&mut self) -> State<'_> {
        let optimizers = self.memory.optimizers.iter_mut().map(|it| &mut **it).collect();
        State {
            memory: Memory { model: self.memory.model, optimizers },
            is_for_training: self.is_for_training,
            sampler: self.sampler.as_deref_mut(),
            values: self.values.clone(),
            rank_values: self.rank_values.clone(),
            attached: self.attached.clone(),
            mistake: self.mistake.clone(),
        }
    }

    pub(crate) fn outline(&self) -> Result<Outline> {
        let engine = self.memory.model.engine();
        engine.expect_fit_to_save()?;
        let lens = |shards: &Vec<Vec<Buffer>>| {
            shards.iter().map(|slots| slots.iter().map(Buffer::len).collect()).collect()
        };
        let optimizers = self.memory.optimizers.iter().map(|it| OptimizerOutline {
            lr: it.lr(),
            steps: it.steps().into(),
            slots: it.slots.iter().map(lens).collect(),
        });
        Ok(Outline {
            description: self.describe_layout(),
            history: engine.history()?,
            optimizers: optimizers.collect(),
            sampler: self.sampler.as_ref().map(|sampler| sampler.place),
            values: self
                .values
                .iter()
                .map(|(name, value)| (name.clone(), value.to_string()))
                .collect(),
        })
    }

    /// Lends this rank's weights, buffers and slots in turn.
    pub(crate) fn read_values(&self, mut read: impl FnMut(View<'_>) -> Result<()>) -> Result<()> {
        let (engine, flats) = (self.memory.model.engine(), self.memory.model.units().flats().len());
        engine
            .read_weights(|store| (0..flats).try_for_each(|flat| read(store.shard(flat).view())))?;
        read(engine.buffers().lend_all()?.view())?;
        let slots =
            self.memory.optimizers.iter().flat_map(|it| it.slots.iter().flatten().flatten());
        slots.map(Buffer::view).try_for_each(read)
    }

    /// Becomes the state of this `outline`. `write` gets the tensors in the order of [`read_values`](Self::read_values).
    pub(crate) fn write_values(
        &mut self,
        outline: &Outline,
        mut write: impl FnMut(ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let (own, theirs) = (self.describe_layout(), &outline.description);
        if own != *theirs {
            return Err(error!(Mismatch, "this replica has {own}, but the run has {theirs}"));
        }
        let (engine, flats) = (self.memory.model.engine(), self.memory.model.units().flats().len());
        engine.adopt_history(outline.history)?;
        engine.change_weights(|store| {
            (0..flats).try_for_each(|flat| write(store.shard_mut(flat)?))
        })?;
        write(engine.buffers().lend_all()?.view_mut())?;
        for (optimizer, OptimizerOutline { lr, steps, slots }) in
            self.memory.optimizers.iter_mut().zip(&outline.optimizers)
        {
            optimizer.set_lr(*lr)?;
            optimizer.set_steps(steps.clone());
            for (unit, shards) in slots.iter().enumerate() {
                optimizer.slots[unit].resize_with(shards.len(), Vec::new);
                for (shard, lens) in shards.iter().enumerate() {
                    optimizer.slots[unit][shard].truncate(lens.len());
                    let slots = optimizer.allocate(
                        unit,
                        shard,
                        lens.first().copied().unwrap_or(0),
                        lens.len(),
                    )?;
                    slots.iter_mut().try_for_each(|slot| write(slot.view_mut()))?;
                }
            }
        }
        if let Some((own, place)) = self.place_of_sampler().zip(outline.sampler) {
            *own = place;
        }
        Ok(())
    }

    /// A hash of all of this rank's part, but for the program's own values.
    pub(crate) fn hash(&self) -> Result<u32> {
        let (mut hasher, outline) = (crc32fast::Hasher::new(), self.outline()?);
        hasher
            .update(&crate::world::wire::encode(&Outline { values: BTreeMap::new(), ..outline })?);
        self.read_values(|values| {
            values.read_in_pieces(|piece| {
                hasher.update(bytemuck::cast_slice(piece));
                Ok(())
            })
        })?;
        Ok(hasher.finalize())
    }

    fn describe_layout(&self) -> String {
        let (sharding, units) = (self.memory.sharding(), self.memory.model.units());
        let params =
            units.params().iter().map(|it| (it.name(), it.part(), it.is_trainable(), &it.range));
        let slices = (0..units.flats().len()).map(|flat| sharding.held(flat).range);
        let optimizers = self.memory.optimizers.iter().map(|it| (it.params.digest, &it.names));
        let layout = (
            Vec::from_iter(params),
            Vec::from_iter(slices),
            Vec::from_iter(optimizers),
            units.buffers().len(),
        );
        let samples =
            self.sampler.as_ref().map_or(String::new(), |it| format!(" of {}", it.describe()));
        format!(
            "{}{samples} on a {} mesh {:?}, with {}, and parameters whose layout has the hash {:08x}",
            self.describe(),
            sharding.mesh.device().kind(),
            sharding.mesh.shape(),
            sharding.settings,
            stable_hash(format!("{layout:?}").as_bytes()) as u32
        )
    }
}
