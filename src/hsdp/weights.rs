//! This rank's shards, and the units that are whole for the moment.
//!
//! # The life of a whole buffer
//!
//! It comes from the pool, an all-gather fills it, and parameters are views of it. It goes back
//! when another unit is entered and it is neither lent nor wanted soon, so the last unit of forward
//! is still whole for the first of backward. With one shard in `f32` there is none: that is lent itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sharding::Sharding;
use crate::comm::{Call, Group, Kind, Pending};
use crate::device::{Buffer, DType, Pool, View, ViewMut, kernels};
use crate::error::Result;
use crate::model::{Param, within};

pub(super) struct Weights {
    sharding: Arc<Sharding>,
    shards: Vec<Arc<Buffer>>,
    wholes: BTreeMap<usize, Whole>,
    pool: Pool,
}

enum Whole {
    /// With the shard that it is read from.
    Gathering(Pending<(Arc<Buffer>, Buffer)>),
    Present(Arc<Buffer>),
}

impl Weights {
    pub fn new(sharding: &Arc<Sharding>) -> Result<Self> {
        let (device, seed) = (sharding.mesh.device(), sharding.settings.seed);
        let initialise =
            |unit| sharding.units.initial(device, unit, sharding.slice(unit), seed).map(Arc::new);
        let shards = (0..sharding.units.units().len()).map(initialise).collect::<Result<_>>()?;
        Ok(Self {
            sharding: Arc::clone(sharding),
            shards,
            wholes: BTreeMap::new(),
            pool: Pool::new(device),
        })
    }

    /// Starts making a unit whole, unless it is whole or on its way.
    pub fn start_gather(&mut self, unit: usize) -> Result<()> {
        let (group, dtype) = (&self.sharding.shard, self.sharding.settings.param_dtype);
        if self.wholes.contains_key(&unit) || (group.is_none() && dtype == DType::F32) {
            return Ok(());
        }
        let mut whole = self.pool.take(dtype, self.sharding.padded_len(unit))?;
        let (shard, name) = (self.shard(unit), self.sharding.name(unit).to_owned());
        let gathering = match group {
            Some(group) => {
                group.start(Pending::ready((shard, whole)), move |channel, (shard, whole)| {
                    channel.run(
                        Call::new(Kind::AllGather, shard.view(), whole.view_mut())
                            .sent_as(dtype)
                            .of_unit(&name),
                    )
                })
            }
            None => kernels::cast(whole.view_mut(), shard.view(), 1.0)
                .map(|()| Pending::ready((shard, whole)))?,
        };
        self.wholes.insert(unit, Whole::Gathering(gathering));
        Ok(())
    }

    /// A unit whose gather has been started.
    pub fn whole(&mut self, unit: usize) -> Result<Arc<Buffer>> {
        let buffer = match self.wholes.remove(&unit) {
            None => return Ok(self.shard(unit)),
            Some(Whole::Gathering(pending)) => Arc::new(self.sharding.wait(pending)?.1),
            Some(Whole::Present(buffer)) => buffer,
        };
        self.wholes.insert(unit, Whole::Present(Arc::clone(&buffer)));
        Ok(buffer)
    }

    /// Frees the whole units that are neither lent nor `wanted`.
    pub fn reshard(&mut self, wanted: impl Fn(usize) -> bool) -> Result<()> {
        let lent = |whole: &Whole| matches!(whole, Whole::Present(buffer) if Arc::strong_count(buffer) > 1);
        for (_, whole) in self.wholes.extract_if(.., |&unit, whole| !wanted(unit) && !lent(whole)) {
            let buffer = match whole {
                Whole::Gathering(pending) => Some(self.sharding.wait(pending)?.1),
                Whole::Present(buffer) => Arc::into_inner(buffer),
            };
            buffer.into_iter().for_each(|buffer| self.pool.give_back(buffer));
        }
        Ok(())
    }

    /// Frees every whole unit, as the shards are about to change.
    pub fn reshard_all(&mut self) -> Result<()> {
        self.reshard(|_| false)?;
        let lent_shard = self.shards.iter().position(|shard| Arc::strong_count(shard) > 1);
        self.wholes
            .keys()
            .next()
            .copied()
            .or(lent_shard)
            .map_or(Ok(()), |unit| Err(self.sharding.units.lent(unit)))
    }

    pub fn shard(&self, unit: usize) -> Arc<Buffer> {
        Arc::clone(&self.shards[unit])
    }

    pub fn shard_mut(&mut self, unit: usize) -> Result<ViewMut<'_>> {
        Arc::get_mut(&mut self.shards[unit])
            .map(Buffer::view_mut)
            .ok_or_else(|| self.sharding.units.lent(unit))
    }

    /// The part of a shard that this rank updates.
    pub fn updated_mut(&mut self, unit: usize) -> Result<ViewMut<'_>> {
        let part = within(&self.sharding.updated(unit), &self.sharding.slice(unit));
        self.shard_mut(unit)?.slice(part)
    }

    /// Completes a shard with the parts that its twins have updated.
    pub fn share_update(&mut self, unit: usize, twins: &Group) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        let call = Call::in_place(Kind::AllGather, self.shard_mut(unit)?);
        sharding.waits.count(|| twins.run(call.of_unit(sharding.name(unit))))
    }

    /// Sets a parameter to the values of the mesh's first rank.
    pub fn write(&mut self, param: &Param, values: View<'_>) -> Result<()> {
        param.check_values(values)?;
        let (name, unit) = (param.name(), param.unit_index());
        self.reshard_all()?;
        let mut whole = self.pool.take(DType::F32, param.len())?;
        kernels::copy(whole.view_mut(), values)?;
        for group in self.sharding.shard.iter().chain(&self.sharding.replicate) {
            group
                .run(Call::in_place(Kind::Broadcast { root: 0 }, whole.view_mut()).of_unit(name))?;
        }
        let slice = self.sharding.slice(unit);
        let (mine, first) =
            (param.within(&slice), slice.start.saturating_sub(param.range.start).min(param.len()));
        let part = whole.view().slice(first..first + mine.len())?;
        kernels::copy(self.shard_mut(unit)?.slice(mine)?, part)?;
        self.pool.give_back(whole);
        Ok(())
    }
}
