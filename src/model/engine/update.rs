//! What one optimizer sees of the model during its step.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::with_setting;
use crate::comm::ModelTag;
use crate::device::View;
use crate::error::Result;
use crate::model::selection::{Selection, Stretch};
use crate::model::stats::StepStats;
use crate::model::{Param, Piece, Reducer, Reported, Shard, Sharding, Store, within};

/// Goes into the tag of an update that has not ended.
pub(super) const UNFINISHED: u64 = u64::MAX;

pub(crate) struct Update<'a> {
    pub sharding: &'a Sharding,
    pub(super) params: &'a Selection,
    /// If only the device knows the norm: set later, should it turn out to have skipped this update.
    pub was_skipped: Option<Arc<AtomicBool>>,
    pub(super) store: &'a mut Store,
    pub(super) reducer: &'a mut dyn Reducer,
    pub(super) no_gradient: View<'a>,
    pub(super) stats: &'a StepStats,
    /// For the collectives of this update.
    pub tag: ModelTag,
    /// The model's tag, which says how far the update has come. Should it fail, only ranks that failed at the
    /// same place can go on together.
    pub(super) tag_so_far: &'a mut ModelTag,
    pub(super) reported: Reported,
    /// Used again for each shard.
    pub(super) pieces: Vec<Piece>,
}

impl Update<'_> {
    /// Whether any rank has written this parameter's gradient.
    pub fn was_used(&self, param: &Param) -> bool {
        self.stats.was_used(param)
    }

    /// Lends each stretch of the optimizer's parameters that has a gradient.
    pub fn each_shard(&mut self, update: &mut dyn FnMut(Shard<'_>) -> Result<()>) -> Result<()> {
        let (units, params) = (&self.sharding.units, self.params);
        for unit in 0..units.units().len() {
            for (index, stretch) in params.stretches(units, unit).enumerate() {
                self.lend(unit, index, &stretch, update)?;
            }
        }
        Ok(())
    }

    /// Lends the stretch that has `param`, with that as its only piece.
    pub fn shard_with(
        &mut self,
        param: &Param,
        update: &mut dyn FnMut(Shard<'_>) -> Result<()>,
    ) -> Result<()> {
        let (units, params, unit) = (&self.sharding.units, self.params, param.unit_index());
        let mut stretches = params.stretches(units, unit).enumerate();
        let found = stretches.find(|(_, stretch)| stretch.params.contains(&param.index()));
        let (index, Stretch { range, .. }) = found.expect("it is one of the optimizer's");
        self.lend(unit, index, &Stretch { params: &[param.index()], range }, update)
    }

    fn lend(
        &mut self,
        unit: usize,
        index: usize,
        stretch: &Stretch<'_>,
        update: &mut dyn FnMut(Shard<'_>) -> Result<()>,
    ) -> Result<()> {
        let units = &self.sharding.units;
        // All stages are lent the same units, so that their optimizers count and allocate alike.
        let is_used = || units.trainable_of(unit).any(|param| self.stats.was_used(param));
        let gradient = match (&units.pipeline_group, units.holds(unit)) {
            (Some(_), _) if !is_used() => None,
            (_, true) => self.reducer.reduced(unit)?,
            (_, false) => Some(self.no_gradient),
        };
        let Some(gradient) = gradient else { return Ok(()) };
        let flat = units.params()[stretch.params[0]].flat;
        let updated = self.sharding.updated(flat).range;
        let mine = within(&stretch.range, &updated);
        let in_flat = updated.start + mine.start..updated.start + mine.end;

        let params = stretch.params.iter().map(|&index| &units.params()[index]);
        self.pieces.clear();
        self.pieces.extend(params.filter(|param| self.stats.was_used(param)).map(|param| Piece {
            param: param.id(),
            range: param.within(&in_flat),
            offset: param.covered_by(&in_flat).start,
        }));
        let (gradient_scale, stored_scale) = self.stats.scale()?;
        *self.tag_so_far = with_setting(*self.tag_so_far, UNFINISHED);
        update(Shard {
            unit: units.unit_id(unit),
            stretch: index,
            weights: self.store.updated_mut(flat)?.slice(mine.clone())?,
            gradient: gradient.slice(mine)?,
            gradient_scale,
            stored_scale,
            pieces: &mut self.pieces,
            reported: &mut self.reported,
        })
    }

    /// Passes the new weights on to the replicas that have not computed them.
    pub(super) fn share(self, tag: ModelTag) -> Result<()> {
        *self.tag_so_far = tag;
        let units = &self.sharding.units;
        if self.sharding.groups.optimizer.is_none() {
            return Ok(());
        }
        for unit in 0..units.units().len() {
            if let Some(param) = units.params_of(unit).find(|param| self.params.contains(param))
                && self.reducer.reduced(unit)?.is_some()
            {
                self.store.share_update(param.flat, tag)?;
            }
        }
        Ok(())
    }
}
