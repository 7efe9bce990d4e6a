//! What the engine needs of a strategy: memory for gradients, and their sums over the ranks.

use std::any::Any;
use std::ops::Range;

use parking_lot::{ArcMutexGuard, RawMutex};

use super::flags::GradientFlags;
use super::{GradientSync, Link, Param, Phase};
use crate::comm::ModelTag;
use crate::device::{Buffer, View, ViewMut};
use crate::error::Result;

/// A locked buffer, and the elements of one gradient in it.
pub(crate) type GradientMemory = (ArcMutexGuard<RawMutex, Buffer>, Range<usize>);

/// How far the current step has come. The engine keeps it, and lends it to the reducer.
pub(crate) struct Progress {
    pub phase: Phase,
    pub flags: GradientFlags,
    pub sync: GradientSync,
    /// For the model's collectives. Its count of reductions stays 0, since each group has its own.
    pub tag: ModelTag,
    /// The reductions within the shard group since the last step or `zero_grad`.
    pub shard_reductions: u32,
    /// Those between replicas. Replicas may differ in the other count, under `GradientSync::WithinShard`.
    pub replica_reductions: u32,
    /// The backwards through a trainable unit since the last step or `zero_grad`.
    pub backwards: u64,
    /// The other replicas of an elastic run, over which a full reduction goes on.
    pub link: Option<Link>,
}

impl Progress {
    /// Counts a reduction within the shard group, and returns its tag.
    pub fn next_shard_reduction(&mut self) -> ModelTag {
        self.shard_reductions += 1;
        ModelTag { reductions: self.shard_reductions - 1, ..self.tag }
    }

    /// Counts a reduction between replicas, and returns its tag.
    pub fn next_replica_reduction(&mut self) -> ModelTag {
        self.replica_reductions += 1;
        ModelTag { reductions: self.replica_reductions - 1, ..self.tag }
    }

    /// Forgets all gradients.
    pub fn clear(&mut self) {
        self.flags.clear();
        (self.shard_reductions, self.replica_reductions, self.backwards) = (0, 0, 0);
    }
}

/// Units are given by their index, and have something to train.
pub(crate) trait Reducer: Any + Send {
    /// A backward of the unit has begun. The unit takes part in the next reduction, whether or not this
    /// rank writes to it.
    fn enter(&mut self, unit: usize, progress: &mut Progress) -> Result<()>;

    /// Where backward writes a gradient of a unit that it has entered.
    fn memory(&mut self, param: &Param) -> Result<GradientMemory>;

    /// The unit has had as many backwards as forwards, so its reduction can start.
    fn unit_ready(&mut self, unit: usize, progress: &mut Progress) -> Result<()>;

    /// A backward pass has ended. Starts reducing the units that were entered and are not ready.
    fn finish_backward(&mut self, progress: &mut Progress) -> Result<()>;

    /// Reduces all that was held back, and waits for everything.
    fn complete(&mut self, progress: &mut Progress) -> Result<()>;

    /// After `complete`: the sum for the weights that this rank [updates](super::Sharding::updated), unless
    /// the unit took no part.
    fn reduced(&mut self, unit: usize) -> Result<Option<View<'_>>>;

    /// The same sum, to be added to. If the unit took no part, it may be zeros.
    fn reduced_mut(&mut self, unit: usize) -> Result<Option<ViewMut<'_>>>;

    /// Memory for a unit's sum that other ranks have worked out. It then counts as reduced.
    fn adopt(&mut self, unit: usize) -> Result<ViewMut<'_>>;

    /// Drops all gradients, and [clears](Progress::clear) the progress.
    fn discard(&mut self, progress: &mut Progress) -> Result<()>;
}
