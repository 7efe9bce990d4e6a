//! What an optimizer remembers, in a form that a checkpoint can move to any mesh.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::selection::Selection;
use super::{DataParallel, Param, ParamId, ScaleOn, Shard, StepRequest, Units};
use crate::device::{Buffer, DType, Device};
use crate::error::{Result, ensure};
use crate::hash::stable_hash;

/// A learning rate, a step count for each parameter, and *slots*: named `f32` values for each weight.
///
/// An optimizer that keeps its state here can be saved and loaded:
///
/// ```
/// use devicemesh::model::{OptimizerState, Shard};
/// use devicemesh::{Optimizer, Result};
///
/// /// Made with `OptimizerState::new(&model, "adagrad", &["squares"], lr)`.
/// struct Adagrad(OptimizerState);
///
/// impl Optimizer for Adagrad {
///     fn update(&mut self, shard: Shard<'_>) -> Result<()> {
///         let lr = self.0.lr() as f32;
///         let squares = self.0.slots(&shard, 1)?[0].as_slice_mut::<f32>()?;
///         let (weights, sums) = (shard.weights.into_slice::<f32>()?, shard.gradient.as_slice::<f32>()?);
///         for at in shard.pieces.iter().flat_map(|piece| piece.range.clone()) {
///             let gradient = sums[at] * shard.gradient_scale;
///             squares[at] += gradient * gradient;
///             weights[at] -= lr * gradient / (squares[at].sqrt() + 1e-10);
///         }
///         Ok(())
///     }
///
///     fn state(&mut self) -> Option<&mut OptimizerState> {
///         Some(&mut self.0)
///     }
/// }
/// ```
pub struct OptimizerState {
    pub(crate) units: Arc<Units>,
    device: Device,
    pub(crate) rule: String,
    pub(crate) names: Vec<String>,
    pub(crate) params: Selection,
    lr: f64,
    steps: Vec<u64>,
    /// The counts before the last step, with a flag that is set if the device has skipped that step.
    steps_before: (Vec<u64>, Option<Arc<AtomicBool>>),
    /// For each unit and each of its shards, the first few slots, as long as that shard.
    pub(crate) slots: Vec<Vec<Vec<Buffer>>>,
}

impl OptimizerState {
    /// The state of an optimizer of all parameters that has made no step. A checkpoint loads only into the same
    /// `rule`. The slots' `names` go into file names, so they are made of `a`-`z`, `0`-`9` and `_`.
    pub fn new(model: &dyn DataParallel, rule: &str, names: &[&str], lr: f64) -> Result<Self> {
        for (at, name) in names.iter().enumerate() {
            let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            ensure!(
                plain && !names[..at].contains(name),
                "the slot name {name:?} is repeated, or not of a-z, 0-9 and _"
            );
        }
        let units = Arc::clone(model.engine().units());
        let mut state = Self {
            device: model.mesh().device().clone(),
            rule: rule.into(),
            names: names.iter().map(|&name| name.into()).collect(),
            params: Selection::default(),
            lr: 0.0,
            steps: vec![0; units.params().len()],
            steps_before: Default::default(),
            slots: units.units().iter().map(|_| Vec::new()).collect(),
            units,
        };
        state.set_lr(lr).map(|()| state)
    }

    /// As [`new`](Self::new), for an optimizer that updates only `params`, and has slots for those alone.
    /// Frozen ones among them are left out.
    pub fn for_params(
        model: &dyn DataParallel,
        params: impl IntoIterator<Item = ParamId>,
        rule: &str,
        names: &[&str],
        lr: f64,
    ) -> Result<Self> {
        let params = Selection::of(model.units(), params)?;
        Ok(Self { params, ..Self::new(model, rule, names, lr)? })
    }

    /// The model's trainable parameters that are left to other optimizers.
    pub fn other_params(&self) -> Vec<ParamId> {
        let is_other = |param: &&Param| param.is_trainable() && !self.params.contains(param);
        self.units.params().iter().filter(is_other).map(Param::id).collect()
    }

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        self.lr
    }

    /// Sets the learning rate. Ranks compare it when they step.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        ensure!(
            lr.is_finite() && lr >= 0.0,
            "the learning rate must be finite and at least 0, not {lr}"
        );
        self.lr = lr;
        Ok(())
    }

    /// Counts a step of a parameter, and returns its number, from 1. Every rank counts each piece.
    pub fn count_step(&mut self, param: ParamId) -> Result<u64> {
        let steps = &mut self.steps[self.units.param(param)?.index()];
        *steps += 1;
        Ok(*steps)
    }

    /// The first `count` slots of a shard's weights, which start as zeros. A save compares how many each rank has.
    pub fn slots(&mut self, shard: &Shard<'_>, count: usize) -> Result<&mut [Buffer]> {
        self.allocate(self.units.unit_index(shard.unit)?, shard.stretch, shard.weights.len(), count)
    }

    /// The memory that the slots take on this rank.
    pub fn bytes(&self) -> usize {
        self.slots.iter().flatten().flatten().map(|slot| slot.len() * slot.dtype().size()).sum()
    }

    pub(crate) fn allocate(
        &mut self,
        unit: usize,
        stretch: usize,
        len: usize,
        count: usize,
    ) -> Result<&mut [Buffer]> {
        let (stretches, names) = (&mut self.slots[unit], &self.names);
        ensure!(count <= names.len(), "{count} slots were asked for, but there are only {names:?}");
        stretches.resize_with(stretches.len().max(stretch + 1), Vec::new);
        let slots = &mut stretches[stretch];
        ensure!(
            slots.iter().all(|slot| slot.len() == len),
            "this optimizer has stepped another model"
        );
        while slots.len() < count {
            slots.push(Buffer::zeros(&self.device, DType::F32, len)?);
        }
        Ok(&mut slots[..count])
    }

    /// What the engine needs to know of this optimizer's step.
    pub(crate) fn request(&self, model: &dyn DataParallel) -> Result<StepRequest> {
        ensure!(self.units.is_like(model.units()), "this optimizer belongs to another model");
        Ok(StepRequest {
            params: self.params.clone(),
            lr: Some(self.lr),
            settings: stable_hash(self.rule.as_bytes()),
            scale: ScaleOn::Host,
        })
    }

    /// The step count of each parameter, without a step that the device is known to have skipped.
    pub(crate) fn steps(&self) -> &[u64] {
        match &self.steps_before {
            (before, Some(was_skipped)) if was_skipped.load(Ordering::Relaxed) => before,
            _ => &self.steps,
        }
    }

    /// The step count of each parameter, and the slots of one shard.
    pub(crate) fn steps_and_slots(
        &mut self,
        unit: usize,
        stretch: usize,
    ) -> (&[u64], &mut [Buffer]) {
        (&self.steps, self.slots[unit].get_mut(stretch).map_or(&mut [], Vec::as_mut_slice))
    }

    pub(crate) fn set_steps(&mut self, steps: Vec<u64>) {
        (self.steps, self.steps_before.1) = (steps, None);
    }

    /// Prepares to count a step. See [`Update::was_skipped`](super::Update::was_skipped).
    pub(crate) fn begin_step(&mut self, was_skipped: Option<Arc<AtomicBool>>) {
        let (before, flag) = &mut self.steps_before;
        if flag.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            std::mem::swap(&mut self.steps, before);
        }
        *flag = was_skipped;
        if flag.is_some() {
            before.clone_from(&self.steps);
        }
    }
}

impl fmt::Debug for OptimizerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OptimizerState")
            .field("rule", &self.rule)
            .field("lr", &self.lr)
            .finish_non_exhaustive()
    }
}
