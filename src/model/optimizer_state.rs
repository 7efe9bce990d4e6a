//! What an optimizer remembers, in a form that a checkpoint can move to any mesh.

use std::fmt;

use super::{DataParallel, ParamId, Shard, Units};
use crate::device::{Buffer, DType, Device};
use crate::error::{Result, ensure};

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
    pub(crate) units: Units,
    device: Device,
    pub(crate) rule: String,
    pub(crate) names: Vec<String>,
    lr: f64,
    pub(crate) steps: Vec<u64>,
    /// For each unit, the first few slots, as long as its shard.
    pub(crate) slots: Vec<Vec<Buffer>>,
}

impl OptimizerState {
    /// The state of an optimizer that has made no step. A checkpoint loads only into the same `rule`.
    /// The slots' `names` go into file names, so they are made of `a`-`z`, `0`-`9` and `_`.
    pub fn new(model: &dyn DataParallel, rule: &str, names: &[&str], lr: f64) -> Result<Self> {
        for (at, name) in names.iter().enumerate() {
            let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            ensure!(
                plain && !names[..at].contains(name),
                "the slot name {name:?} is repeated, or not of a-z, 0-9 and _"
            );
        }
        let units = model.units().clone();
        let mut state = Self {
            device: model.mesh().device().clone(),
            rule: rule.into(),
            names: names.iter().map(|&name| name.into()).collect(),
            lr: 0.0,
            steps: vec![0; units.params().len()],
            slots: units.units().iter().map(|_| Vec::new()).collect(),
            units,
        };
        state.set_lr(lr).map(|()| state)
    }

    /// The learning rate.
    pub fn lr(&self) -> f64 {
        self.lr
    }

    /// Sets the learning rate.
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

    /// The first `count` slots of a shard's weights, which start as zeros. Ranks ask for the same.
    pub fn slots(&mut self, shard: &Shard<'_>, count: usize) -> Result<&mut [Buffer]> {
        self.allocate(self.units.unit_index(shard.unit)?, shard.weights.len(), count)
    }

    /// The memory that the slots take on this rank.
    pub fn bytes(&self) -> usize {
        self.slots.iter().flatten().map(|slot| slot.len() * slot.dtype().size()).sum()
    }

    pub(crate) fn allocate(
        &mut self,
        unit: usize,
        len: usize,
        count: usize,
    ) -> Result<&mut [Buffer]> {
        let (slots, names) = (&mut self.slots[unit], &self.names);
        ensure!(count <= names.len(), "{count} slots were asked for, but there are only {names:?}");
        ensure!(
            slots.iter().all(|slot| slot.len() == len),
            "this optimizer has stepped another model"
        );
        while slots.len() < count {
            slots.push(Buffer::zeros(&self.device, DType::F32, len)?);
        }
        Ok(&mut slots[..count])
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
