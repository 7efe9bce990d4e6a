//! Reading and changing the weights outside of a step.

use std::sync::Arc;

use super::{Engine, State};
use crate::comm::{Call, Group, Kind, ReduceOp};
use crate::device::{Buffer, View, ViewMut, kernels};
use crate::error::{Result, ensure};
use crate::model::{Param, Phase, Store};

impl Engine {
    /// The weights of a flat parameter that this rank holds.
    pub(crate) fn shard(&self, flat: usize) -> Result<Arc<Buffer>> {
        self.with_state(|state| Ok(state.store.shard(flat)))
    }

    /// Lends all weights for reading.
    pub(crate) fn read_weights<T>(&self, read: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
        self.with_state(|state| {
            state.progress.phase.expect_not_stepping()?;
            read(&state.store)
        })
    }

    /// Lends all weights for writing, unless any are lent already.
    pub(crate) fn change_weights<T>(
        &self,
        change: impl FnOnce(&mut Store) -> Result<T>,
    ) -> Result<T> {
        self.with_state(|state| {
            state.prepare_to_change_weights()?;
            let units = 0..self.units().units().len();
            let before = Vec::from_iter(units.map(|unit| state.store.version(unit)));
            let result = change(&mut state.store);
            state.schedule.outdate(|unit| state.store.version(unit) != before[unit]);
            result
        })
    }

    /// Has `swap` exchange the weights that this rank updates with their average, or exchange them back.
    /// It is called with each trainable flat parameter. Meanwhile the model can be read, and not changed.
    pub(crate) fn swap_average(
        &self,
        is_averaged: bool,
        mut swap: impl FnMut(usize, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        /// Flipped in the tag, so that no gather mixes one rank's average with another's weights.
        const AVERAGED: u32 = 0x9e37_79b9;

        self.with_state(|state| {
            let State { store, schedule, progress, .. } = state;
            ensure!(
                !(is_averaged && state.is_averaged),
                "an average stands in for the weights already"
            );
            progress.phase.expect_not_stepping()?;
            store.reshard_all()?;
            (state.is_averaged, progress.tag.settings) =
                (is_averaged, progress.tag.settings ^ AVERAGED);
            schedule.outdate(|_| true);
            for unit in 0..self.units().units().len() {
                let Some(flat) = self.units().trainable_flat(unit) else { continue };
                let swapped = swap(flat, store.updated_mut(flat)?);
                swapped.map_err(|cause| {
                    let world = self.sharding().mesh.world();
                    world.abort(format_args!(
                        "its weights are half swapped with their average: {cause}"
                    ))
                })?;
                store.share_update(flat, progress.tag)?;
            }
            Ok(())
        })
    }

    /// Fails unless the weights are those of a whole number of steps.
    pub(crate) fn expect_fit_to_save(&self) -> Result<()> {
        self.with_state(|state| {
            ensure!(
                !matches!(state.progress.phase, Phase::Spoiled),
                "a step or a backward failed halfway, so the weights may be half updated; call zero_grad to save them as they are"
            );
            state.progress.phase.expect_not_stepping()?;
            state.expect_last_update_applied()
        })
    }

    /// Whether a backward has run whose gradients a step has yet to apply.
    pub(crate) fn has_pending_gradients(&self) -> Result<bool> {
        self.with_state(|state| {
            Ok(matches!(state.progress.phase, Phase::Accumulating | Phase::Reduced))
        })
    }

    /// Whether an average stands in for the weights.
    pub(crate) fn is_averaged(&self) -> Result<bool> {
        self.with_state(|state| Ok(state.is_averaged))
    }

    /// All elements of the tensor, on the host.
    pub(in crate::model) fn read(&self, param: &Param) -> Result<Vec<f32>> {
        let mut values = self.read_part(param)?;
        if let Some(group) = self.group_with_other_parts(param) {
            let mut whole = vec![0.0; param.part().global_len()];
            for run in param.part().runs(0..param.len()) {
                whole[run.global].copy_from_slice(&values[run.local]);
            }
            self.merge(group, param, &mut whole)?;
            values = whole;
        }
        if let Some(group) = &self.sharding().pipeline_group {
            let root = self.units().owner(param.unit_index());
            let call = Call::in_place(Kind::Broadcast { root }, values.as_mut_slice().into());
            group.run(call.of_unit(param.name()).of_model(self.tag()?))?;
        }
        Ok(values)
    }

    /// The elements that this rank would be lent. Only this parameter travels, not its unit.
    pub(in crate::model) fn read_part(&self, param: &Param) -> Result<Vec<f32>> {
        let (held, shard) = (self.sharding().held(param.flat), self.shard(param.flat)?);
        let mut values = vec![0.0; param.len()];
        let mut rest = &mut values[param.covered_by(&held.range)];
        shard.view().slice(param.within(&held.range))?.read_in_pieces(|piece| {
            rest.split_off_mut(..piece.len())
                .expect("the lengths are equal")
                .copy_from_slice(piece);
            Ok(())
        })?;
        if let Some(group) = &held.group {
            self.merge(group, param, &mut values)?;
        }
        Ok(values)
    }

    /// Fills in the elements that the other members have. Each has zeros in place of the others' elements, so a
    /// sum of the bits as integers gives every value exactly.
    fn merge(&self, group: &Group, param: &Param, values: &mut [f32]) -> Result<()> {
        let bits: &mut [i32] = bytemuck::cast_slice_mut(values);
        let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), bits.into());
        group.run(call.of_unit(param.name()).of_model(self.tag()?))
    }

    /// Sets a parameter to the values of the first rank.
    pub(in crate::model) fn write(&self, param: &Param, values: View<'_>) -> Result<()> {
        param.check_values(values)?;
        let (sharding, tag) = (self.sharding(), self.tag()?);
        self.change_weights(|store| {
            let mut whole = vec![0.0_f32; values.len()];
            kernels::copy(whole.as_mut_slice().into(), values)?;
            for group in sharding.all_groups() {
                let call = Call::in_place(Kind::Broadcast { root: 0 }, whole.as_mut_slice().into());
                group.run(call.of_unit(param.name()).of_model(tag))?;
            }
            let held = sharding.held(param.flat).range;
            let mut mine = store.shard_mut(param.flat)?.slice(param.within(&held))?;
            let covered = param.covered_by(&held);
            for run in param.part().runs(covered.clone()) {
                let mut rest = &whole[run.global];
                let place = run.local.start - covered.start..run.local.end - covered.start;
                mine.view_mut().slice(place)?.fill_in_pieces(|piece| {
                    piece.copy_from_slice(rest.split_off(..piece.len()).expect("they are as long"));
                    Ok(())
                })?;
            }
            Ok(())
        })
    }

    fn group_with_other_parts(&self, param: &Param) -> Option<&Group> {
        self.units().tensor_group.as_ref().filter(|_| param.is_placed())
    }
}

impl State {
    /// Reshards every unit, and fails if one is lent.
    pub(super) fn prepare_to_change_weights(&mut self) -> Result<()> {
        ensure!(!self.is_averaged, "cannot change the weights while an average stands in for them");
        self.store.reshard_all()
    }
}
