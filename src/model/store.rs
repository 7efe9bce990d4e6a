//! This rank's shards of the weights, and the flat parameters that are unsharded for the moment.
//!
//! # The life of an unsharded buffer
//!
//! It comes from a pool, an all-gather fills it, and parameters are views of it. It goes back when
//! another unit is entered and it is neither lent nor wanted soon, so the last unit of forward is still
//! whole for the first of backward. A shard that is whole, and of the type that is lent, is lent itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::units::FlatKind;
use super::{Sharding, within};
use crate::comm::{Call, Kind, ModelTag, Pending};
use crate::device::{Buffer, DType, Pool, View, ViewMut, kernels};
use crate::error::Result;

/// Which unsharded buffers stay when their unit is left.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    /// Those of the units that await a backward.
    UntilBackward,
    /// With no shards, they are only the weights in a narrower type. Those of trainable parameters stay,
    /// and are cast once after each change.
    TrainableCasts,
}

/// Flat parameters are given by their index.
pub(crate) struct Store {
    sharding: Arc<Sharding>,
    shards: Vec<Arc<Buffer>>,
    unsharded: BTreeMap<usize, Unsharded>,
    /// One for each kind of flat parameter, since those can differ in size a thousandfold.
    pools: [Pool; FlatKind::ALL.len()],
    casts: Vec<Option<Cast>>,
    /// For each unit, how often its weights have been lent for writing.
    versions: Vec<u64>,
    frozen_version: u64,
}

enum Unsharded {
    /// With the shard that it is read from.
    Gathering(Pending<(Arc<Buffer>, Buffer)>),
    Present(Arc<Buffer>),
}

struct Cast {
    buffer: Arc<Buffer>,
    /// The version of the weights that it holds.
    version: Option<u64>,
}

impl Store {
    pub(super) fn new(sharding: &Arc<Sharding>, keep: Keep) -> Result<Self> {
        let (device, flats) = (sharding.mesh.device(), sharding.units.flats());
        let (mut shards, mut casts) = (Vec::new(), Vec::new());
        for (index, flat) in flats.iter().enumerate() {
            let shard = initial_shard(sharding, index)?;
            let dtype = sharding.settings.param_dtype;
            let mut cast = None;
            if (keep, flat.kind) == (Keep::TrainableCasts, FlatKind::Trainable)
                && dtype != DType::F32
            {
                let buffer = Arc::new(Buffer::zeros(device, dtype, shard.len())?);
                cast = Some(Cast { buffer, version: None });
            }
            shards.push(Arc::new(shard));
            casts.push(cast);
        }
        Ok(Self {
            sharding: Arc::clone(sharding),
            shards,
            unsharded: BTreeMap::new(),
            pools: FlatKind::ALL.map(|_| Pool::new(device)),
            casts,
            versions: vec![0; sharding.units.units().len()],
            frozen_version: 0,
        })
    }

    /// Starts unsharding a flat parameter, unless it is whole or on its way.
    pub(super) fn start_gather(&mut self, flat: usize, tag: ModelTag) -> Result<()> {
        let (described, group) = (&self.sharding.units.flats()[flat], &self.sharding.groups.shard);
        let stored = described.kind.dtype();
        let dtype = if stored == DType::F32 { self.sharding.settings.param_dtype } else { stored };
        let is_whole = group.is_none() && (dtype == stored || self.casts[flat].is_some());
        if is_whole || self.unsharded.contains_key(&flat) {
            return Ok(());
        }
        let pool = &mut self.pools[described.kind as usize];
        let mut whole = pool.take(dtype, self.sharding.padded_len(flat))?;
        let (shard, name) = (self.shard(flat), self.sharding.unit_name(described.unit).to_owned());
        let gathering = match group {
            Some(group) => {
                group.start(Pending::ready((shard, whole)), move |channel, (shard, whole)| {
                    let call = Call::new(Kind::AllGather, shard.view(), whole.view_mut());
                    channel.run(call.sent_as(dtype).of_unit(&name).of_model(tag))
                })
            }
            None => kernels::cast(whole.view_mut(), shard.view(), 1.0)
                .map(|()| Pending::ready((shard, whole)))?,
        };
        self.unsharded.insert(flat, Unsharded::Gathering(gathering));
        Ok(())
    }

    /// All of a flat parameter whose gather has been started.
    pub(super) fn lend(&mut self, flat: usize) -> Result<Arc<Buffer>> {
        if let Some(Cast { buffer, version }) = &mut self.casts[flat] {
            let unit = self.sharding.units.flats()[flat].unit;
            if *version != Some(self.versions[unit]) {
                let cast = Arc::get_mut(buffer).ok_or_else(|| self.sharding.units.lent(unit))?;
                kernels::cast(cast.view_mut(), self.shards[flat].view(), 1.0)?;
                *version = Some(self.versions[unit]);
            }
            return Ok(Arc::clone(buffer));
        }
        let buffer = match self.unsharded.remove(&flat) {
            None => return Ok(self.shard(flat)),
            Some(Unsharded::Gathering(pending)) => Arc::new(self.sharding.wait(pending)?.1),
            Some(Unsharded::Present(buffer)) => buffer,
        };
        self.unsharded.insert(flat, Unsharded::Present(Arc::clone(&buffer)));
        Ok(buffer)
    }

    /// Frees the unsharded buffers of the units that are neither lent nor `wanted`.
    pub(super) fn reshard(&mut self, wanted: impl Fn(usize) -> bool) -> Result<()> {
        let flats = self.sharding.units.flats();
        let is_free = |&flat: &usize, unsharded: &mut Unsharded| {
            !wanted(flats[flat].unit)
                && !matches!(unsharded, Unsharded::Present(buffer) if is_lent(buffer))
        };
        for (flat, unsharded) in self.unsharded.extract_if(.., is_free) {
            let buffer = match unsharded {
                Unsharded::Gathering(pending) => Some(self.sharding.wait(pending)?.1),
                Unsharded::Present(buffer) => Arc::into_inner(buffer),
            };
            if let Some(buffer) = buffer {
                self.pools[flats[flat].kind as usize].give_back(buffer);
            }
        }
        Ok(())
    }

    /// Frees every unsharded buffer, as the shards are about to change. Fails if any weights are lent.
    pub(super) fn reshard_all(&mut self) -> Result<()> {
        self.reshard(|_| false)?;
        let is_lent = |&flat: &usize| {
            is_lent(&self.shards[flat])
                || self.casts[flat].as_ref().is_some_and(|cast| is_lent(&cast.buffer))
        };
        let lent = self.unsharded.keys().next().copied().or((0..self.shards.len()).find(is_lent));
        let units = &self.sharding.units;
        lent.map_or(Ok(()), |flat| Err(units.lent(units.flats()[flat].unit)))
    }

    pub(super) fn version(&self, unit: usize) -> u64 {
        self.versions[unit]
    }

    /// A number that changes whenever frozen weights do.
    pub fn frozen_version(&self) -> u64 {
        self.frozen_version
    }

    /// The weights that this rank [holds](Sharding::held).
    pub fn shard(&self, flat: usize) -> Arc<Buffer> {
        Arc::clone(&self.shards[flat])
    }

    pub fn shard_mut(&mut self, flat: usize) -> Result<ViewMut<'_>> {
        let unit = self.sharding.units.flats()[flat].unit;
        self.versions[unit] += 1;
        self.frozen_version += u64::from(self.sharding.units.trainable_flat(unit) != Some(flat));
        let shard = Arc::get_mut(&mut self.shards[flat]);
        shard.map(Buffer::view_mut).ok_or_else(|| self.sharding.units.lent(unit))
    }

    /// The weights that this rank [updates](Sharding::updated).
    pub fn updated(&self, flat: usize) -> Result<View<'_>> {
        self.shards[flat].view().slice(self.updated_in_shard(flat))
    }

    pub fn updated_mut(&mut self, flat: usize) -> Result<ViewMut<'_>> {
        let updated = self.updated_in_shard(flat);
        self.shard_mut(flat)?.slice(updated)
    }

    /// Completes a shard with the slices that the other replicas have updated, if they share that work.
    pub(super) fn share_update(&mut self, flat: usize, tag: ModelTag) -> Result<()> {
        let sharding = Arc::clone(&self.sharding);
        let (Some(_), Some(replicate)) = (&sharding.groups.optimizer, &sharding.groups.replicate)
        else {
            return Ok(());
        };
        let name = sharding.unit_name(sharding.units.flats()[flat].unit);
        let call = Call::in_place(Kind::AllGather, self.shard_mut(flat)?);
        sharding.waits.count(|| replicate.run(call.of_unit(name).of_model(tag)))
    }

    fn updated_in_shard(&self, flat: usize) -> std::ops::Range<usize> {
        within(&self.sharding.updated(flat).range, &self.sharding.held(flat).range)
    }
}

fn is_lent(buffer: &Arc<Buffer>) -> bool {
    Arc::strong_count(buffer) > 1
}

/// With zeros for padding.
fn initial_shard(sharding: &Sharding, flat: usize) -> Result<Buffer> {
    let (units, held) = (&sharding.units, sharding.held(flat).range);
    let dtype = units.flats()[flat].kind.dtype();
    let mut shard = Buffer::zeros(sharding.mesh.device(), dtype, held.len())?;
    for param in units.params_in(flat) {
        let seed = match &units.tensor_group {
            // Nothing else would tell such parts apart.
            Some(group) if param.is_split && !param.is_placed() => {
                crate::hash::random(sharding.settings.seed, group.rank() as u64)
            }
            _ => sharding.settings.seed,
        };
        let mut values = shard.view_mut().slice(param.within(&held))?;
        let runs = || param.part().runs(param.covered_by(&held)).map(|run| run.global);
        param.init.fill(values.view_mut(), seed, param.name(), runs())?;
        let mut start = 0;
        for run in runs().take_while(|run| run.start < param.zeros.end) {
            let zeros = super::within(&param.zeros, &run);
            kernels::zero(values.view_mut().slice(start + zeros.start..start + zeros.end)?)?;
            start += run.len();
        }
    }
    Ok(shard)
}
