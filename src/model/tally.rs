//! What ranks must learn from each other before a step: which parameters were used, the norm, and
//! how many samples there were.
//!
//! All travel in one vector: the sum of squares, the samples, and a count for each parameter. So a
//! step adds at most one small collective for each group.
//!
//! The norm and the gradients' scale are worked out beside that vector, on the device. The host reads
//! them only when it must.

use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Divisor, GradNorm, Param, Phase, Units, Waits};
use crate::comm::{Call, Group, Kind, ReduceOp};
use crate::device::kernels::{self, GradientStats};
use crate::device::{Buffer, DType, Device, DeviceKind, Pool, View};
use crate::error::{Error, Result, ensure, error};
use crate::mesh::DeviceMesh;

const NORM: usize = offset_of!(GradientStats, norm) / size_of::<f64>();
const SCALE: usize = offset_of!(GradientStats, scale) / size_of::<f64>();
/// What ranks sum starts here.
const SAMPLES: usize = offset_of!(GradientStats, samples) / size_of::<f64>();
const SQUARES: usize = offset_of!(GradientStats, squares) / size_of::<f64>();
const PARAMS: usize = GradientStats::LEN;

/// What a tally's calls are named, so that ranks find out if only some of them clip.
pub(crate) fn label(measured: bool) -> &'static str {
    if measured { "(clip)" } else { "(step)" }
}

pub(crate) struct Tally {
    units: Arc<Units>,
    divisor: Divisor,
    /// This rank's, since the last step.
    samples: f64,
    /// What was last written to `buffer`, or read from it.
    values: Vec<f64>,
    buffer: Buffer,
    /// Whether a kernel has set the norm or the scale since then.
    scale_is_on_device: bool,
    /// For norms that users keep. The device's own pool could hand them the memory of a whole activation.
    norms: Arc<Mutex<Pool>>,
}

impl Tally {
    pub fn new(device: &Device, units: &Arc<Units>, divisor: Divisor) -> Result<Self> {
        let len = PARAMS + units.params().len();
        let buffer = Buffer::zeros(device, DType::F64, len)?;
        Ok(Self {
            units: Arc::clone(units),
            divisor,
            samples: 0.0,
            values: vec![0.0; len],
            buffer,
            scale_is_on_device: false,
            norms: Arc::new(Mutex::new(Pool::new(device))),
        })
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

    pub fn begin(&mut self, mesh: &DeviceMesh, used_here: impl Fn(&Param) -> bool) -> Result<()> {
        let scale = match self.divisor {
            Divisor::Ranks => (mesh.size() as f64).recip(),
            Divisor::Fixed(divisor) => divisor.recip(),
            Divisor::Count => f64::NAN,
        };
        let stats = GradientStats { scale, samples: self.samples, ..GradientStats::default() };
        self.scale_is_on_device = false;
        self.values.clear();
        self.values.extend_from_slice(bytemuck::cast_slice(&[stats]));
        self.values.extend(self.units.params().iter().map(|param| f64::from(used_here(param))));
        self.buffer.copy_from(&self.values)
    }

    /// Ranks must agree on the `label`.
    pub fn sum_over(&mut self, group: &Group, label: &str, waits: &Waits) -> Result<()> {
        let summed = self.buffer.view_mut().slice(SAMPLES..self.values.len())?;
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), summed);
        waits.count(|| group.run(call.of_unit(label)))
    }

    /// Completes the sum of squares over a tensor-parallel group, whose members agree on all else.
    pub fn sum_squares_over(&mut self, group: &Group, waits: &Waits) -> Result<()> {
        let squares = self.buffer.view_mut().slice(SQUARES..SQUARES + 1)?;
        waits.count(|| group.run(Call::in_place(Kind::AllReduce(ReduceOp::Sum), squares)))
    }

    /// Where replicas hold equal gradients, this comes after the sum over them, to be counted once.
    pub fn add_squares(&mut self, gradient: View<'_>) -> Result<()> {
        kernels::add_squares(self.buffer.view_mut().slice(SQUARES..SQUARES + 1)?, gradient)
    }

    /// The gradients' new phase.
    pub fn end(&mut self, mesh: &DeviceMesh, waits: &Waits) -> Result<Phase> {
        waits.count(|| mesh.world().end_step())?;
        let counts = self.divisor == Divisor::Count;
        if counts {
            kernels::average_over_samples(self.buffer.view_mut())?;
            self.scale_is_on_device = true;
        }
        // A rank that used everything and had samples has nothing to learn, and a GPU need not stop.
        let unused = |param: &Param| param.is_trainable() && !self.was_used(param);
        if (counts && self.samples == 0.0) || self.units.params().iter().any(unused) {
            self.scale_is_on_device = true;
            self.read(waits)?;
        }
        if let Some(cause) = self.starved() {
            return Ok(Phase::Refused(cause));
        }
        if counts && self.values[SAMPLES] == 0.0 {
            return Ok(Phase::Refused(error!(
                Invalid,
                "no rank has counted a sample since the last step or zero_grad; to skip this step, call zero_grad"
            )));
        }
        Ok(Phase::Reduced)
    }

    /// Brings the host up to date, if it is not.
    pub fn read(&mut self, waits: &Waits) -> Result<()> {
        if self.scale_is_on_device {
            waits.count(|| kernels::copy(self.values.as_mut_slice().into(), self.buffer.view()))?;
            self.scale_is_on_device = false;
        }
        Ok(())
    }

    /// Once the squares are summed. Returns the norm before clipping.
    pub fn clip(&mut self, max_norm: f32, waits: &Waits) -> Result<f32> {
        self.clip_on_device(max_norm)?;
        self.read(waits).map(|()| self.values[NORM] as f32)
    }

    /// As [`clip`](Self::clip), without waiting for a GPU.
    pub fn clip_deferred(&mut self, max_norm: f32, waits: &Waits) -> Result<GradNorm> {
        if self.buffer.device().kind() == DeviceKind::Cpu {
            return self.clip(max_norm, waits).map(GradNorm::known);
        }
        self.clip_on_device(max_norm)?;
        GradNorm::copy_of(self.buffer.view().slice(NORM..NORM + 1)?, &self.norms)
    }

    fn clip_on_device(&mut self, max_norm: f32) -> Result<()> {
        self.scale_is_on_device = true;
        kernels::clip(self.buffer.view_mut(), max_norm)
    }

    /// The `gradient_scale` and the `stored_scale` of this step's [`Shard`](super::Shard)s.
    pub fn scale(&self) -> Result<(f32, Option<View<'_>>)> {
        Ok(match self.scale_is_on_device {
            true => (f32::NAN, Some(self.buffer.view().slice(SCALE..SCALE + 1)?)),
            false => (self.values[SCALE] as f32, None),
        })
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
