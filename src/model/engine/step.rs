//! From the end of backward to the next forward: the clip, each optimizer's step, and `zero_grad`.

use super::update::UNFINISHED;
use super::{Engine, Gate, State, Update, with_setting};
use crate::comm::ModelTag;
use crate::error::{Result, ensure, error};
use crate::hash::random;
use crate::model::selection::Selection;
use crate::model::stats::{Norm, StepStats};
use crate::model::{GradNorm, Phase, Reported, partial_gradients, spans};

/// Where an optimizer needs the gradients' scale.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ScaleOn {
    /// In [`Shard::gradient_scale`](crate::model::Shard::gradient_scale), even if that takes waiting for a GPU.
    #[default]
    Host,
    /// Wherever it is, for the library's own kernels.
    Either,
}

/// What an optimizer tells the engine about its step. Ranks compare all of it but `scale`.
#[derive(Default)]
pub(crate) struct StepRequest {
    pub params: Selection,
    pub lr: Option<f64>,
    /// A hash of the optimizer's rule and configs.
    pub settings: u64,
    pub scale: ScaleOn,
}

impl Engine {
    pub(in crate::model) fn clip(&self, max_norm: f32) -> Result<f32> {
        self.clip_with(max_norm, StepStats::clip)
    }

    pub(in crate::model) fn clip_deferred(&self, max_norm: f32) -> Result<GradNorm> {
        self.clip_with(max_norm, StepStats::clip_deferred)
    }

    fn clip_with<T>(&self, max_norm: f32, clip: fn(&mut StepStats, f32) -> Result<T>) -> Result<T> {
        ensure!(max_norm >= 0.0, "cannot clip gradients to a norm of {max_norm}");
        self.with_state(|state| {
            state.progress.phase.expect_not_stepping()?;
            let is_reduced = state.progress.phase.is_reduced()?;
            // One rank may ask for the norm again, which changes nothing.
            if !is_reduced || max_norm.is_finite() {
                let limit = max_norm.to_bits();
                let tag = ModelTag { max_norm: Some(limit), ..state.progress.tag };
                let tag = with_setting(tag, limit.into());
                if !is_reduced {
                    self.reduce(state, Norm::Measured, tag)?;
                }
                state.progress.tag = tag;
            }
            clip(&mut state.stats, max_norm)
        })
    }

    /// Has `optimizer` update the requested parameters. The step ends, and the gradients are cleared, once
    /// every trainable parameter has been stepped.
    pub(crate) fn step(
        &self,
        request: &StepRequest,
        optimizer: impl FnOnce(&mut Update<'_>) -> Result<()>,
    ) -> Result<()> {
        let (sharding, params) = (self.sharding(), self.units().params());
        let selected = || params.iter().filter(|param| request.params.contains(param));
        self.with_state(|state| {
            state.prepare_to_change_weights()?;
            self.buffers().expect_none_lent()?;
            if let Some(param) = selected().find(|param| state.stepped[param.index()]) {
                let name = param.name();
                return Err(error!(
                    Invalid,
                    "parameter {name:?} has been stepped already, and others have not; give each parameter to one \
                     optimizer, and step each optimizer once"
                ));
            }
            let mut tag = request.in_tag(state.progress.tag, state.optimizers);
            if !state.progress.phase.is_reduced()? {
                self.reduce(state, Norm::Skipped, tag)?;
            }
            if request.scale == ScaleOn::Host {
                state.stats.read()?;
            }
            let was_skipped = state.stats.expect_finite()?;
            if state.optimizers == 0 {
                self.share_buffers(state, tag)?;
                tag.steps += 1;
            }

            state.schedule.outdate(|_| true);
            let _span = spans::step(&sharding.mesh);
            let State { store, reducer, stats, progress, .. } = state;
            // Until the update has ended, since a second attempt would update some weights twice.
            (progress.phase, progress.tag) = (Phase::Spoiled, with_setting(tag, UNFINISHED));
            let mut update = Update {
                sharding,
                params: &request.params,
                was_skipped,
                no_gradient: self.0.empty.view(),
                store,
                reducer: &mut **reducer,
                stats,
                tag,
                tag_so_far: &mut progress.tag,
                reported: Reported::default(),
                pieces: Vec::new(),
            };
            optimizer(&mut update)?;
            if let (None, Reported { lr: lr @ Some(_), settings }) = (request.lr, update.reported) {
                tag = StepRequest { lr, settings, ..StepRequest::default() }.in_tag(tag, state.optimizers);
            }
            update.share(tag)?;

            selected().for_each(|param| state.stepped[param.index()] = true);
            state.optimizers += 1;
            state.with_state += usize::from(request.lr.is_some());
            state.most_with_state = state.most_with_state.max(state.with_state);
            self.after_optimizer(state)
        })
    }

    fn after_optimizer(&self, state: &mut State) -> Result<()> {
        let mut params = self.units().params().iter();
        match params.find(|param| param.is_trainable() && !state.stepped[param.index()]) {
            Some(param) => state.progress.phase = Phase::Stepping(param.name().into()),
            None => state.discard_gradients()?,
        }
        Ok(())
    }

    pub(crate) fn zero_grad(&self) -> Result<()> {
        self.with_state(|state| state.discard_gradients().map(|()| state.schedule.zero_grad()))
    }

    /// Completes the gradients' reduction, and exchanges the step's statistics under `tag`.
    fn reduce(&self, state: &mut State, norm: Norm, tag: ModelTag) -> Result<()> {
        state.expect_last_update_applied()?;
        self.expect_committed(state)?;
        if state.gate == Gate::None {
            self.complete_reduction(state)?;
        }
        let State { progress, reducer, stats, .. } = state;
        partial_gradients::sum(self.sharding(), &mut **reducer, tag)?;
        stats.exchange((norm, tag), progress, &mut **reducer, self.buffers())?;
        let verdict = stats.expect_complete();
        progress.phase = verdict.clone().map_or_else(Phase::Refused, |()| Phase::Reduced);
        verdict
    }

    pub(super) fn complete_reduction(&self, state: &mut State) -> Result<()> {
        let State { schedule, progress, reducer, .. } = state;
        schedule.expect_finished()?;
        if let Some(unit) = progress.flags.last_open().filter(|_| self.0.policy.takes_any_order) {
            return Err(self.units().unfinished(unit));
        }
        reducer.complete(progress).map(|()| schedule.clear())
    }

    fn share_buffers(&self, state: &mut State, tag: ModelTag) -> Result<()> {
        if self.units().buffers().is_empty() {
            return Ok(());
        }
        let State { stats, progress, .. } = state;
        let shared = self.sharding().waits.count(|| match stats.first_rank_has_sound_buffers() {
            true => self.buffers().share_those_of_first_rank(tag),
            false => self.buffers().share_soundest(stats.had_data(progress), tag),
        });
        shared.inspect_err(|cause| progress.phase = Phase::Refused(cause.clone()))
    }
}

impl StepRequest {
    /// The tag of a step in which so many optimizers come `before` this one.
    fn in_tag(&self, mut tag: ModelTag, before: usize) -> ModelTag {
        if before == 0 {
            tag.rates = Default::default();
        }
        if let Some(rate) = tag.rates.get_mut(before) {
            *rate = self.lr.map(|lr| (lr as f32).to_bits());
        }
        // In `f32`, as the kernels use it: the last bit of a schedule's cosine can differ between hosts.
        let lr = self.lr.map_or(0, |lr| (lr as f32).to_bits());
        with_setting(tag, random(self.settings ^ self.params.digest, lr.into()))
    }
}

impl State {
    fn discard_gradients(&mut self) -> Result<()> {
        self.reducer.discard(&mut self.progress)?;
        self.stats.set_samples(0.0);
        self.stepped.fill(false);
        (self.optimizers, self.with_state, self.progress.phase) = (0, 0, Phase::Clear);
        if self.gate == Gate::Committed {
            self.gate = Gate::Shut;
        }
        Ok(())
    }

    /// Fails, once, if the device has skipped an update whose norm the host had not seen.
    pub(super) fn expect_last_update_applied(&mut self) -> Result<()> {
        let Some(skipped) = self.stats.check_last_update()? else { return Ok(()) };
        self.progress.tag.steps -= 1;
        Err(skipped)
    }
}
