//! Hybrid sharded data parallelism: shard within a group, and replicate across groups.
//!
//! A unit is one flat buffer, padded with zeros and cut into equal slices, one for each rank of the
//! shard group. To compute, the group all-gathers it. Its gradient is reduce-scattered over the
//! same group, and each slice is then all-reduced with its twins in the other replicas.
//!
//! The *schedule* says which units come next, *weights* gathers them, and *gradients* reduces them.

mod config;
mod gradients;
mod schedule;
mod sharding;
mod tally;
mod weights;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

pub use self::config::{AfterForward, HsdpConfig};
use self::gradients::Gradients;
use self::schedule::Schedule;
use self::sharding::Sharding;
use self::tally::Tally;
use self::weights::Weights;
use crate::device::View;
use crate::error::{Error, Result, ensure, error};
use crate::mesh::DeviceMesh;
use crate::model::{
    self, DataParallel, Gradient, GradientSync, ParamId, Params, Pass, Piece, Sealed, Shard,
    UnitId, Units,
};

/// A model whose parameters, gradients and optimizer state are sharded over one dimension of a mesh
/// and replicated over the other. Clones are handles to the same model.
///
/// ```
/// use devicemesh::model::{Init, Units};
/// use devicemesh::optim::{Sgd, SgdOptions};
/// use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
///
/// let mut units = Units::new();
/// let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [2], Init::Constant(0.0));
///
/// let mesh = DeviceMesh::new("cpu", [1, 1], ["replicate", "shard"])?;
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
/// let mut optimizer = Sgd::new(&model, 1.0, SgdOptions::default())?;
/// model.backward(unit, |_, grads| {
///     let mut gradient = grads.add_to_array::<ndarray::Ix1>(point)?;
///     gradient += &ndarray::array![3.0, 4.0];
///     Ok(())
/// })?;
/// assert_eq!(model.clip_grad_norm(f32::INFINITY)?, 5.0);
/// optimizer.step(&model)?;
/// assert_eq!(model.read(point)?, ndarray::array![-3.0, -4.0].into_dyn());
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone)]
pub struct Hsdp {
    sharding: Arc<Sharding>,
    config: HsdpConfig,
    state: Arc<Mutex<State>>,
}

struct State {
    schedule: Schedule,
    weights: Weights,
    gradients: Gradients,
    tally: Tally,
    sync: GradientSync,
    phase: Phase,
}

#[derive(Clone, Copy)]
enum Phase {
    /// No gradient since the last step.
    Clear,
    Accumulating,
    /// Gradients are fully reduced. Their true value, and `norm`'s, is `scale` times what is stored.
    Reduced {
        norm: f64,
        scale: f64,
    },
    /// A backward or a step failed halfway.
    Spoiled,
}

impl Hsdp {
    /// Builds this rank's shard of the model. All ranks of the mesh call it, and compare models.
    ///
    /// On a 2-D mesh the first dimension replicates and the second shards, unless their names,
    /// `"replicate"` or `"shard"`, say the opposite. A 1-D mesh only shards, which is plain FSDP.
    pub fn new(mesh: &DeviceMesh, units: Units, config: HsdpConfig) -> Result<Self> {
        units.check()?;
        config.check()?;
        let sharding = Arc::new(Sharding::new(mesh, units)?);
        let seed = model::agree(mesh, &sharding.units, config.describe(), config.seed)?;
        let state = State {
            schedule: Schedule::new(sharding.units.units().len()),
            weights: Weights::new(&sharding, seed)?,
            gradients: Gradients::new(&sharding),
            tally: Tally::new(&sharding)?,
            sync: GradientSync::Full,
            phase: Phase::Clear,
        };
        Ok(Self { sharding, config, state: Arc::new(Mutex::new(state)) })
    }

    /// The state, unless the job has failed, or an optimizer's `update` has called back.
    fn state(&self) -> Result<parking_lot::MutexGuard<'_, State>> {
        let world = self.sharding.mesh.world();
        world.link().check()?;
        let state = self.state.try_lock_for(world.timeout());
        state.ok_or_else(|| {
            error!(Timeout, "the model is busy in another call, such as an optimizer's update")
        })
    }

    /// Completes the reduction, and returns the stored gradient's norm and its scale.
    fn reduce(&self, state: &mut State, measure: bool) -> Result<(f64, f64)> {
        match state.phase {
            Phase::Clear => Err(error!(
                Invalid,
                "there are no gradients: no backward has run since the last step"
            )),
            Phase::Reduced { norm, scale } => Ok((norm, scale)),
            Phase::Spoiled => Err(spoiled()),
            Phase::Accumulating => {
                state.gradients.complete()?;
                state.schedule.end_pass();
                self.sharding.waiting(|| self.mesh().world().link().end_step())?;
                let norm = state.tally.count(&state.gradients, measure)?;
                let scale = 1.0 / self.config.divisor.unwrap_or(self.sharding.mesh.size() as f64);
                state.phase = Phase::Reduced { norm, scale };
                Ok((norm, scale))
            }
        }
    }
}

impl State {
    fn accumulate(&mut self) -> Result<()> {
        match self.phase {
            Phase::Clear | Phase::Accumulating => {
                self.phase = Phase::Accumulating;
                Ok(())
            }
            Phase::Reduced { .. } => Err(error!(
                Invalid,
                "the gradients have been clipped; step, or call zero_grad, before the next backward"
            )),
            Phase::Spoiled => Err(spoiled()),
        }
    }

    fn clear_gradients(&mut self) -> Result<()> {
        self.gradients.clear()?;
        self.schedule.end_pass();
        self.phase = Phase::Clear;
        Ok(())
    }
}

fn spoiled() -> Error {
    error!(Invalid, "a backward or a step failed halfway; call zero_grad to discard its gradients")
}

impl Sealed for Hsdp {
    fn spoil_gradients(&self) {
        if let Ok(mut state) = self.state() {
            state.phase = Phase::Spoiled;
        }
    }
}

impl DataParallel for Hsdp {
    fn unshard(&self, units: &[UnitId], pass: Pass) -> Result<Params> {
        let described = &self.sharding.units;
        let mut entered = SmallVec::<[usize; 2]>::new();
        for &unit in units {
            let index = described.unit_index(unit)?;
            ensure!(
                !entered.contains(&index),
                "unit {:?} is listed twice in one call",
                self.sharding.name(index)
            );
            entered.push(index);
        }
        let state = &mut *self.state()?;
        if pass == Pass::Backward {
            state.accumulate()?;
            entered.iter().try_for_each(|&unit| state.gradients.enter(unit))?;
        }
        let State { schedule, weights, .. } = state;
        let coming = schedule.enter(&entered, pass, self.config.prefetch);
        let kept = |unit| {
            self.config.after_forward == AfterForward::Keep && schedule.awaits_backward(unit)
        };
        weights.reshard(|unit| entered.contains(&unit) || coming.contains(&unit) || kept(unit))?;
        entered.iter().chain(&coming).try_for_each(|&unit| weights.start_gather(unit))?;
        let lent = entered.iter().map(|&unit| Ok((unit, weights.whole(unit)?)));
        Ok(Params::new(described, lent.collect::<Result<_>>()?))
    }

    fn gradient(&self, param: ParamId) -> Result<Gradient> {
        let (param, mut state) = (self.sharding.trainable(param)?, self.state()?);
        state.accumulate()?;
        state.gradients.lend(param)
    }

    fn gradient_ready(&self, param: ParamId) -> Result<()> {
        let (param, state) = (self.sharding.trainable(param)?, &mut *self.state()?);
        state.accumulate()?;
        let unit = param.unit_index();
        if state.gradients.mark_ready(param)? && !state.schedule.awaits_backward(unit) {
            state.gradients.start_reduction(unit, state.sync)?;
        }
        Ok(())
    }

    fn finish_backward(&self) -> Result<()> {
        let state = &mut *self.state()?;
        state.schedule.end_pass();
        state.gradients.start_all(state.sync)
    }

    fn clip_grad_norm(&self, max_norm: f32) -> Result<f32> {
        ensure!(max_norm >= 0.0, "cannot clip gradients to a norm of {max_norm}");
        let state = &mut *self.state()?;
        let (norm, scale) = self.reduce(state, true)?;
        // Unlike `min`, `clamp` passes a NaN on.
        let limit = f64::from(max_norm) / (norm * scale + 1e-6);
        let factor = if max_norm.is_infinite() { 1.0 } else { limit.clamp(0.0, 1.0) };
        state.phase = Phase::Reduced { norm, scale: scale * factor };
        Ok((norm * scale) as f32)
    }

    fn update(&self, update: &mut dyn FnMut(Shard<'_>) -> Result<()>) -> Result<()> {
        let state = &mut *self.state()?;
        state.weights.reshard_all()?;
        let (_, scale) = self.reduce(state, false)?;
        // Until every shard is done, since a second attempt would update some of them twice.
        state.phase = Phase::Spoiled;
        let units = &self.sharding.units;
        let mut pieces = Vec::new();
        for (unit, gradient) in state.gradients.reduced() {
            let slice = self.sharding.slice(unit);
            let used = units.trainable_of(unit).filter(|param| state.tally.was_used(param));
            pieces.clear();
            pieces
                .extend(used.map(|param| Piece { param: param.id(), range: param.within(&slice) }));
            update(Shard {
                unit: units.unit_id(unit),
                weights: state.weights.shard_mut(unit)?,
                gradient: gradient.view(),
                gradient_scale: scale as f32,
                pieces: &mut pieces,
            })?;
        }
        state.clear_gradients()
    }

    fn zero_grad(&self) -> Result<()> {
        self.state()?.clear_gradients()
    }

    fn set_gradient_sync(&self, sync: GradientSync) {
        // If the job has failed, the next call says so.
        if let Ok(mut state) = self.state() {
            state.sync = sync;
        }
    }

    fn write(&self, param: ParamId, values: View<'_>) -> Result<()> {
        self.state()?.weights.write(self.sharding.units.param(param)?, values)
    }

    fn mesh(&self) -> &DeviceMesh {
        &self.sharding.mesh
    }

    fn units(&self) -> &Units {
        &self.sharding.units
    }

    fn waited(&self) -> Duration {
        self.sharding.waited()
    }
}

impl fmt::Debug for Hsdp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hsdp")
            .field("mesh", self.mesh())
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
