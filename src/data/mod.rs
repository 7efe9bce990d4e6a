//! Which samples each rank takes.
//!
//! A [`Sampler`] deals out indices, and leaves reading the data to you. Its *global batches* depend
//! on the seed alone, so they are the same on any mesh, and a [checkpoint](crate::checkpoint) can
//! resume them in the middle of an epoch.

mod shuffle;
mod text;

use serde::{Deserialize, Serialize};

pub(crate) use self::shuffle::sample_at;
pub use self::text::read_text;
use crate::error::{Result, ensure};
use crate::mesh::DeviceMesh;

pub(crate) const MAX_SAMPLES: usize = 1 << 48;
const MAX_BATCH: usize = 1 << 24;

/// This rank's share of each global batch. For training it never ends.
///
/// ```
/// use devicemesh::DeviceMesh;
/// use devicemesh::data::{Sampler, SamplerConfig};
///
/// let mesh = DeviceMesh::new("cpu", [1], ["dp"])?;
/// let mut sampler = Sampler::new(&mesh, 1000, 32, SamplerConfig::default().seed(7))?;
/// assert_eq!(sampler.next_batch().indices.len(), 32);
///
/// let once = Vec::from_iter(Sampler::evaluation(&mesh, 5, 3)?.map(|batch| batch.indices));
/// assert_eq!(once, [vec![0, 1, 2], vec![3, 4]]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    pub(crate) place: Place,
    batch: u64,
    tail: Tail,
    /// This rank's place among so many.
    share: [u64; 2],
}

/// What a checkpoint keeps. It counts samples, so the size of a batch may change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub samples: u64,
    /// With none, samples come in order.
    pub seed: Option<u64>,
    epoch: u64,
    /// How many of the epoch's samples have been dealt.
    pub dealt: u64,
}

/// What becomes of an epoch's last samples, if they do not fill a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tail {
    /// The next epoch's first samples fill it.
    #[default]
    Fill,
    /// They make a smaller batch.
    Short,
    /// They are left out.
    Drop,
}

/// The settings of a [`Sampler`], which must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplerConfig {
    seed: Option<u64>,
    tail: Tail,
}

impl Default for SamplerConfig {
    fn default() -> Self {
        Self { seed: Some(0), tail: Tail::Fill }
    }
}

impl SamplerConfig {
    /// Shuffles each epoch anew from this seed. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Does not shuffle.
    #[must_use]
    pub fn in_order(self) -> Self {
        Self { seed: None, ..self }
    }

    /// What becomes of an epoch's last samples.
    #[must_use]
    pub fn tail(self, tail: Tail) -> Self {
        Self { tail, ..self }
    }
}

/// One rank's share of a global batch. Shares differ by at most one sample, and may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// This rank's samples.
    pub indices: Vec<usize>,
    /// How many all ranks have together.
    pub total: usize,
    /// The epoch in which it begins, from 0.
    pub epoch: u64,
}

impl Sampler {
    /// Deals up to 2^48 `samples` to all ranks of `mesh`, in global batches of up to 2^24. Ranks that are
    /// one [data-parallel rank](DeviceMesh::data_rank) get the same samples. All of them call it, and compare their arguments.
    pub fn new(
        mesh: &DeviceMesh,
        samples: usize,
        batch: usize,
        config: SamplerConfig,
    ) -> Result<Self> {
        mesh.groups()?;
        let SamplerConfig { seed, tail } = config;
        ensure!(
            (1..=MAX_SAMPLES).contains(&samples),
            "a sampler takes from 1 to 2^48 samples, not {samples}"
        );
        ensure!(
            (1..=MAX_BATCH).contains(&batch),
            "a batch has from 1 to 2^24 samples, not {batch}"
        );
        ensure!(
            tail != Tail::Drop || batch <= samples,
            "all {samples} samples would be dropped, as they fill no batch of {batch}"
        );
        mesh.world().meet(
            &mesh.members(),
            format_args!("deal {samples} samples in batches of {batch} with {config:?}"),
            &(),
        )?;
        Ok(Self {
            place: Place { samples: samples as u64, seed, epoch: 0, dealt: 0 },
            batch: batch as u64,
            tail,
            share: <[usize; 2]>::from(mesh.data_rank()).map(|number| number as u64),
        })
    }

    /// Each sample once and in order, with no padding. All ranks get the same number of batches.
    pub fn evaluation(
        mesh: &DeviceMesh,
        samples: usize,
        batch: usize,
    ) -> Result<impl Iterator<Item = Batch> + use<>> {
        let sampler =
            Self::new(mesh, samples, batch, SamplerConfig::default().in_order().tail(Tail::Short))?;
        Ok(sampler.take(samples.div_ceil(batch)))
    }

    /// The epoch in which the next batch begins, from 0.
    pub fn epoch(&self) -> u64 {
        self.start().epoch
    }

    /// As [`Iterator::next`], which never returns `None`.
    pub fn next_batch(&mut self) -> Batch {
        let ((start, total), [rank, ranks]) = (self.advance(), self.share);
        let mine = rank * total / ranks..(rank + 1) * total / ranks;
        Batch {
            indices: mine.map(|at| start.after(at).sample() as usize).collect(),
            total: total as usize,
            epoch: start.epoch,
        }
    }

    /// The places of all of the next global batch.
    #[cfg(feature = "train")]
    pub(crate) fn next_places(&mut self) -> impl Iterator<Item = Place> + use<> {
        let (start, total) = self.advance();
        (0..total).map(move |at| start.after(at))
    }

    /// How many more batches it takes until this many epochs are done.
    pub fn batches_until(&self, epochs: u64) -> u64 {
        let Place { samples, epoch, dealt, .. } = self.start();
        let Some(later) = epochs.checked_sub(epoch).and_then(|left| left.checked_sub(1)) else {
            return 0;
        };
        let in_epoch = |samples: u64| match self.tail {
            Tail::Drop => samples / self.batch,
            _ => samples.div_ceil(self.batch),
        };
        match self.tail {
            Tail::Fill => {
                later.saturating_mul(samples).saturating_add(samples - dealt).div_ceil(self.batch)
            }
            _ => later.saturating_mul(in_epoch(samples)).saturating_add(in_epoch(samples - dealt)),
        }
    }

    /// What two replicas must agree on.
    pub(crate) fn describe(&self) -> String {
        format!("{} samples in batches of {}", self.place.samples, self.batch)
    }

    /// Passes over one global batch, and returns its start and its size.
    fn advance(&mut self) -> (Place, u64) {
        let start = self.start();
        let total = if self.tail == Tail::Short {
            self.batch.min(start.samples - start.dealt)
        } else {
            self.batch
        };
        self.place = start.after(total);
        (start, total)
    }

    fn start(&self) -> Place {
        let left = self.place.samples - self.place.dealt;
        self.place.after(if self.tail == Tail::Drop && left < self.batch { left } else { 0 })
    }
}

impl Iterator for Sampler {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        Some(self.next_batch())
    }

    /// With [`Tail::Fill`], it takes no time to pass over batches.
    fn nth(&mut self, skipped: usize) -> Option<Batch> {
        match self.batch.checked_mul(skipped as u64) {
            Some(samples @ ..0x8000_0000_0000_0000) if self.tail == Tail::Fill => {
                self.place = self.place.after(samples);
            }
            _ => (0..skipped).for_each(|_| _ = self.next_batch()),
        }
        self.next()
    }
}

impl Place {
    fn after(self, count: u64) -> Self {
        let dealt = self.dealt + count;
        Self {
            epoch: self.epoch.wrapping_add(dealt / self.samples),
            dealt: dealt % self.samples,
            ..self
        }
    }

    pub fn sample(self) -> u64 {
        self.seed.map_or(self.dealt, |seed| sample_at(self.dealt, self.samples, seed, self.epoch))
    }
}
