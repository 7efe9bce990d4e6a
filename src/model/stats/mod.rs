//! The step's statistics: what ranks must learn from each other before they update the weights.
//!
//! All of it is one vector, so a step adds one small collective for each group. The norm and the gradients'
//! scale are worked out in that vector, on the device. The host reads it only when it must.
//!
//! | Elements | What they hold |
//! |---|---|
//! | [`GradientStats`] | The norm, the scale, the count of samples and the sum of squares |
//! | One | Not finite if the first rank's buffers are not fit to be broadcast |
//! | One for each parameter | The ranks that wrote its gradient; see [`WRITER`] |
//! | One for each parameter | More than 0 if its gradient is not finite. These travel only with a norm. |

mod refusals;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::buffers::Buffers;
use super::{Divisor, GradNorm, Param, Progress, Reducer, Sharding};
use crate::comm::{Call, Group, Kind, ModelTag, ReduceOp};
use crate::device::kernels::{self, GradientStats};
use crate::device::{Buffer, DType, DeviceKind, Pool, Readback, View};
use crate::error::{Result, ensure};
use crate::mesh::Layout;

const NORM: usize = offset_of!(GradientStats, norm) / size_of::<f64>();
const SCALE: usize = offset_of!(GradientStats, scale) / size_of::<f64>();
/// Data-parallel ranks sum from here on.
const SAMPLES: usize = offset_of!(GradientStats, samples) / size_of::<f64>();
/// Tensor-parallel ranks have the same samples, and sum from here on.
const SQUARES: usize = offset_of!(GradientStats, squares) / size_of::<f64>();
const BUFFERS: usize = GradientStats::LEN;
const WRITERS: usize = BUFFERS + 1;

/// A rank that wrote a gradient adds this and its rank. So a sum below twice this names the only writer.
const WRITER: f64 = Layout::MAX_RANKS as f64;

/// Whether a step's statistics include the gradients' norm.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Norm {
    Measured,
    Skipped,
}

pub(super) struct StepStats {
    sharding: Arc<Sharding>,
    /// This rank's, since the last step.
    samples: f64,
    norm: Norm,
    /// What was last written to `buffer`, or read from it.
    values: Vec<f64>,
    buffer: Buffer,
    /// Whether a kernel has set the norm or the scale since then.
    host_is_behind: bool,
    /// For each parameter of the trainable flat parameters in turn, the arguments of `mark_non_finite`.
    pieces: Buffer,
    /// For norms that users keep. The device's own pool could hand them the memory of a whole activation.
    norms: Arc<Mutex<Pool>>,
    /// The statistics of an update whose norm the host has not seen, on their way to the host.
    readback: Readback,
    values_read_back: Vec<f64>,
    /// If there is such an update: a flag that is set if the device turns out to have skipped it.
    unchecked: Option<Arc<AtomicBool>>,
}

impl StepStats {
    pub fn new(sharding: &Arc<Sharding>) -> Result<Self> {
        let (device, units) = (sharding.mesh.device(), &sharding.units);
        let (marks, mut pieces) = (WRITERS + units.params().len(), Vec::new());
        for flat in (0..units.units().len()).filter_map(|unit| units.trainable_flat(unit)) {
            let updated = sharding.updated(flat).range;
            for param in units.params_in(flat) {
                let Range { start, end } = param.within(&updated);
                pieces.extend([start, end, marks + param.index()].map(|index| index as i64));
            }
        }
        let len = marks + units.params().len();
        Ok(Self {
            sharding: Arc::clone(sharding),
            samples: 0.0,
            norm: Norm::Skipped,
            values: vec![0.0; len],
            buffer: Buffer::zeros(device, DType::F64, len)?,
            host_is_behind: false,
            pieces: Buffer::from_slice(device, &pieces)?,
            norms: Arc::new(Mutex::new(Pool::new(device))),
            readback: Readback::new(device, len)?,
            values_read_back: vec![0.0; len],
            unchecked: None,
        })
    }

    pub fn count(&mut self, samples: usize) -> Result<()> {
        ensure!(
            self.divides_by_count(),
            "counting has no effect unless the config has divide_by_count"
        );
        self.samples += samples as f64;
        Ok(())
    }

    pub fn samples(&self) -> f64 {
        self.samples
    }

    pub fn set_samples(&mut self, samples: f64) {
        self.samples = samples;
    }

    /// Whether this rank has trained on anything since the last step.
    pub fn had_data(&self, progress: &Progress) -> bool {
        (self.samples > 0.0 || !self.divides_by_count())
            && self.sharding.units.params().iter().any(|param| progress.flags.is_used(param))
    }

    /// Sums the statistics of gradients whose reduction is complete. Ranks compare `norm` and `tag`.
    pub fn exchange(
        &mut self,
        (norm, tag): (Norm, ModelTag),
        progress: &Progress,
        reducer: &mut dyn Reducer,
        buffers: &Buffers,
    ) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        self.norm = norm;
        self.fill(progress, buffers)?;
        let summed = SAMPLES..self.len_in_use();
        let after = |reductions| ModelTag { reductions, ..tag };
        let between_replicas = after(progress.replica_reductions);
        let label = if norm == Norm::Measured { "(clip)" } else { "(step)" };

        // Replicas with equal gradients sum first, so that the squares are counted once.
        let groups = &sharding.groups;
        if let (Some(group), None) = (&groups.replicate, &groups.optimizer) {
            self.sum(group, summed.clone(), label, between_replicas)?;
        }
        if norm == Norm::Measured {
            self.measure(reducer)?;
        }
        match (&groups.optimizer, &groups.shard) {
            (Some(group), _) => self.sum(group, summed.clone(), label, between_replicas)?,
            (_, Some(group)) => {
                self.sum(group, summed.clone(), label, after(progress.shard_reductions))?
            }
            _ => {}
        }
        match (&sharding.tensor_group, &sharding.units.tensor_group) {
            (Some(group), _) => {
                // Nothing else would show that one member has dropped gradients, or divides by another count.
                let (backwards, samples) = (progress.backwards, self.samples);
                let label = format!(
                    "{label} after {backwards} backwards of units and {samples} counted samples"
                );
                self.sum(group, SQUARES..summed.end, &label, between_replicas)?
            }
            // With no placement, the members may have different parameters.
            (_, Some(group)) if norm == Norm::Measured => {
                self.sum(group, SQUARES..SQUARES + 1, label, ModelTag { settings: 0, ..tag })?
            }
            _ => {}
        }
        if let Some(group) = &sharding.pipeline_group {
            self.sum(group, summed, label, after(0))?;
        }
        sharding.waits.count(|| sharding.mesh.world().end_step())?;
        self.read_if_needed()
    }

    fn fill(&mut self, progress: &Progress, buffers: &Buffers) -> Result<()> {
        let Sharding { mesh, units, settings, .. } = &*self.sharding;
        let scale = match settings.divisor {
            // Context-parallel ranks have terms of one loss.
            Divisor::Ranks => {
                ((mesh.size() / units.context_group.as_ref().map_or(1, Group::size)) as f64).recip()
            }
            Divisor::Fixed(divisor) => divisor.recip(),
            Divisor::Count => f64::NAN,
        };
        self.values.fill(0.0);
        // The last stage has the loss. The others may count the same samples, or none.
        let is_last =
            units.pipeline_group.as_ref().is_none_or(|group| group.rank() + 1 == group.size());
        (self.values[SCALE], self.values[SAMPLES]) =
            (scale, if is_last { self.samples } else { 0.0 });
        for param in units.params().iter().filter(|param| progress.flags.is_used(param)) {
            self.values[WRITERS + param.index()] = WRITER + mesh.rank() as f64;
        }
        let mut own_buffers = None;
        if mesh.place() == 0 && !units.buffers().is_empty() {
            own_buffers = buffers.lend_all().ok().filter(|_| self.had_data(progress));
            self.values[BUFFERS] = if own_buffers.is_some() { 0.0 } else { f64::NAN };
        }
        self.host_is_behind = false;
        self.buffer.copy_from(&self.values)?;
        own_buffers.map_or(Ok(()), |own| self.add_squares(BUFFERS, own.view()))
    }

    /// Adds up the squares of this rank's slices, and marks the parameters that are not finite.
    fn measure(&mut self, reducer: &mut dyn Reducer) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        let units = &sharding.units;
        // What all of a tensor-parallel group have, only its first member counts.
        let counts_all = units.tensor_group.as_ref().is_none_or(|group| group.rank() == 0);
        let mut end = 0;
        for unit in 0..units.units().len() {
            let Some(flat) = units.trainable_flat(unit) else { continue };
            let start = end;
            end += 3 * units.units()[unit].trainable;
            if units.owner(unit) != units.pipeline_rank() {
                continue;
            }
            let Some(gradient) = reducer.reduced(unit)? else { continue };
            if counts_all {
                self.add_squares(SQUARES, gradient)?;
            } else {
                let updated = sharding.updated(flat).range;
                for param in units.params_in(flat).filter(|param| param.is_split) {
                    self.add_squares(SQUARES, gradient.slice(param.within(&updated))?)?;
                }
            }
            let pieces = self.pieces.view().slice(start..end)?;
            kernels::mark_non_finite(self.buffer.view_mut(), gradient, pieces)?;
        }
        Ok(())
    }

    fn add_squares(&mut self, to: usize, values: View<'_>) -> Result<()> {
        kernels::add_squares(self.buffer.view_mut().slice(to..to + 1)?, values)
    }

    fn sum(
        &mut self,
        group: &Group,
        range: Range<usize>,
        label: &str,
        tag: ModelTag,
    ) -> Result<()> {
        let summed = self.buffer.view_mut().slice(range)?;
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), summed);
        self.sharding.waits.count(|| group.run(call.of_unit(label).of_model(tag)))
    }

    fn len_in_use(&self) -> usize {
        let arrays = if self.norm == Norm::Measured { 2 } else { 1 };
        WRITERS + arrays * self.sharding.units.params().len()
    }

    /// A rank that used everything, had samples and has no buffers has nothing to learn, and a GPU need not stop.
    fn read_if_needed(&mut self) -> Result<()> {
        if self.divides_by_count() {
            kernels::average_over_samples(self.buffer.view_mut())?;
            self.host_is_behind = true;
        }
        let units = &self.sharding.units;
        let is_unused = |param: &Param| param.is_trainable() && !self.was_used(param);
        if (self.divides_by_count() && self.values[SAMPLES] == 0.0)
            || !units.buffers().is_empty()
            || units.params().iter().any(is_unused)
        {
            self.host_is_behind = true;
            self.read()?;
        }
        Ok(())
    }

    /// Brings the host up to date, if it is not.
    pub fn read(&mut self) -> Result<()> {
        if self.host_is_behind {
            let values = self.values.as_mut_slice().into();
            self.sharding.waits.count(|| kernels::copy(values, self.buffer.view()))?;
            self.host_is_behind = false;
        }
        Ok(())
    }

    /// Returns the norm before clipping.
    pub fn clip(&mut self, max_norm: f32) -> Result<f32> {
        self.clip_on_device(max_norm)?;
        self.read().map(|()| self.values[NORM] as f32)
    }

    /// As [`clip`](Self::clip), without waiting for a GPU.
    pub fn clip_deferred(&mut self, max_norm: f32) -> Result<GradNorm> {
        if self.buffer.device().kind() == DeviceKind::Cpu {
            return self.clip(max_norm).map(GradNorm::known);
        }
        self.clip_on_device(max_norm)?;
        GradNorm::copy_of(self.buffer.view().slice(NORM..NORM + 1)?, &self.norms)
    }

    fn clip_on_device(&mut self, max_norm: f32) -> Result<()> {
        self.host_is_behind = true;
        kernels::clip(self.buffer.view_mut(), max_norm)
    }

    /// The `gradient_scale` and the `stored_scale` of this step's [`Shard`](super::Shard)s.
    pub fn scale(&self) -> Result<(f32, Option<View<'_>>)> {
        Ok(match self.host_is_behind {
            true => (f32::NAN, Some(self.buffer.view().slice(SCALE..SCALE + 1)?)),
            false => (self.values[SCALE] as f32, None),
        })
    }

    /// Whether any rank used this parameter.
    pub fn was_used(&self, param: &Param) -> bool {
        self.values[WRITERS + param.index()] > 0.0
    }

    /// Whether the mesh's first rank had data, and has finite buffers.
    pub fn first_rank_has_sound_buffers(&self) -> bool {
        self.values[BUFFERS].is_finite()
    }

    fn divides_by_count(&self) -> bool {
        self.sharding.settings.divisor == Divisor::Count
    }
}
