//! Gradients on their way from backward to the optimizer.
//!
//! # The life of a gradient
//!
//! Backward writes a unit's *local* gradient, which is whole. A reduce-scatter sums it into a
//! *partial* slice, and an all-reduce sums that into a *reduced* one. Each stage starts when the
//! one before ends, with no help from the caller's thread, and adds what earlier microbatches left
//! there. Nothing is scaled: the optimizer does that as it reads. If replicas share the optimizer's
//! work, a second reduce-scatter takes the all-reduce's place.

use std::sync::Arc;

use parking_lot::Mutex;

use super::recycler::Recycler;
use super::sharding::Sharding;
use crate::comm::{Call, Kind, Pending, ReduceOp};
use crate::device::{Buffer, kernels};
use crate::error::{Error, Result, ensure, error};
use crate::model::{Gradient, GradientSync, Param, Write};

pub(super) struct Gradients {
    sharding: Arc<Sharding>,
    units: Vec<Stages>,
    params: Vec<Marks>,
    wholes: Recycler,
    slices: Recycler,
    /// Of slices, if replicas share the optimizer's work.
    parts: Option<Recycler>,
}

#[derive(Default)]
struct Stages {
    local: Option<Arc<Mutex<Buffer>>>,
    partial: Option<Pending<Buffer>>,
    reduced: Option<Pending<Buffer>>,
    /// The result, once it has been waited for.
    complete: Option<Buffer>,
    /// Trainable parameters that are not ready in the current backward; 0 outside of one.
    awaited: usize,
}

#[derive(Clone, Copy, Default)]
struct Marks {
    /// The local gradient holds a value, not leftovers.
    written: bool,
    ready: bool,
    /// Written at some time since the last step.
    used: bool,
}

impl Gradients {
    pub fn new(sharding: &Arc<Sharding>) -> Self {
        Self {
            sharding: Arc::clone(sharding),
            units: sharding.units.units().iter().map(|_| Stages::default()).collect(),
            params: vec![Marks::default(); sharding.units.params().len()],
            wholes: Recycler::new(sharding),
            slices: Recycler::new(sharding),
            parts: sharding.updaters.as_ref().map(|_| Recycler::new(sharding)),
        }
    }

    /// Has a unit take part in the next reduction, whether or not this rank writes to it.
    pub fn enter(&mut self, unit: usize) -> Result<()> {
        if self.sharding.units.units()[unit].trainable > 0 {
            self.local(unit)?;
        }
        Ok(())
    }

    pub fn lend(&mut self, param: &Param) -> Result<Gradient> {
        let name = param.name();
        ensure!(
            !self.params[param.index()].ready,
            "the gradient of {name:?} was taken after it was marked ready"
        );
        let buffer = self.local(param.unit_index())?.try_lock_arc();
        let buffer = buffer.ok_or_else(|| self.still_lent(param.unit_index()))?;
        let marks = &mut self.params[param.index()];
        let write = if marks.written { Write::Add } else { Write::Fill };
        (marks.written, marks.used) = (true, true);
        Ok(Gradient::new(buffer, param.range.clone(), write))
    }

    /// Returns whether that was the last of its unit, whose parameters may then be written again.
    pub fn mark_ready(&mut self, param: &Param) -> Result<bool> {
        let (unit, name) = (param.unit_index(), param.name());
        ensure!(
            !self.params[param.index()].ready,
            "the gradient of {name:?} was marked ready twice"
        );
        // A rank that wrote nothing still takes part in the reduction.
        self.local(unit)?;
        self.params[param.index()].ready = true;
        let awaited = &mut self.units[unit].awaited;
        if *awaited == 0 {
            *awaited = self.sharding.units.units()[unit].trainable;
        }
        *awaited -= 1;
        let last = *awaited == 0;
        if last {
            self.end_use(unit);
        }
        Ok(last)
    }

    /// Starts moving what a unit has, as far as `sync` allows.
    pub fn start_reduction(&mut self, unit: usize, sync: GradientSync) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        if let Some(group) = sharding.shard.as_ref().filter(|_| sync != GradientSync::None)
            && let Some(local) = self.seal(unit)?
        {
            let (local, slice) = self.slices.scatter(
                group,
                unit,
                Pending::ready(local),
                sharding.slice(unit).len(),
            )?;
            self.wholes.busy.push_back(local);
            self.slices.add(group, slice, &mut self.units[unit].partial);
        }
        if let Some(group) = sharding.replicate.as_ref().filter(|_| sync == GradientSync::Full)
            && let Some(slice) = self.take_partial(unit)?
        {
            let sum = if let Some(parts) = &mut self.parts {
                let (slice, part) =
                    parts.scatter(group, unit, slice, sharding.updated(unit).len())?;
                self.slices.busy.push_back(slice);
                part
            } else {
                let (name, dtype) =
                    (sharding.name(unit).to_owned(), sharding.settings.reduce_dtype);
                group.start(slice, move |channel, slice| {
                    channel.run(
                        Call::in_place(Kind::AllReduce(ReduceOp::Sum), slice.view_mut())
                            .sent_as(dtype)
                            .of_unit(&name),
                    )
                })
            };
            self.parts.as_mut().unwrap_or(&mut self.slices).add(
                group,
                sum,
                &mut self.units[unit].reduced,
            );
        }
        Ok(())
    }

    pub fn start_all(&mut self, sync: GradientSync) -> Result<()> {
        (0..self.units.len()).rev().try_for_each(|unit| {
            self.end_use(unit);
            self.start_reduction(unit, sync)
        })
    }

    /// Reduces all that was held back, and waits for everything.
    pub fn complete(&mut self) -> Result<()> {
        self.start_all(GradientSync::Full)?;
        for unit in 0..self.units.len() {
            // With one replica, the partial sum is the whole sum.
            if let Some(slice) = self.take_partial(unit)?.or(self.units[unit].reduced.take()) {
                self.units[unit].complete = Some(self.sharding.wait(slice)?);
            }
        }
        Ok(())
    }

    /// The units that have a complete gradient, and the part of it that this rank applies.
    pub fn reduced(&mut self) -> impl Iterator<Item = (usize, &mut Buffer)> {
        self.units
            .iter_mut()
            .enumerate()
            .filter_map(|(unit, stages)| Some((unit, stages.complete.as_mut()?)))
    }

    pub fn used_here(&self, param: &Param) -> bool {
        self.params[param.index()].used
    }

    pub fn clear(&mut self) -> Result<()> {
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
        self.params.fill(Marks::default());
        [&mut self.wholes, &mut self.slices]
            .into_iter()
            .chain(&mut self.parts)
            .try_for_each(|recycler| recycler.reclaim(0))
    }

    fn end_use(&mut self, unit: usize) {
        self.units[unit].awaited = 0;
        self.sharding
            .units
            .params_of(unit)
            .for_each(|param| self.params[param.index()].ready = false);
    }

    /// With one shard, a local gradient is its own slice.
    fn locals(&mut self) -> &mut Recycler {
        if self.sharding.shard.is_some() { &mut self.wholes } else { &mut self.slices }
    }

    fn local(&mut self, unit: usize) -> Result<&Arc<Mutex<Buffer>>> {
        let local = match self.units[unit].local.take() {
            Some(local) => local,
            None => {
                let len = self.sharding.padded_len(unit);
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
    fn seal(&mut self, unit: usize) -> Result<Option<Buffer>> {
        let Some(mut local) = self.take_local(unit)? else { return Ok(None) };
        let mut blank = 0;
        for param in self.sharding.units.params_of(unit) {
            if std::mem::take(&mut self.params[param.index()].written) {
                kernels::zero(local.view_mut().slice(blank..param.range.start)?)?;
                blank = param.range.end;
            }
        }
        // Padding is zeroed too, so it adds nothing to the gradient norm.
        kernels::zero(local.view_mut().slice(blank..self.sharding.padded_len(unit))?)?;
        Ok(Some(local))
    }

    fn take_partial(&mut self, unit: usize) -> Result<Option<Pending<Buffer>>> {
        match self.sharding.shard {
            Some(_) => Ok(self.units[unit].partial.take()),
            None => Ok(self.seal(unit)?.map(Pending::ready)),
        }
    }

    fn still_lent(&self, unit: usize) -> Error {
        error!(
            Invalid,
            "a gradient of unit {:?} is still lent; drop it first",
            self.sharding.name(unit)
        )
    }
}
