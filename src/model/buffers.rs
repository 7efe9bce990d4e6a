//! A model's values that are not trained, such as running statistics. Every rank has them whole.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, iter};

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use super::{BufferId, Sharding};
use crate::comm::{Call, Group, Kind, ModelTag, ReduceOp};
use crate::device::{AsView, AsViewMut, Buffer, DType, View, ViewMut};
use crate::error::{Error, Result, error};

/// All of them in one buffer, so that one broadcast serves.
pub(crate) struct Buffers {
    sharding: Arc<Sharding>,
    all: Arc<Mutex<Buffer>>,
}

/// One of a model's buffers, to read and write. Only one can be out at a time.
pub struct LentBuffer {
    all: ArcMutexGuard<RawMutex, Buffer>,
    range: Range<usize>,
}

impl Buffers {
    pub(super) fn new(sharding: &Arc<Sharding>) -> Result<Self> {
        let (described, seed) = (sharding.units.buffers(), sharding.settings.seed);
        let len = described.last().map_or(0, |last| last.range.end);
        let mut all = Buffer::zeros(sharding.mesh.device(), DType::F32, len)?;
        for buffer in described {
            let values = all.view_mut().slice(buffer.range.clone())?;
            buffer.init.fill(values, seed, &buffer.name, iter::once(0..buffer.range.len()))?;
        }
        Ok(Self { sharding: Arc::clone(sharding), all: Arc::new(Mutex::new(all)) })
    }

    pub fn lend(&self, id: BufferId) -> Result<LentBuffer> {
        let range = self.sharding.units.buffer(id)?.range.clone();
        Ok(LentBuffer { all: self.all.try_lock_arc().ok_or_else(still_lent)?, range })
    }

    pub fn lend_all(&self) -> Result<LentBuffer> {
        let all = self.all.try_lock_arc().ok_or_else(still_lent)?;
        Ok(LentBuffer { range: 0..all.len(), all })
    }

    /// All values, on the host.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        // With none, a GPU need not be waited for.
        if self.sharding.units.buffers().is_empty() {
            Ok(Vec::new())
        } else {
            self.lend_all()?.view().to_vec()
        }
    }

    pub fn set(&self, values: &[f32]) -> Result<()> {
        if values.is_empty() { Ok(()) } else { self.lend_all()?.view_mut().copy_from(values) }
    }

    pub fn expect_none_lent(&self) -> Result<()> {
        self.all.try_lock().map(drop).ok_or_else(still_lent)
    }

    pub(super) fn share_those_of_first_rank(&self, tag: ModelTag) -> Result<()> {
        self.broadcast([0, 0], tag)
    }

    /// Gives all ranks the values of the best [candidate](Candidate), unless even those hold a NaN.
    pub(super) fn share_soundest(&self, had_data: bool, tag: ModelTag) -> Result<()> {
        let Sharding { mesh, units, groups, .. } = &*self.sharding;
        let values = self.to_vec()?;
        let first_with = |is_bad: fn(f32) -> bool| {
            let mut buffers = units.buffers().iter();
            buffers.position(|buffer| values[buffer.range.clone()].iter().copied().any(is_bad))
        };
        let mine = Candidate {
            lacked_data: !had_data,
            nan_in: first_with(f32::is_nan),
            has_infinity: first_with(f32::is_infinite).is_some(),
            place: [&groups.shard, &groups.replicate].map(|it| it.as_ref().map_or(0, Group::rank)),
        };
        let mut best = [mine.encode()];
        for group in self.sharding.mesh_groups() {
            let call = Call::in_place(Kind::AllReduce(ReduceOp::Min), best.as_mut_slice().into());
            group.run(call.of_unit("buffers").of_model(tag))?;
        }
        let (place, mut nan_in) = Candidate::decode(best[0]);
        if let Some(group) = &self.sharding.pipeline_group {
            let mut worst = [nan_in.map_or(-1, |index| index as i64)];
            let call = Call::in_place(Kind::AllReduce(ReduceOp::Max), worst.as_mut_slice().into());
            group.run(call.of_unit("buffers").of_model(tag))?;
            nan_in = usize::try_from(worst[0]).ok();
        }
        if let Some(index) = nan_in {
            return Err(error!(
                Invalid,
                "the step is refused, because every rank that had data has a NaN in its buffers, as in {:?}. No \
                 weight has changed; set that buffer anew or load a checkpoint, and call zero_grad",
                units.buffers()[index].name
            ));
        }
        if let Some(index) = mine.nan_in {
            let (rank, name) = (mesh.rank(), &units.buffers()[index].name);
            tracing::warn!(
                "buffer {name:?} holds a NaN on rank {rank}, which takes another rank's values"
            );
        }
        self.broadcast(place, tag)
    }

    /// `root` is a place in the shard group, and one in the replicate group.
    fn broadcast(&self, root: [usize; 2], tag: ModelTag) -> Result<()> {
        let (mut all, groups) = (self.lend_all()?, &self.sharding.groups);
        for (group, root) in [&groups.shard, &groups.replicate].into_iter().zip(root) {
            let Some(group) = group else { continue };
            let call = Call::in_place(Kind::Broadcast { root }, all.view_mut());
            group.run(call.of_unit("buffers").of_model(tag))?;
        }
        let Some(group) = &self.sharding.pipeline_group else { return Ok(()) };
        for run in self.sharding.units.buffers().chunk_by(|a, b| a.holder == b.holder) {
            let values = all.view_mut().slice(run[0].range.start..run[run.len() - 1].range.end)?;
            let call = Call::in_place(Kind::Broadcast { root: run[0].holder.unwrap_or(0) }, values);
            group.run(call.of_unit("buffers").of_model(tag))?;
        }
        Ok(())
    }
}

/// A rank whose buffers all could take. An infinity may be meant, as in a mask, so it only counts against it.
struct Candidate {
    lacked_data: bool,
    /// The index of the first buffer with a NaN.
    nan_in: Option<usize>,
    has_infinity: bool,
    /// In the shard group, and in the replicate group.
    place: [usize; 2],
}

impl Candidate {
    /// Enough for any rank.
    const BITS: u32 = 20;
    const MASK: i64 = (1 << Self::BITS) - 1;

    /// A number that is lowest for the best candidate, so that an all-reduce finds that one.
    fn encode(&self) -> i64 {
        let flags = [self.lacked_data, self.nan_in.is_some(), self.has_infinity];
        let grade = flags.into_iter().fold(0, |bits, flag| bits << 1 | i64::from(flag));
        let numbers = [self.place[1], self.place[0], self.nan_in.unwrap_or(0)];
        numbers.into_iter().fold(grade, |bits, it| bits << Self::BITS | (it as i64).min(Self::MASK))
    }

    /// The `place` and the `nan_in` of an encoded candidate.
    fn decode(bits: i64) -> ([usize; 2], Option<usize>) {
        let [buffer, shard, replica, flags] =
            [0, 1, 2, 3].map(|field| (bits >> (field * Self::BITS) & Self::MASK) as usize);
        ([shard, replica], (flags & 0b010 != 0).then_some(buffer))
    }
}

fn still_lent() -> Error {
    error!(Invalid, "one of the model's buffers is still lent; drop it first")
}

impl LentBuffer {
    /// The elements, row-major, on the mesh's device.
    pub fn view(&self) -> View<'_> {
        self.all.view().slice(self.range.clone()).expect("the buffer has every range")
    }

    /// The elements, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.all.view_mut().slice(self.range.clone()).expect("the buffer has every range")
    }
}

impl AsView for LentBuffer {
    fn as_view(&self) -> Result<View<'_>> {
        Ok(self.view())
    }
}

impl AsViewMut for LentBuffer {
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.view_mut())
    }
}

impl fmt::Debug for LentBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LentBuffer({})", self.view())
    }
}
