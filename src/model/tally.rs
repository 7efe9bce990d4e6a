//! What ranks must learn from each other before a step: which parameters were used, and the norm.
//!
//! Both travel in one vector, the sum of squares followed by a count for each parameter, so a step
//! adds at most one small collective for each group.

use std::sync::Arc;

use super::{Param, Units, Waits};
use crate::comm::{Call, Group, Kind, ReduceOp};
use crate::device::{Buffer, DType, Device, View, kernels};
use crate::error::Result;
use crate::world::World;

pub(crate) struct Tally {
    units: Arc<Units>,
    values: Vec<f64>,
    buffer: Buffer,
}

impl Tally {
    pub fn new(device: &Device, units: &Arc<Units>) -> Result<Self> {
        let len = 1 + units.params().len();
        let buffer = Buffer::zeros(device, DType::F64, len)?;
        Ok(Self { units: Arc::clone(units), values: vec![0.0; len], buffer })
    }

    pub fn begin(&mut self, used_here: impl Fn(&Param) -> bool) -> Result<()> {
        self.values.clear();
        self.values.push(0.0);
        self.values.extend(self.units.params().iter().map(|param| f64::from(used_here(param))));
        self.buffer.copy_from(&self.values)
    }

    /// Ranks must agree on the `label`.
    pub fn sum_over(&mut self, group: &Group, label: &str, waits: &Waits) -> Result<()> {
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), self.buffer.view_mut());
        waits.count(|| group.run(call.of_unit(label)))
    }

    /// Replicas hold equal gradients, so this comes after the sum over them, to be counted once.
    pub fn add_squares(&mut self, gradient: View<'_>) -> Result<()> {
        kernels::add_squares(self.buffer.view_mut(), gradient)
    }

    /// Returns the norm if asked to `measure` it, and otherwise zero.
    pub fn end(&mut self, measure: bool, world: &World, waits: &Waits) -> Result<f64> {
        waits.count(|| world.link().end_step())?;
        // A rank that used everything has nothing to learn from the counts, and a GPU need not stop.
        if measure
            || self.units.params().iter().any(|param| param.is_trainable() && !self.was_used(param))
        {
            waits.count(|| kernels::copy(self.values.as_mut_slice().into(), self.buffer.view()))?;
        }
        Ok(self.values[0].sqrt())
    }

    /// Whether any rank used this parameter.
    pub fn was_used(&self, param: &Param) -> bool {
        self.values[1 + param.index()] > 0.0
    }
}
