//! A rank's share of each batch, read ahead of the step.

use std::sync::mpsc::{Receiver, sync_channel};
use std::{fmt, thread};

use super::{Dataset, balance};
use crate::DeviceMesh;
use crate::data::{MAX_SAMPLES, Place, Sampler, SamplerConfig, Tail, sample_at};
use crate::error::{Error, Result, error};
use crate::hash::random;
use crate::train::Sample;

/// The shares that wait for their step, beside the one that is being read.
const AHEAD: usize = 1;

/// Each comes with the sampler after its batch.
type Shares = Receiver<(Result<Share>, Sampler)>;

/// Deals a [`Dataset`] out in batches that are the same on any mesh, with about equally many tokens for each rank.
/// A thread reads the next ones meanwhile.
pub struct Loader {
    dealer: Dealer,
    /// At the next batch that will be returned, however far the thread has come.
    sampler: Sampler,
    /// The thread's shares, and the place at which the next one starts.
    ahead: Option<(Place, Shares)>,
}

/// A rank's part of one batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share {
    /// All ranks have equally many, and at least one. Any of them may be empty.
    pub microbatches: Vec<Vec<Sample>>,
    /// Whether any rank has a trained token. If not, there is no step to take.
    pub has_trained_tokens: bool,
    /// The epoch in which the batch begins, from 0. Files that are mixed by weight have no epochs.
    pub epoch: u64,
}

#[derive(Clone)]
struct Dealer {
    dataset: Dataset,
    rank: usize,
    ranks: usize,
    microbatches: usize,
    /// For each file of a mix, what earlier weights have added to the samples that it has given, modulo 2^64.
    head_starts: Vec<u64>,
}

impl Loader {
    /// Batches of `batch` samples over all ranks of `mesh`. All of them call it, and compare their arguments.
    /// Ranks that are one [data-parallel rank](DeviceMesh::data_rank) get the same share.
    pub fn new(
        mesh: &DeviceMesh,
        dataset: &Dataset,
        batch: usize,
        order: SamplerConfig,
    ) -> Result<Self> {
        // The sampler of a mix only counts places in an endless stream.
        let samples = if dataset.mix.is_some() { MAX_SAMPLES } else { dataset.samples() };
        let sampler = Sampler::new(mesh, samples, batch, order)?;
        let (rank, ranks) = mesh.data_rank();
        let dealer = Dealer {
            dataset: dataset.clone(),
            rank,
            ranks,
            microbatches: 1,
            head_starts: Vec::new(),
        };
        Ok(Self { dealer, sampler, ahead: None })
    }

    /// As [`new`](Self::new), with the samples in order. So [an epoch](Self::batches_until) has each sample once.
    pub fn for_evaluation(mesh: &DeviceMesh, dataset: &Dataset, batch: usize) -> Result<Self> {
        let mut unmixed = dataset.clone();
        unmixed.mix = None;
        Self::new(mesh, &unmixed, batch, SamplerConfig::default().in_order().tail(Tail::Short))
    }

    /// Splits each share into up to so many parts, of about equal work. All ranks pass the same number.
    #[must_use]
    pub fn microbatches(self, count: usize) -> Self {
        Self { dealer: Dealer { microbatches: count, ..self.dealer }, ahead: None, ..self }
    }

    /// What a [checkpoint](crate::checkpoint::State::sampler) saves and restores.
    pub fn sampler(&mut self) -> &mut Sampler {
        &mut self.sampler
    }

    /// How many samples each file has given, if the files are mixed by weight. A checkpoint that keeps this can be
    /// [resumed](Self::resume_mix) with other weights.
    pub fn drawn(&self) -> Option<Vec<u64>> {
        let counts = self.dealer.dataset.mix.as_ref()?.counts(self.sampler.place.dealt);
        Some(
            counts
                .into_iter()
                .enumerate()
                .map(|(file, count)| self.dealer.drawn(file, count))
                .collect(),
        )
    }

    /// Has each file of a mix go on after so many samples. Call it after the sampler has been restored.
    pub fn resume_mix(&mut self, drawn: &[u64]) -> Result<()> {
        let counts =
            self.dealer.dataset.mix.as_ref().map(|mix| mix.counts(self.sampler.place.dealt));
        let counts = counts.filter(|counts| counts.len() == drawn.len());
        let counts = counts
            .ok_or_else(|| error!(Invalid, "this loader does not mix {} files", drawn.len()))?;
        self.dealer.head_starts =
            drawn.iter().zip(counts).map(|(drawn, count)| drawn.wrapping_sub(count)).collect();
        self.ahead = None;
        Ok(())
    }

    /// How many more batches it takes until this many epochs are done.
    pub fn batches_until(&self, epochs: u64) -> u64 {
        self.sampler.batches_until(epochs)
    }

    /// This rank's share of the next batch.
    pub fn next_share(&mut self) -> Result<Share> {
        let shares = match self.ahead.take() {
            Some((place, shares)) if place == self.sampler.place => shares,
            _ => self.read_ahead()?,
        };
        let (share, sampler) =
            shares.recv().map_err(|_| error!(Other, "the thread that reads data has ended"))?;
        let share = share?;
        (self.ahead, self.sampler) = (Some((sampler.place, shares)), sampler);
        Ok(share)
    }

    /// The thread ends once the receiver is dropped.
    fn read_ahead(&self) -> Result<Shares> {
        let (dealer, mut sampler) = (self.dealer.clone(), self.sampler.clone());
        let (sender, shares) = sync_channel(AHEAD);
        let read =
            move || while sender.send((dealer.deal(&mut sampler), sampler.clone())).is_ok() {};
        let started = thread::Builder::new().name("devicemesh-data".into()).spawn(read);
        started.map(|_| shares).map_err(|cause| Error::system("start a thread to read data", cause))
    }
}

impl Dealer {
    fn deal(&self, sampler: &mut Sampler) -> Result<Share> {
        let (epoch, places) = (sampler.epoch(), sampler.next_places());
        let indices = Vec::from_iter(places.map(|place| self.index_at(place)));
        let work =
            indices.iter().map(|&index| self.dataset.work(index)).collect::<Result<Vec<_>>>()?;
        let count = self.microbatches.min(indices.len().div_ceil(self.ranks)).max(1);
        let mut microbatches = vec![Vec::new(); count];
        for (&index, bin) in indices.iter().zip(balance::bins_of(&work, count * self.ranks)) {
            if bin % self.ranks == self.rank {
                microbatches[bin / self.ranks].push(self.dataset.sample(index)?);
            }
        }
        Ok(Share { microbatches, has_trained_tokens: work.iter().any(|&work| work > 0), epoch })
    }

    /// What a file has given, if today's weights account for this `count`.
    fn drawn(&self, file: usize, count: u64) -> u64 {
        count.wrapping_add(self.head_starts.get(file).copied().unwrap_or(0))
    }

    fn index_at(&self, place: Place) -> usize {
        let Some(mix) = &self.dataset.mix else { return place.sample() as usize };
        let (source, drawn) = mix.source_at(place.dealt);
        let (samples, drawn) = (self.dataset.samples_of(source), self.drawn(source, drawn));
        let (epoch, dealt) = (drawn / samples.len() as u64, drawn % samples.len() as u64);
        let shuffled =
            |seed| sample_at(dealt, samples.len() as u64, random(seed, source as u64), epoch);
        samples.start + place.seed.map_or(dealt, shuffled) as usize
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Loader({:?}, {:?})", self.dealer.dataset, self.sampler)
    }
}
