//! The engine's part in an elastic run: a step's gradients are summed over a [`Link`], and applied only once that
//! step has been committed.

use serde::{Deserialize, Serialize};

use super::{Engine, RunIdentity, State};
use crate::comm::{Kind, ModelTag, ReduceOp};
use crate::device::{View, ViewMut};
use crate::error::{Result, ensure, error};
use crate::model::{Divisor, Link, Phase};

/// Whether a model's gradients may be applied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gate {
    /// The model is in no elastic run.
    None,
    Shut,
    Committed,
}

/// All that replicas sum in a step besides the gradients.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The program's own figures.
    pub totals: Vec<f64>,
    samples: f64,
    has_gradients: bool,
    /// For each parameter, whether its gradient was written.
    used: Vec<bool>,
    /// The values of the first member.
    buffers: Vec<f32>,
    /// The units that have a sum.
    pub units: Vec<usize>,
}

impl Engine {
    /// Refuses what cannot be redundant, and from then on any step that has not been committed.
    pub(crate) fn make_elastic(&self) -> Result<()> {
        let sharding = self.sharding();
        let (own, all) = (sharding.all_ranks.len(), sharding.mesh.world().size());
        ensure!(
            own == all,
            "an elastic model needs all {all} ranks of its replica, and this one has {own}"
        );
        ensure!(
            sharding.groups.optimizer.is_none(),
            "an elastic run cannot have shard_optimizer_over_replicas: each replica must have all of the optimizer's state"
        );
        ensure!(
            sharding.settings.divisor != Divisor::Ranks,
            "an elastic run cannot divide gradients by the number of ranks, which changes; give the model's config \
             divide_by_count or a divisor"
        );
        self.with_state(|state| {
            ensure!(state.gate == Gate::None, "this model is in an elastic run already");
            state.gate = Gate::Shut;
            Ok(())
        })
    }

    /// Has the gradients summed over `link` from now on.
    pub(crate) fn set_link(&self, link: Option<Link>) -> Result<()> {
        self.with_state(|state| {
            state.progress.link = link;
            Ok(())
        })
    }

    /// Completes the gradients' reduction, and sums the rest. The result is garbage if the link has failed.
    pub(crate) fn tally(&self, totals: &[f64]) -> Result<Tally> {
        let (units, waits) = (self.units(), &self.sharding().waits);
        let mut buffers = self.buffers().to_vec()?;
        self.with_state(|state| {
            state.progress.phase.expect_accumulating()?;
            let has_gradients = matches!(state.progress.phase, Phase::Accumulating);
            if has_gradients {
                self.complete_reduction(state)?;
            }
            let State { progress, stats, reducer, .. } = state;
            let used = units.params().iter().map(|param| f64::from(progress.flags.is_used(param)));
            let mut figures = [&[stats.samples(), has_gradients.into()], totals].concat();
            figures.extend(used);
            if let Some(link) = progress.link.take() {
                waits.count(|| {
                    link.run(
                        Kind::AllReduce(ReduceOp::Sum),
                        figures.as_mut_slice().into(),
                        "(commit)",
                        progress.tag,
                    );
                    if !buffers.is_empty() {
                        link.run(
                            Kind::Broadcast { root: 0 },
                            buffers.as_mut_slice().into(),
                            "buffers",
                            progress.tag,
                        );
                    }
                });
            }
            let mut summed = Vec::new();
            for unit in (0..units.units().len()).filter(|&unit| units.trains(unit)) {
                summed.extend(reducer.reduced(unit)?.map(|_| unit));
            }
            let (totals, used) = figures[2..].split_at(totals.len());
            let (totals, used) = (totals.into(), used.iter().map(|&count| count > 0.0).collect());
            Ok(Tally {
                totals,
                samples: figures[0],
                has_gradients: figures[1] > 0.0,
                used,
                buffers,
                units: summed,
            })
        })
    }

    /// Lends the sum of a unit of the last [`tally`](Self::tally).
    pub(crate) fn read_sum(
        &self,
        unit: usize,
        read: impl FnOnce(View<'_>) -> Result<()>,
    ) -> Result<()> {
        self.with_state(|state| state.reducer.reduced(unit)?.map_or(Ok(()), read))
    }

    /// Has `write` put a unit's sum where a reduction would have.
    pub(crate) fn write_sum(
        &self,
        unit: usize,
        write: impl FnOnce(ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let units = self.units();
        ensure!(
            unit < units.units().len() && units.trains(unit),
            "another replica has a gradient for a unit that this one lacks"
        );
        self.with_state(|state| write(state.reducer.adopt(unit)?))
    }

    /// Lets the gradients be applied, as those of all replicas together.
    pub(crate) fn commit(&self, tally: &Tally) -> Result<()> {
        self.buffers().set(&tally.buffers)?;
        self.with_state(|state| {
            if tally.has_gradients {
                (state.gate, state.progress.phase) = (Gate::Committed, Phase::Accumulating);
                state.stats.set_samples(tally.samples);
                state.progress.flags.set_used(&tally.used);
            }
            Ok(())
        })
    }

    /// The most optimizers with a state that have shared a step.
    pub(crate) fn optimizers_with_state(&self) -> Result<usize> {
        self.with_state(|state| Ok(state.most_with_state))
    }

    /// What a replica needs, besides weights and optimizers, to make the calls that this one would.
    pub(crate) fn history(&self) -> Result<(RunIdentity, ModelTag)> {
        Ok((self.run_identity(), ModelTag { model: 0, ..self.tag()? }))
    }

    pub(crate) fn adopt_history(&self, (run, tag): (RunIdentity, ModelTag)) -> Result<()> {
        self.continue_run(run, tag.steps)?;
        self.with_state(|state| {
            state.progress.tag = ModelTag { model: self.number(), ..tag };
            Ok(())
        })
    }

    pub(super) fn expect_committed(&self, state: &State) -> Result<()> {
        match state.gate {
            Gate::None if self.sharding().mesh.world().is_replica() => Err(error!(
                Invalid,
                "this job is a replica of an elastic run, but the model has not joined that, and would train alone; \
                 use `Elastic::join`, or pass --elastic to a program that has that flag"
            )),
            Gate::Shut => Err(error!(
                Invalid,
                "in an elastic run, gradients are clipped or applied only after `Attempt::commit` has returned Some"
            )),
            Gate::None | Gate::Committed => Ok(()),
        }
    }
}

impl Gate {
    pub fn expect_not_committed(self) -> Result<()> {
        ensure!(
            self != Self::Committed,
            "the step has been committed, so nothing can be added to its gradients; step the optimizer"
        );
        Ok(())
    }
}
