//! What ranks must learn from each other before a step: which parameters were used, and the norm.
//!
//! Both travel in one vector, the sum of squares followed by a count for each parameter, so a step
//! adds at most one small collective for each dimension of the mesh.

use std::sync::Arc;

use super::gradients::Gradients;
use super::sharding::Sharding;
use crate::comm::ReduceOp;
use crate::device::{Buffer, DType, kernels};
use crate::error::Result;
use crate::model::Param;

pub(super) struct Tally {
    sharding: Arc<Sharding>,
    values: Vec<f64>,
    buffer: Buffer,
}

impl Tally {
    pub fn new(sharding: &Arc<Sharding>) -> Result<Self> {
        let len = 1 + sharding.units.params().len();
        let buffer = Buffer::zeros(sharding.mesh.device(), DType::F64, len)?;
        Ok(Self { sharding: Arc::clone(sharding), values: vec![0.0; len], buffer })
    }

    /// Returns the norm of the complete gradients if asked to `measure` it, and otherwise zero.
    pub fn count(&mut self, gradients: &Gradients, measure: bool) -> Result<f64> {
        let Self { sharding, values, buffer } = self;
        let params = sharding.units.params();
        values.clear();
        values.push(0.0);
        values.extend(params.iter().map(|param| f64::from(gradients.used_here(param))));
        kernels::copy(buffer.view_mut(), values.as_slice().into())?;

        if let Some(group) = &sharding.replicate {
            sharding.waiting(|| group.all_reduce(buffer, ReduceOp::Sum))?;
        }
        // Replicas hold equal gradients, so their squares join only now, to be counted once.
        for (_, slice) in gradients.reduced().filter(|_| measure) {
            kernels::add_squares(buffer.view_mut(), slice.view())?;
        }
        if let Some(group) = &sharding.shard {
            sharding.waiting(|| group.all_reduce(buffer, ReduceOp::Sum))?;
        }

        // A rank that used everything has nothing to learn from the counts.
        if measure || params.iter().any(|param| param.is_trainable() && !gradients.used_here(param))
        {
            sharding.waiting(|| kernels::copy(values.as_mut_slice().into(), buffer.view()))?;
        }
        Ok(values[0].sqrt())
    }

    /// Whether any rank used this parameter.
    pub fn was_used(&self, param: &Param) -> bool {
        self.values[1 + param.index()] > 0.0
    }
}
