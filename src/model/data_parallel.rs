//! The one trait behind the strategies.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use ndarray::ArrayD;

use super::{
    BufferId, Engine, GradNorm, Gradient, Grads, LentBuffer, ParamId, Params, Shard, StepRequest,
    UnitId, Units, replicas,
};
use crate::device::View;
use crate::error::Result;
use crate::mesh::DeviceMesh;

/// Cannot be named outside this crate, so only the library's strategies are [`DataParallel`].
pub trait Sealed {
    #[doc(hidden)]
    fn engine(&self) -> &Engine;
}

/// Why a unit's weights are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// To compute outputs, with a backward to follow.
    Forward,
    /// To compute gradients.
    Backward,
    /// To compute outputs, or to read them, with no backward to follow.
    Evaluate,
}

/// How far a gradient is reduced as backward produces it. Whatever is held back accumulates, and is
/// reduced by a later backward at a fuller level, or at the latest by the clip or the step.
///
/// Gradients of several microbatches add up at every level; divide the loss to average them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GradientSync {
    /// Over all ranks, each time.
    #[default]
    Full,
    /// Within the shard group, but not between replicas. It costs no memory, and spares the slow links.
    /// DDP has no shards, so there it is the same as `None`.
    WithinShard,
    /// Not at all. Each rank keeps a whole gradient of the model.
    None,
}

/// A model whose parameters, gradients and communication a strategy manages.
///
/// A training loop needs [`forward`](Self::forward), [`backward`](Self::backward) and
/// [`clip_grad_norm`](Self::clip_grad_norm). They wrap the primitives, from
/// [`unshard`](Self::unshard) on, which serve code that cannot be put in a closure.
///
/// Under HSDP, every rank of the mesh must enter the same units in the same order. Inside a unit, ranks
/// may use different parameters.
///
/// Ranks do not take each other's word for that. Each collective of a model compares which model it is, its
/// count of steps, its reductions since the last step or `zero_grad`, the clipping limit, and the optimizers'
/// rates and settings. A difference fails the job, and the error shows both sides. What differs only after
/// the clip, such as the decision to step, is found by the model's next collective, and before any save.
///
/// ```
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [2], Init::Constant(3.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
///
/// // The loss is half the sum of the squares, so its gradient is the point itself.
/// let loss = model.forward(unit, |params| Ok(params.array::<ndarray::Ix1>(point)?.pow2().sum() / 2.0))?;
/// model.backward(unit, |params, grads| {
///     let mut gradient = grads.add_to_array::<ndarray::Ix1>(point)?;
///     gradient += &params.array::<ndarray::Ix1>(point)?;
///     Ok(())
/// })?;
/// assert_eq!((loss, model.clip_grad_norm(1.0)?), (9.0, 18.0_f32.sqrt()));
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub trait DataParallel: Sealed + Send + Sync {
    /// Lends the whole weights of one unit, or several, to `compute`. A unit's gradient is reduced
    /// once it has had as many backwards as forwards, so a tied weight's leaves only once.
    fn forward<T>(
        &self,
        units: impl AsRef<[UnitId]>,
        compute: impl FnOnce(&Params) -> Result<T>,
    ) -> Result<T>
    where
        Self: Sized,
    {
        lend(self, units.as_ref(), Pass::Forward, compute)
    }

    /// As [`forward`](Self::forward), when no backward will follow.
    fn evaluate<T>(
        &self,
        units: impl AsRef<[UnitId]>,
        compute: impl FnOnce(&Params) -> Result<T>,
    ) -> Result<T>
    where
        Self: Sized,
    {
        lend(self, units.as_ref(), Pass::Evaluate, compute)
    }

    /// Lends the weights and gradients of one unit, or several, to `compute`. The gradients are
    /// then reduced in the background, while the caller goes on to the next unit.
    ///
    /// If `compute` panics, or fails after it has taken a gradient, only [`zero_grad`](Self::zero_grad) lets
    /// training go on.
    fn backward<T>(
        &self,
        units: impl AsRef<[UnitId]>,
        compute: impl FnOnce(&Params, &mut Grads<'_>) -> Result<T>,
    ) -> Result<T>
    where
        Self: Sized,
    {
        let units = units.as_ref();
        let result = lend(self, units, Pass::Backward, |params| {
            let mut grads = Grads::new(self, units);
            let result = catch_unwind(AssertUnwindSafe(|| compute(params, &mut grads)));
            if result.as_ref().map_or(true, |result| result.is_err() && grads.any_taken()) {
                self.engine().spoil_gradients();
            }
            result.unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        for unit in units {
            self.units()
                .trainable_of(unit.index())
                .try_for_each(|param| self.gradient_ready(param.id()))?;
        }
        Ok(result)
    }

    /// Completes the gradients' reduction, and scales them by `min(1, max_norm / (norm + 1e-6))`.
    /// Returns that norm, of all parameters together, which is the same on every rank. To measure
    /// it alone, pass infinity.
    ///
    /// If any rank's gradient is not finite, then the norm is not. A step is then refused, with an error that
    /// names the parameter; skip it with [`zero_grad`](Self::zero_grad).
    fn clip_grad_norm(&self, max_norm: f32) -> Result<f32> {
        self.engine().clip(max_norm)
    }

    /// As [`clip_grad_norm`](Self::clip_grad_norm), with the same bits, but it does not wait for a GPU. The
    /// norm can be read later, or never. Ranks may differ in which of the two they call.
    ///
    /// The `step` of [`AdamW`](crate::optim::AdamW) or [`Sgd`](crate::optim::Sgd) does not wait either.
    /// Any other optimizer's does, because [`Shard::gradient_scale`] is read back for it. If the norm is not
    /// finite, the GPU skips the update, and the next clip, step or save fails once to say so.
    fn clip_grad_norm_deferred(&self, max_norm: f32) -> Result<GradNorm> {
        self.engine().clip_deferred(max_norm)
    }

    /// Adds this rank's samples or tokens to the step's divisor, if the config has `divide_by_count`.
    /// Its gradients must be those of the *sum* of their losses. The step then follows the mean over
    /// all ranks and microbatches, however many each had.
    fn count_samples(&self, samples: usize) -> Result<()> {
        self.engine().count_samples(samples)
    }

    /// Discards the gradients and the count of samples, to skip a step. A step clears them by itself.
    /// It may come between a forward and its backward, as it often does in PyTorch.
    fn zero_grad(&self) -> Result<()> {
        self.engine().zero_grad()
    }

    /// Sets how far the gradients of the following backwards are reduced, and returns the earlier level.
    fn set_gradient_sync(&self, sync: GradientSync) -> GradientSync {
        self.engine().set_gradient_sync(sync)
    }

    /// Runs `microbatch` with no communication of gradients, which only add up.
    fn no_sync<T>(&self, microbatch: impl FnOnce() -> T) -> T
    where
        Self: Sized,
    {
        let earlier = self.set_gradient_sync(GradientSync::None);
        let result = catch_unwind(AssertUnwindSafe(microbatch));
        self.set_gradient_sync(earlier);
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// A copy of a whole parameter, in `f32`. It is a collective under HSDP, and for a parameter that is
    /// [placed](Units::place) on several ranks, and in a [pipeline](crate::pipeline).
    fn read(&self, param: ParamId) -> Result<ArrayD<f32>> {
        let param = self.units().param(param)?;
        let values = self.engine().read(param)?;
        ArrayD::from_shape_vec(param.global_shape(), values).map_err(|_| param.wrong_axes())
    }

    /// Sets a whole parameter to the `f32` values that the mesh's first rank passes. It is a collective,
    /// of the tensor-parallel ranks too if the model has [placed](Units::place) parameters, and of all stages.
    fn write(&self, param: ParamId, values: View<'_>) -> Result<()> {
        self.engine().write(self.units().param(param)?, values)
    }

    /// Compares a hash of each parameter between the replicas, between stages that share it, and between
    /// tensor-parallel ranks unless it is split. A difference is an error on every rank that names the parameter and who strays; the job
    /// can go on. It is a collective.
    fn check_replicas(&self) -> Result<()> {
        replicas::check(self.engine())
    }

    /// Lends this rank's copy of one of the model's [buffers](Units::add_buffer).
    fn buffer(&self, buffer: BufferId) -> Result<LentBuffer> {
        self.engine().buffers().lend(buffer)
    }

    /// The mesh that the model was built on, without the dimensions over which it is split or has stages.
    fn mesh(&self) -> &DeviceMesh {
        &self.engine().sharding().mesh
    }

    /// The model's description.
    fn units(&self) -> &Units {
        self.engine().units()
    }

    /// How long this rank has so far been held up by communication.
    fn waited(&self) -> Duration {
        self.engine().sharding().waits.total()
    }

    /// Makes units whole for as long as the result lives, and prefetches those that will follow.
    fn unshard(&self, units: &[UnitId], pass: Pass) -> Result<Params> {
        self.engine().unshard(units, pass)
    }

    /// The memory for a trainable parameter's gradient, which now counts as used on this rank.
    fn gradient(&self, param: ParamId) -> Result<Gradient> {
        self.engine().gradient(param)
    }

    /// Says that this backward has no more to write to a trainable parameter's gradient, whether or not it
    /// wrote any. A unit's reduction starts when its last gradient is marked ready. Under HSDP that is a
    /// collective, so all ranks must reach it in the same order.
    fn gradient_ready(&self, param: ParamId) -> Result<()> {
        self.engine().gradient_ready(param)
    }

    /// Ends a backward pass, and starts reducing whatever was entered and not said to be ready. Without
    /// it, a step refuses a trainable unit that has had more forwards than backwards. It belongs to its
    /// backward, so under [`no_sync`](Self::no_sync) it goes inside the closure.
    fn finish_backward(&self) -> Result<()> {
        self.engine().finish_backward()
    }

    /// Completes the gradients' reduction, lends each shard that has one to `update`, and clears them.
    fn update(&self, update: &mut dyn FnMut(Shard<'_>) -> Result<()>) -> Result<()> {
        self.engine().step(&StepRequest::default(), |shards| shards.each_shard(update))
    }
}

fn lend<T>(
    model: &dyn DataParallel,
    units: &[UnitId],
    pass: Pass,
    compute: impl FnOnce(&Params) -> Result<T>,
) -> Result<T> {
    let params = model.unshard(units, pass)?;
    let _span = super::spans::compute(model.mesh(), pass, &params);
    compute(&params)
}
