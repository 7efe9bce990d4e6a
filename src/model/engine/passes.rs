//! Forward and backward: lending weights and gradients, and telling the reducer when a unit is ready.

use std::mem;
use std::sync::Arc;

use super::{Engine, State};
use crate::error::{Result, ensure};
use crate::model::{
    Gradient, GradientSync, Keep, Param, ParamId, Params, Pass, PipelineTask, UnitId,
};

impl Engine {
    pub(in crate::model) fn unshard(&self, ids: &[UnitId], pass: Pass) -> Result<Params> {
        let (units, policy) = (self.units(), self.0.policy);
        let entered = units.indices(ids)?;
        self.with_state(|state| {
            let coming = if pass == Pass::Backward {
                self.begin_backward(state, &entered)?;
                state.schedule.after_backward(&entered, policy.prefetch)
            } else {
                if pass == Pass::Forward {
                    state.count_forward(&entered);
                }
                state.schedule.after_forward(&entered, policy.prefetch)
            };

            let State { store, schedule, progress, .. } = state;
            let is_kept = |unit| {
                schedule.keeps_all_units()
                    || policy.keep == Keep::UntilBackward && schedule.awaits_backward(unit)
            };
            store.reshard(|unit| {
                entered.contains(&unit) || coming.contains(&unit) || is_kept(unit)
            })?;
            let flats_of = |&unit: &usize| units.units()[unit].flats.clone();
            for flat in entered.iter().chain(&coming).flat_map(flats_of) {
                store.start_gather(flat, progress.tag)?;
            }
            let lent = entered.iter().flat_map(flats_of).map(|flat| Ok((flat, store.lend(flat)?)));
            let lent = lent.collect::<Result<_>>()?;
            Ok(Params::new(units, entered, lent))
        })
    }

    pub(in crate::model) fn gradient(&self, param: ParamId) -> Result<Gradient> {
        let param = self.units().trainable(param)?;
        self.with_state(|state| {
            self.reach_gradient(state, param, "taken after it was marked ready")?;
            let memory = state.reducer.memory(param)?;
            Ok(Gradient::new(
                memory,
                state.progress.flags.write(param),
                Arc::clone(&self.0.spoiled),
            ))
        })
    }

    pub(in crate::model) fn gradient_ready(&self, param: ParamId) -> Result<()> {
        let param = self.units().trainable(param)?;
        self.with_state(|state| {
            self.reach_gradient(state, param, "marked ready twice")?;
            let (State { schedule, progress, reducer, .. }, unit) = (state, param.unit_index());
            if !progress.flags.mark_ready(param) {
                return Ok(());
            }
            let awaits_more = schedule.expects_more_backwards(unit);
            if awaits_more || !self.0.policy.takes_any_order {
                progress.flags.allow_writing(unit);
            }
            if awaits_more { Ok(()) } else { reducer.unit_ready(unit, progress) }
        })
    }

    pub(in crate::model) fn finish_backward(&self) -> Result<()> {
        self.with_state(|State { schedule, progress, reducer, .. }| {
            if schedule.pipeline_task.is_some() {
                progress.flags.close_all();
                return Ok(());
            }
            // A rank that has entered no unit at all then takes part with zeros.
            if self.0.policy.takes_any_order {
                progress.phase.accumulate()?;
            }
            schedule.clear();
            progress.flags.close_all();
            reducer.finish_backward(progress)
        })
    }

    pub(crate) fn set_pipeline_task(&self, task: Option<PipelineTask>) -> Result<()> {
        self.with_state(|state| {
            state.schedule.pipeline_task = task;
            Ok(())
        })
    }

    /// Ends the backward passes of a pipeline. A stage with nothing to train takes part in the step too.
    pub(crate) fn finish_pipeline(&self) -> Result<()> {
        self.with_state(|state| state.progress.phase.accumulate())?;
        self.finish_backward()
    }

    pub(in crate::model) fn count_samples(&self, samples: usize) -> Result<()> {
        self.with_state(|state| {
            state.progress.phase.expect_accumulating().and(state.gate.expect_not_committed())?;
            state.stats.count(samples)
        })
    }

    pub(crate) fn set_gradient_sync(&self, sync: GradientSync) -> GradientSync {
        // If the job has failed, the next call says so.
        self.with_state(|state| Ok(mem::replace(&mut state.progress.sync, sync))).unwrap_or(sync)
    }

    pub(crate) fn gradient_sync(&self) -> GradientSync {
        self.with_state(|state| Ok(state.progress.sync)).unwrap_or_default()
    }

    fn begin_backward(&self, state: &mut State, entered: &[usize]) -> Result<()> {
        let State { schedule, progress, reducer, is_averaged, gate, .. } = state;
        gate.expect_not_committed()?;
        ensure!(!*is_averaged, "cannot run a backward while an average stands in for the weights");
        progress.phase.expect_accumulating()?;
        schedule.backward(entered)?;
        progress.phase.accumulate()?;
        for &unit in entered.iter().filter(|&&unit| self.units().trains(unit)) {
            progress.flags.open(unit);
            progress.backwards += 1;
            reducer.enter(unit, progress)?;
        }
        Ok(())
    }

    /// The first gradient of a unit that no backward has entered begins one. `fault` completes "the
    /// gradient was ...", should it be ready already.
    fn reach_gradient(&self, state: &mut State, param: &Param, fault: &str) -> Result<()> {
        let (progress, unit) = (&mut state.progress, param.unit_index());
        progress.phase.expect_accumulating()?;
        progress.flags.expect_not_ready(param, fault)?;
        if progress.flags.is_open(unit) { Ok(()) } else { self.begin_backward(state, &[unit]) }
    }
}

impl State {
    fn count_forward(&mut self, entered: &[usize]) {
        for &unit in entered {
            // Within its own backward, a unit is being recomputed.
            if !self.progress.flags.is_open(unit) {
                self.schedule.forward(unit);
                self.progress.flags.allow_writing(unit);
            }
        }
    }
}
