//! What the optimizers share: a config and a step count for each parameter, and state for each unit.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::device::{Buffer, View, ViewMut};
use crate::error::{Result, ensure};
use crate::hash::{random, stable_hash};
use crate::model::{
    DataParallel, Optimizer, OptimizerState, ParamId, Piece, ScaleOn, Shard, StepRequest, aligned,
};

/// An optimizer whose rule treats each element alone. Use it as [`AdamW`](super::AdamW) or
/// [`Sgd`](super::Sgd).
///
/// ```
/// use devicemesh::model::{Init, Units};
/// use devicemesh::optim::{AdamW, AdamWConfig};
/// use devicemesh::{DeviceMesh, Hsdp, HsdpConfig};
///
/// let mut units = Units::new();
/// let unit = units.add_unit("norm");
/// let gain = units.add_param(unit, "gain", [8], Init::Constant(1.0));
/// let model = Hsdp::new(&DeviceMesh::new("cpu", [1], ["shard"])?, units, HsdpConfig::default())?;
///
/// let config = AdamWConfig::default().betas(0.9, 0.95).weight_decay(0.1);
/// let mut optimizer = AdamW::new(&model, 3e-4, config)?;
/// optimizer.set_config(gain, config.weight_decay(0.0))?;
/// optimizer.set_lr(optimizer.lr() / 2.0)?;
/// assert_eq!(optimizer.lr(), 1.5e-4);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub struct Fused<C> {
    /// For each parameter.
    configs: Vec<C>,
    /// The XOR of a hash of each config, which ranks compare.
    settings: u64,
    state: OptimizerState,
}

/// The settings of an optimizer, which may differ between parameters.
pub trait Config: Rule {}

#[doc(hidden)]
pub trait Rule: Copy + PartialEq + fmt::Debug {
    /// Checkpoints have these names, which are PyTorch's, so they never change.
    const NAME: &str;
    const SLOTS: &[&str];

    fn check(&self) -> Result<()>;

    /// How many values it keeps for each weight.
    fn state_len(&self) -> usize;

    /// Whether a weight of zero stays zero if its gradient and state are, as those of padding are.
    fn keeps_zeros(&self) -> bool {
        true
    }

    fn apply(&self, run: Run<'_>) -> Result<()>;
}

/// Adjacent weights that one call of a kernel updates, with the padding between them.
pub struct Run<'a> {
    pub weights: ViewMut<'a>,
    pub gradient: View<'a>,
    pub gradient_scale: f32,
    /// If there is one, it takes the place of `gradient_scale`.
    pub stored_scale: Option<View<'a>>,
    pub lr: f64,
    /// The step that this is, from 1.
    pub step: u64,
    state: &'a mut [Buffer],
    range: Range<usize>,
}

impl<'a> Run<'a> {
    /// The first `N` kinds of state of these weights.
    pub fn state<const N: usize>(&mut self) -> [Result<ViewMut<'a>>; N] {
        let state: &mut [Buffer; N] =
            std::mem::take(&mut self.state).first_chunk_mut().expect("state_len says so");
        state.each_mut().map(|buffer| buffer.view_mut().slice(self.range.clone()))
    }
}

impl<C: Config> Fused<C> {
    /// An optimizer for `model`, with the same config for all parameters.
    pub fn new(model: &dyn DataParallel, lr: f64, config: C) -> Result<Self> {
        Self::with_state(OptimizerState::new(model, C::NAME, C::SLOTS, lr)?, config)
    }

    /// An optimizer that updates only `params`, and keeps state for those alone. Frozen ones are left out.
    pub fn for_params(
        model: &dyn DataParallel,
        params: impl IntoIterator<Item = ParamId>,
        lr: f64,
        config: C,
    ) -> Result<Self> {
        Self::with_state(OptimizerState::for_params(model, params, C::NAME, C::SLOTS, lr)?, config)
    }

    fn with_state(state: OptimizerState, config: C) -> Result<Self> {
        config.check()?;
        let (count, hash) = (state.units.params().len(), hash_of(config));
        let settings = (0..count as u64).fold(0, |all, index| all ^ random(hash, index));
        Ok(Self { configs: vec![config; count], settings, state })
    }

    /// The model's trainable parameters that are left to other optimizers.
    pub fn other_params(&self) -> Vec<ParamId> {
        self.state.other_params()
    }

    /// The learning rate, before each parameter's own scale.
    pub fn lr(&self) -> f64 {
        self.state.lr()
    }

    /// Sets the learning rate of the following steps. Ranks compare it when they step, as they do the configs.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.state.set_lr(lr)
    }

    /// Gives one parameter a config of its own.
    pub fn set_config(&mut self, param: ParamId, config: C) -> Result<()> {
        config.check()?;
        let index = self.state.units.param(param)?.index();
        for config in [std::mem::replace(&mut self.configs[index], config), config] {
            self.settings ^= random(hash_of(config), index as u64);
        }
        Ok(())
    }
}

impl<C: Config> Optimizer for Fused<C> {
    fn update(&mut self, mut shard: Shard<'_>) -> Result<()> {
        let (lr, unit) = (self.lr(), self.state.units.unit_index(shard.unit)?);
        for piece in &*shard.pieces {
            let param = self.state.units.param(piece.param)?;
            ensure!(
                self.state.params.contains(param),
                "{} was given {:?}, which is not one of its parameters; call its `step`",
                C::NAME,
                param.name()
            );
        }
        shard.reported.lr = Some(lr);
        shard.reported.settings |= random(self.settings, (lr as f32).to_bits().into());
        for piece in &*shard.pieces {
            self.state.count_step(piece.param)?;
            self.state.slots(&shard, self.configs[piece.param.index()].state_len())?;
        }

        // Neighbours that are alike share a call, so that a unit usually takes one.
        let units = Arc::clone(&self.state.units);
        let (steps, slots) = self.state.steps_and_slots(unit, shard.stretch);
        let progress =
            |piece: &Piece| (self.configs[piece.param.index()], steps[piece.param.index()]);
        // A gap of any other size holds weights that are not to be updated.
        let adjacent = |a: &Piece, b: &Piece| {
            let len = units.params()[a.param.index()].len();
            let gap = b.range.start.checked_sub(a.range.end);
            gap == Some(0)
                || gap == Some(aligned(len) - len) && self.configs[a.param.index()].keeps_zeros()
        };
        for pieces in shard.pieces.chunk_by(|a, b| adjacent(a, b) && progress(a) == progress(b)) {
            let range = pieces[0].range.start..pieces[pieces.len() - 1].range.end;
            let (config, step) = progress(&pieces[0]);
            config.apply(Run {
                weights: shard.weights.view_mut().slice(range.clone())?,
                gradient: shard.gradient.slice(range.clone())?,
                gradient_scale: shard.gradient_scale,
                stored_scale: shard.stored_scale,
                lr,
                step,
                state: slots,
                range,
            })?;
        }
        Ok(())
    }

    fn state(&mut self) -> Option<&mut OptimizerState> {
        Some(&mut self.state)
    }

    fn step(&mut self, model: &dyn DataParallel) -> Result<()> {
        let request = self.state.request(model)?;
        let settings = request.settings ^ self.settings;
        model.engine().step(
            &StepRequest { settings, scale: ScaleOn::Either, ..request },
            |update| {
                self.state.begin_step(update.was_skipped.clone());
                update.each_shard(&mut |shard| self.update(shard))
            },
        )
    }
}

impl<C> fmt::Debug for Fused<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fused").field("state", &self.state).finish_non_exhaustive()
    }
}

fn hash_of(config: impl Rule) -> u64 {
    stable_hash(format!("{config:?}").as_bytes())
}

pub(super) fn non_negative(what: &str, value: f64) -> Result<()> {
    ensure!(value.is_finite() && value >= 0.0, "{what} must be finite and at least 0, not {value}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::model::{Init, Units};
    use crate::{DeviceMesh, Hsdp, HsdpConfig};

    thread_local!(static CALLS: RefCell<Vec<Range<usize>>> = RefCell::default());

    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Recorded;

    impl Config for Recorded {}

    impl Rule for Recorded {
        const NAME: &str = "recorded";
        const SLOTS: &[&str] = &[];

        fn check(&self) -> Result<()> {
            Ok(())
        }

        fn state_len(&self) -> usize {
            0
        }

        fn apply(&self, run: Run<'_>) -> Result<()> {
            CALLS.with_borrow_mut(|calls| calls.push(run.range));
            Ok(())
        }
    }

    #[test]
    fn a_call_spans_padding_but_no_unused_parameter() -> Result<()> {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let [a, b, c, unused, e] = [("a", 3), ("b", 8), ("c", 9), ("d", 1), ("e", 2)]
            .map(|(name, len)| units.add_param(unit, name, [len], Init::Constant(1.0)));
        let model =
            Hsdp::new(&DeviceMesh::new("cpu", [1], ["shard"])?, units, HsdpConfig::default())?;
        for used in [&[a, b, c, unused, e][..], &[a, b, c, e]] {
            model.backward(unit, |_, grads| {
                used.iter().try_for_each(|&it| grads.add_to(it).map(drop))
            })?;
            Fused::new(&model, 1.0, Recorded)?.step(&model)?;
        }
        assert_eq!(CALLS.take(), [0..42, 0..25, 40..42]);
        Ok(())
    }
}
