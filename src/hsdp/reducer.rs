//! Gradients on their way from backward to the optimizer.
//!
//! # The life of a gradient
//!
//! Backward writes a unit's *local* gradient, which is whole. A reduce-scatter sums it into a
//! *partial* slice, and an all-reduce sums that into a *reduced* one. Each stage starts when the
//! one before ends, with no help from the caller's thread, and adds what earlier microbatches left
//! there. Nothing is scaled: the optimizer does that as it reads. If replicas share the optimizer's
//! work, a second reduce-scatter takes the all-reduce's place. In an elastic run, a last all-reduce
//! goes over the link.

use std::sync::Arc;

use parking_lot::Mutex;

use super::recycler::Recycler;
use crate::comm::{Call, Group, Kind, Pending, ReduceOp};
use crate::device::{Buffer, View, ViewMut, kernels};
use crate::error::{Error, Result, error};
use crate::model::{GradientMemory, GradientSync, Param, Progress, Reducer, Sharding};

pub(super) struct ShardReducer {
    sharding: Arc<Sharding>,
    units: Vec<Stages>,
    /// For local gradients, if there are shards.
    unsharded: Recycler,
    slices: Recycler,
    /// For the parts of slices, if replicas share the optimizer's work.
    parts: Option<Recycler>,
}

#[derive(Default)]
struct Stages {
    local: Option<Arc<Mutex<Buffer>>>,
    partial: Option<Pending<Buffer>>,
    reduced: Option<Pending<Buffer>>,
    /// The result, once it has been waited for.
    complete: Option<Buffer>,
}

impl ShardReducer {
    pub fn new(sharding: &Arc<Sharding>) -> Self {
        Self {
            sharding: Arc::clone(sharding),
            units: sharding.units.units().iter().map(|_| Stages::default()).collect(),
            unsharded: Recycler::new(sharding),
            slices: Recycler::new(sharding),
            parts: sharding.groups.optimizer.as_ref().map(|_| Recycler::new(sharding)),
        }
    }

    /// Starts moving what a unit has, as far as `sync` allows.
    fn start(&mut self, unit: usize, sync: GradientSync, progress: &mut Progress) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        if sync != GradientSync::None
            && let Some(group) = &sharding.groups.shard
            && let Some(local) = self.seal(unit, progress)?
        {
            let (local, tag) = (Pending::ready(local), progress.next_shard_reduction());
            let len = sharding.held(self.flat_of(unit)).range.len();
            let (local, slice) = self.slices.scatter(group, (unit, tag), local, len)?;
            self.unsharded.busy.push_back(local);
            self.slices.add(group, slice, &mut self.units[unit].partial);
        }
        let (replicate, link) = (sharding.groups.replicate.as_ref(), progress.link.clone());
        if sync == GradientSync::Full
            && let Some(last) = link.as_ref().map(|link| &link.0).or(replicate)
            && let Some(mut sum) = self.take_partial(unit, progress)?
        {
            if let Some(group) = replicate {
                sum = self.sum_over_replicas(group, unit, sum, progress)?;
            }
            if let Some(link) = &link {
                sum = link.start_sum(
                    sum,
                    sharding.unit_name(unit).into(),
                    progress.tag,
                    sharding.settings.reduce_dtype,
                );
            }
            let sums = self.parts.as_mut().unwrap_or(&mut self.slices);
            sums.add(last, sum, &mut self.units[unit].reduced);
        }
        Ok(())
    }

    fn sum_over_replicas(
        &mut self,
        group: &Group,
        unit: usize,
        slice: Pending<Buffer>,
        progress: &mut Progress,
    ) -> Result<Pending<Buffer>> {
        let (tag, flat) = (progress.next_replica_reduction(), self.flat_of(unit));
        if let Some(parts) = &mut self.parts {
            let len = self.sharding.updated(flat).range.len();
            let (slice, part) = parts.scatter(group, (unit, tag), slice, len)?;
            self.slices.busy.push_back(slice);
            return Ok(part);
        }
        let name = self.sharding.unit_name(unit).to_owned();
        let dtype = self.sharding.settings.reduce_dtype;
        Ok(group.start(slice, move |channel, slice| {
            let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), slice.view_mut());
            channel.run(call.sent_as(dtype).of_unit(&name).of_model(tag))
        }))
    }

    fn start_all(&mut self, sync: GradientSync, progress: &mut Progress) -> Result<()> {
        (0..self.units.len()).rev().try_for_each(|unit| self.start(unit, sync, progress))
    }

    /// With one shard, a local gradient is its own slice.
    fn locals(&mut self) -> &mut Recycler {
        if self.sharding.groups.shard.is_some() { &mut self.unsharded } else { &mut self.slices }
    }

    fn local(&mut self, unit: usize) -> Result<&Arc<Mutex<Buffer>>> {
        let local = match self.units[unit].local.take() {
            Some(local) => local,
            None => {
                let len = self.sharding.padded_len(self.flat_of(unit));
                Arc::new(Mutex::new(self.locals().take(len)?))
            }
        };
        Ok(self.units[unit].local.insert(local))
    }

    fn take_local(&mut self, unit: usize) -> Result<Option<Buffer>> {
        let local = self.units[unit].local.take().map(Arc::try_unwrap).transpose();
        local.map(|local| local.map(Mutex::into_inner)).map_err(|lent| {
            self.units[unit].local = Some(lent);
            self.still_lent(unit)
        })
    }

    /// Takes a unit's local gradient, with zeros wherever nobody wrote.
    fn seal(&mut self, unit: usize, progress: &mut Progress) -> Result<Option<Buffer>> {
        let Some(mut local) = self.take_local(unit)? else { return Ok(None) };
        let (mut blank, len) = (0, local.len());
        for param in self.sharding.units.trainable_of(unit) {
            if progress.flags.take_written(param) {
                kernels::zero(local.view_mut().slice(blank..param.range.start)?)?;
                blank = param.range.end;
            }
        }
        // Padding is zeroed too, so it adds nothing to the gradient norm.
        kernels::zero(local.view_mut().slice(blank..len)?)?;
        Ok(Some(local))
    }

    fn take_partial(
        &mut self,
        unit: usize,
        progress: &mut Progress,
    ) -> Result<Option<Pending<Buffer>>> {
        match self.sharding.groups.shard {
            Some(_) => Ok(self.units[unit].partial.take()),
            None => Ok(self.seal(unit, progress)?.map(Pending::ready)),
        }
    }

    fn flat_of(&self, unit: usize) -> usize {
        self.sharding.units.trainable_flat(unit).expect("only trainable units have gradients")
    }

    fn still_lent(&self, unit: usize) -> Error {
        let name = self.sharding.unit_name(unit);
        error!(Invalid, "a gradient of unit {name:?} is still lent; drop it first")
    }
}

impl Reducer for ShardReducer {
    fn enter(&mut self, unit: usize, _: &mut Progress) -> Result<()> {
        self.local(unit).map(drop)
    }

    fn memory(&mut self, param: &Param) -> Result<GradientMemory> {
        let buffer = self.local(param.unit_index())?.try_lock_arc();
        Ok((buffer.ok_or_else(|| self.still_lent(param.unit_index()))?, param.range.clone()))
    }

    fn unit_ready(&mut self, unit: usize, progress: &mut Progress) -> Result<()> {
        self.start(unit, progress.sync, progress)
    }

    fn finish_backward(&mut self, progress: &mut Progress) -> Result<()> {
        self.start_all(progress.sync, progress)
    }

    fn complete(&mut self, progress: &mut Progress) -> Result<()> {
        self.start_all(GradientSync::Full, progress)?;
        for unit in 0..self.units.len() {
            // With one replica, the partial sum is the whole sum.
            let partial = self.take_partial(unit, progress)?;
            if let Some(slice) = partial.or(self.units[unit].reduced.take()) {
                self.units[unit].complete = Some(self.sharding.wait(slice)?);
            }
        }
        Ok(())
    }

    fn reduced(&mut self, unit: usize) -> Result<Option<View<'_>>> {
        Ok(self.units[unit].complete.as_ref().map(Buffer::view))
    }

    fn reduced_mut(&mut self, unit: usize) -> Result<Option<ViewMut<'_>>> {
        if self.units[unit].complete.is_none() {
            let len = self.sharding.updated(self.flat_of(unit)).range.len();
            let mut zeros = self.parts.as_mut().unwrap_or(&mut self.slices).take(len)?;
            kernels::zero(zeros.view_mut())?;
            self.units[unit].complete = Some(zeros);
        }
        Ok(self.units[unit].complete.as_mut().map(Buffer::view_mut))
    }

    fn adopt(&mut self, unit: usize) -> Result<ViewMut<'_>> {
        let sum = self.slices.take(self.sharding.updated(self.flat_of(unit)).range.len())?;
        Ok(self.units[unit].complete.insert(sum).view_mut())
    }

    fn discard(&mut self, progress: &mut Progress) -> Result<()> {
        for unit in 0..self.units.len() {
            if let Some(local) = self.take_local(unit)? {
                self.locals().pool.give_back(local);
            }
            let Stages { partial, reduced, complete, .. } = std::mem::take(&mut self.units[unit]);
            self.slices.busy.extend(partial);
            let sums = self.parts.as_mut().unwrap_or(&mut self.slices);
            sums.busy.extend(reduced);
            complete.into_iter().for_each(|sum| sums.pool.give_back(sum));
        }
        progress.clear();
        let mut recyclers =
            [&mut self.unsharded, &mut self.slices].into_iter().chain(&mut self.parts);
        recyclers.try_for_each(|recycler| recycler.reclaim(0))
    }
}
