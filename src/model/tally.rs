//! What ranks must learn from each other before a step: which parameters were used, the norm, and
//! how many samples there were.
//!
//! All travel in one vector: the sum of squares, the samples, and a count for each parameter. So a
//! step adds at most one small collective for each group.

use std::sync::Arc;

use super::{Divisor, Param, Phase, Units, Waits};
use crate::comm::{Call, Group, Kind, ReduceOp};
use crate::device::{Buffer, DType, Device, View, kernels};
use crate::error::{Error, Result, ensure, error};
use crate::mesh::DeviceMesh;

const SQUARES: usize = 0;
const SAMPLES: usize = 1;
const PARAMS: usize = 2;

/// What a tally's calls are named, so that ranks find out if only some of them clip.
pub(crate) fn label(measured: bool) -> &'static str {
    if measured { "(clip)" } else { "(step)" }
}

pub(crate) struct Tally {
    units: Arc<Units>,
    divisor: Divisor,
    /// This rank's, since the last step.
    samples: f64,
    values: Vec<f64>,
    buffer: Buffer,
}

impl Tally {
    pub fn new(device: &Device, units: &Arc<Units>, divisor: Divisor) -> Result<Self> {
        let len = PARAMS + units.params().len();
        let buffer = Buffer::zeros(device, DType::F64, len)?;
        Ok(Self { units: Arc::clone(units), divisor, samples: 0.0, values: vec![0.0; len], buffer })
    }

    pub fn count(&mut self, samples: usize, phase: &Phase) -> Result<()> {
        ensure!(
            self.divisor == Divisor::Count,
            "counting has no effect unless the config has divide_by_count"
        );
        // Only the check: a count alone is no gradient.
        phase.clone().accumulate()?;
        self.samples += samples as f64;
        Ok(())
    }

    pub fn clear(&mut self) {
        self.samples = 0.0;
    }

    pub fn begin(&mut self, used_here: impl Fn(&Param) -> bool) -> Result<()> {
        self.values.clear();
        self.values.extend([0.0, self.samples]);
        self.values.extend(self.units.params().iter().map(|param| f64::from(used_here(param))));
        self.buffer.copy_from(&self.values)
    }

    /// Ranks must agree on the `label`.
    pub fn sum_over(&mut self, group: &Group, label: &str, waits: &Waits) -> Result<()> {
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), self.buffer.view_mut());
        waits.count(|| group.run(call.of_unit(label)))
    }

    /// Completes the sum of squares over a tensor-parallel group, whose members agree on all else.
    pub fn sum_squares_over(&mut self, group: &Group, waits: &Waits) -> Result<()> {
        let squares = self.buffer.view_mut().slice(SQUARES..SQUARES + 1)?;
        waits.count(|| group.run(Call::in_place(Kind::AllReduce(ReduceOp::Sum), squares)))
    }

    /// Where replicas hold equal gradients, this comes after the sum over them, to be counted once.
    pub fn add_squares(&mut self, gradient: View<'_>) -> Result<()> {
        kernels::add_squares(self.buffer.view_mut(), gradient)
    }

    /// The gradients' new phase, whose norm is zero unless it was to be `measured`.
    pub fn end(&mut self, measured: bool, mesh: &DeviceMesh, waits: &Waits) -> Result<Phase> {
        waits.count(|| mesh.world().link().end_step())?;
        // A rank that used everything has nothing to learn from the counts, and a GPU need not stop.
        let unused = |param: &Param| param.is_trainable() && !self.was_used(param);
        if measured || self.divisor == Divisor::Count || self.units.params().iter().any(unused) {
            waits.count(|| kernels::copy(self.values.as_mut_slice().into(), self.buffer.view()))?;
        }
        if let Some(cause) = self.starved() {
            return Ok(Phase::Refused(cause));
        }
        let divisor = match self.divisor {
            Divisor::Ranks => mesh.size() as f64,
            Divisor::Fixed(divisor) => divisor,
            Divisor::Count if self.values[SAMPLES] == 0.0 => {
                return Ok(Phase::Refused(error!(
                    Invalid,
                    "no rank has counted a sample since the last step or zero_grad; to skip this step, call zero_grad"
                )));
            }
            Divisor::Count => self.values[SAMPLES],
        };
        Ok(Phase::Reduced { norm: self.values[SQUARES].sqrt(), scale: divisor.recip() })
    }

    /// Names the parameters that must have a gradient, and have none.
    fn starved(&self) -> Option<Error> {
        let is_starved = |param: &&Param| {
            param.is_trainable() && param.if_unused.is_some() && !self.was_used(param)
        };
        let starved = Vec::from_iter(self.units.params().iter().filter(is_starved));
        let (likely, names) = (
            starved.first()?.if_unused?,
            Vec::from_iter(starved.iter().take(8).map(|param| param.name())),
        );
        Some(error!(
            Invalid,
            "{} trainable weights got no gradient on any rank, among them {names:?}: {likely}. Freezing them would hide that, and not cure it; weights that a step really does not use can be allowed to be unused",
            starved.len()
        ))
    }

    /// Whether any rank used this parameter.
    pub fn was_used(&self, param: &Param) -> bool {
        self.values[PARAMS + param.index()] > 0.0
    }
}
