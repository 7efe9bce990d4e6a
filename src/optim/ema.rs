//! An exponential moving average of the weights.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::device::kernels::{self, SgdStep};
use crate::device::{DType, Scratch};
use crate::error::{Error, Result, ensure};
use crate::model::{DataParallel, OptimizerState, Sharding};

/// An exponential moving average of a model's trainable weights, as PyTorch's `AveragedModel` with
/// `get_ema_multi_avg_fn`. It is sharded like optimizer state. Buffers are not averaged.
///
/// [`State::average`](crate::checkpoint::State::average) saves it. To evaluate or export it, use
/// [`with_average`](Self::with_average).
///
/// ```
/// use devicemesh::optim::Ema;
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("point");
/// let point = units.add_param(unit, "point", [1], Init::Constant(0.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
///
/// let mut ema = Ema::new(&model, 0.75)?;
/// for weight in [0.0_f32, 8.0] {
///     model.write(point, [weight].as_slice().into())?;
///     ema.update(&model)?;
/// }
/// assert_eq!(ema.with_average(&model, || model.read(point))?.sum(), 2.0);
/// assert_eq!(model.read(point)?.sum(), 8.0);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub struct Ema {
    decay: f64,
    /// One slot. A parameter whose step count is 0 has no average yet.
    pub(crate) state: OptimizerState,
    /// Whether the slot holds the weights, and the model their average.
    is_swapped: bool,
}

impl Ema {
    /// An average that starts as a copy of the weights, at the first [`update`](Self::update).
    pub fn new(model: &dyn DataParallel, decay: f64) -> Result<Self> {
        let state = OptimizerState::new(model, "EMA", &["average"], 0.0)?;
        let mut ema = Self { decay: 0.0, state, is_swapped: false };
        ema.set_decay(decay).map(|()| ema)
    }

    /// Sets the share of the average that the following updates keep.
    pub fn set_decay(&mut self, decay: f64) -> Result<()> {
        ensure!((0.0..=1.0).contains(&decay), "the decay must be from 0 to 1, not {decay}");
        self.decay = decay;
        Ok(())
    }

    /// Moves the average towards the weights. Call it after a step. It does not communicate; the model's next
    /// collective compares that each rank has called it, and with which decay.
    pub fn update(&mut self, model: &dyn DataParallel) -> Result<()> {
        let (engine, sharding) = (model.engine(), self.sharding_of(model)?);
        ensure!(
            !engine.is_averaged()?,
            "cannot update an average while one stands in for the weights"
        );
        // average -= (1 - decay) (average - weights)
        let step = SgdStep::plain((1.0 - self.decay) as f32, -1.0, 1.0);
        engine.read_weights(|store| {
            for unit in 0..sharding.units.units().len() {
                let Some(flat) = sharding.units.trainable_flat(unit) else { continue };
                let (weights, ranges) = (store.updated(flat)?, self.ranges(sharding, flat));
                let slot = &mut self.state.allocate(unit, 0, weights.len(), 1)?[0];
                for (range, has_average) in ranges {
                    let (average, weights) =
                        (slot.view_mut().slice(range.clone())?, weights.slice(range)?);
                    match has_average {
                        true => kernels::sgd(average, weights, None, step, None)?,
                        false => kernels::copy(average, weights)?,
                    }
                }
                for param in sharding.units.params_in(flat) {
                    self.state.count_step(param.id())?;
                }
            }
            Ok(())
        })?;
        engine.compare_setting((self.decay as f32).to_bits().into())
    }

    /// Lets the average stand in for the weights while `call` runs, to evaluate, read or export it. The model cannot
    /// be trained or changed meanwhile. It takes no further copy of the weights, and is a collective under HSDP.
    pub fn with_average<T, E: From<Error>>(
        &mut self,
        model: &dyn DataParallel,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        // It is still swapped if `Params` outlived an earlier call, and kept the weights from coming back.
        if !self.is_swapped {
            self.swap(model)?;
        }
        let result = catch_unwind(AssertUnwindSafe(call));
        let restored = self.swap(model);
        let value = result.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(restored.map(|()| value)?)
    }

    fn swap(&mut self, model: &dyn DataParallel) -> Result<()> {
        /// The elements that are swapped at once.
        const CHUNK: usize = 1 << 18;

        let sharding = self.sharding_of(model)?;
        let mut spare = Scratch::new(model.mesh().device(), DType::F32, CHUNK)?;
        model.engine().swap_average(!self.is_swapped, |flat, mut weights| {
            let unit = sharding.units.flats()[flat].unit;
            for (range, _) in self.ranges(sharding, flat).into_iter().filter(|range| range.1) {
                let slot = &mut self.state.allocate(unit, 0, weights.len(), 1)?[0];
                for start in range.clone().step_by(CHUNK) {
                    let chunk = start..range.end.min(start + CHUNK);
                    let mut spare = spare.view_mut().slice(0..chunk.len())?;
                    let mut weights = weights.view_mut().slice(chunk.clone())?;
                    let mut average = slot.view_mut().slice(chunk)?;
                    spare.copy_from(&weights)?;
                    weights.copy_from(&average)?;
                    average.copy_from(&spare)?;
                }
            }
            Ok(())
        })?;
        self.is_swapped = !self.is_swapped;
        Ok(())
    }

    /// The ranges of this rank's slice of a flat parameter that have an average, and those that have none.
    fn ranges(&self, sharding: &Sharding, flat: usize) -> Vec<(Range<usize>, bool)> {
        let (units, updated) = (&sharding.units, sharding.updated(flat).range);
        let has_average = |index: usize| self.state.steps()[index] > 0;
        let within = |index: usize| units.params()[index].within(&updated);
        let alike = units.flats()[flat].params.chunk_by(|&a, &b| has_average(a) == has_average(b));
        let range =
            |params: &[usize]| within(params[0]).start..within(params[params.len() - 1]).end;
        alike.map(|params| (range(params), has_average(params[0]))).collect()
    }

    fn sharding_of<'a>(&self, model: &'a dyn DataParallel) -> Result<&'a Sharding> {
        ensure!(self.state.units.is_like(model.units()), "this average belongs to another model");
        Ok(model.engine().sharding())
    }
}

impl fmt::Debug for Ema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ema").field("decay", &self.decay).finish_non_exhaustive()
    }
}
