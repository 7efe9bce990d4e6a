//! One try at a step: this replica's share of the batch, and the vote.

use std::collections::BTreeMap;
use std::{fmt, mem};

use serde::de::DeserializeOwned;

use super::serving::{self, Serving};
use super::{Elastic, Held};
use crate::checkpoint::State;
use crate::data::Place;
use crate::error::{Result, ensure, error};
use crate::model::{Engine, GradientSync, Tally};
use crate::quorum::protocol::{Epoch, Id};
use crate::world::store::Notice;

/// A replica that has been a member of so many steps works, and its launcher forgets its earlier failures.
const PROOF_OF_HEALTH: u64 = 2;

/// One try at a step, from [`Elastic::begin`] to [`commit`](Self::commit).
#[must_use = "the other replicas wait for its `commit`"]
pub struct Attempt<'a> {
    elastic: &'a mut Elastic,
    /// `None` while this replica catches up.
    membership: Option<Membership>,
    values: BTreeMap<String, String>,
}

pub(super) struct Membership {
    pub id: Id,
    /// This replica's place among the epoch's members.
    pub place: usize,
    pub epoch: Epoch,
}

/// What an attempt changes besides the gradients.
pub(super) struct Rewind {
    sampler: Option<Place>,
    buffers: Vec<f32>,
    epoch: Option<u64>,
}

impl Rewind {
    pub fn new(
        engine: &Engine,
        state: &mut State<'_>,
        membership: Option<&Membership>,
    ) -> Result<Self> {
        let (sampler, buffers) = (state.place_of_sampler().copied(), engine.buffers().to_vec()?);
        Ok(Self { sampler, buffers, epoch: membership.map(|it| it.epoch.number) })
    }
}

impl Elastic {
    /// Undoes the last attempt, unless that was committed.
    pub(super) fn rewind(&mut self, state: &mut State<'_>) -> Result<()> {
        let Some(Rewind { sampler, buffers, epoch }) = self.rewind.take() else { return Ok(()) };
        // The program may have dropped the attempt with no vote.
        epoch.into_iter().for_each(|epoch| self.session.vote_against(epoch, None));
        self.links.dissolve();
        self.engine.set_link(None)?;
        self.engine.zero_grad()?;
        state.place_of_sampler().zip(sampler).into_iter().for_each(|(now, before)| *now = before);
        self.engine.buffers().set(&buffers)
    }

    fn vote(&mut self, membership: &Membership, totals: &[f64]) -> Result<Option<Tally>> {
        let (step, timeout) = (self.steps.start + 1, self.ranks.world().timeout());
        let mut tally = self.engine.tally(totals)?;
        let engine = self.engine.clone();
        let is_committed = engine.sharding().waits.count_as("vote", || {
            let failure = self.links.link().and_then(|link| link.check().err());
            if !self.is_sound(membership, failure, &mut tally.totals)? {
                return Ok(false);
            }
            self.ranks.follow_first(|| {
                self.session.vote_for(membership.id, membership.epoch.number, step, timeout)
            })
        })?;
        if !is_committed {
            return Ok(None);
        }
        self.commits += 1;
        if self.commits == PROOF_OF_HEALTH && self.ranks.world().rank() == 0 {
            Notice::TookPart.mark();
        }
        let is_behind = |serving: &&Serving| !membership.epoch.members.contains(&serving.healer);
        serving::send_step(self.serving.iter().filter(is_behind), &engine, &tally)?;
        Ok(Some(tally))
    }

    fn catch_up(&mut self) -> Result<Option<Tally>> {
        let Held::Copy(healing) = &mut self.state else { return Ok(None) };
        let tally =
            self.engine.sharding().waits.count_as("heal", || healing.read_step(&self.engine))?;
        if self.ranks.any([tally.is_none()])? == [false] {
            return Ok(tally);
        }
        self.session.give_up(healing.key);
        self.state = Held::Nothing;
        Ok(None)
    }
}

impl<'a> Attempt<'a> {
    pub(super) fn new(elastic: &'a mut Elastic, membership: Option<Membership>) -> Self {
        Self { values: mem::take(&mut elastic.values), elastic, membership }
    }

    /// The number of the step, from 1.
    pub fn step(&self) -> u64 {
        self.elastic.steps.start + 1
    }

    /// The number of the run's last step.
    pub fn last_step(&self) -> u64 {
        self.elastic.steps.end
    }

    /// In the first attempt after this replica has been healed: a [value](State::value) of the state that it got.
    pub fn value<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.values.get(name).map(|text| serde_json::from_str(text)).transpose();
        value.map_err(|cause| error!(Invalid, "the run's value {name:?} has another type: {cause}"))
    }

    /// This replica's parts of `items`, which are this rank's share of the *whole* batch, the same on every replica.
    /// Take each part through forward and backward, even an empty one.
    ///
    /// At full strength there is one part. With fewer replicas there are more, and none is larger. Gradients cross to
    /// other replicas only during the last. A replica that is catching up gets no part.
    pub fn microbatches<'s, T>(
        &self,
        items: &'s [T],
    ) -> impl Iterator<Item = &'s [T]> + use<'s, T> {
        let (place, members) =
            self.membership.as_ref().map_or((0, 0), |it| (it.place, it.epoch.members.len()));
        let count = if members == 0 { 0 } else { self.elastic.replicas().div_ceil(members) };
        let sync = Restore(self.elastic.engine.clone(), self.elastic.engine.gradient_sync());
        (0..count).map(move |round| {
            let Restore(engine, usual) = &sync;
            let is_held_back = round + 1 < count && *usual == GradientSync::Full;
            engine.set_gradient_sync(if is_held_back { GradientSync::WithinShard } else { *usual });
            let [start, end] =
                [0, 1].map(|next| (place * count + round + next) * items.len() / (members * count));
            &items[start..end]
        })
    }

    /// Completes the sum of the gradients over all replicas, and votes.
    ///
    /// With `Some`, the step counts on every replica: clip, and step the optimizers, as ever. It has the sums of the
    /// `totals` of all ranks of all replicas, such as their losses. With `None`, a replica was lost: change nothing,
    /// and [`begin`](Elastic::begin) again.
    pub fn commit<const N: usize>(self, totals: [f64; N]) -> Result<Option<[f64; N]>> {
        let Self { elastic, membership, .. } = self;
        let tally = match &membership {
            Some(membership) => elastic.vote(membership, &totals)?,
            None => {
                ensure!(
                    !elastic.engine.has_pending_gradients()?,
                    "a backward has run outside of `Attempt::microbatches`"
                );
                elastic.catch_up()?
            }
        };
        let Some(tally) = tally else { return Ok(None) };
        elastic.engine.commit(&tally)?;
        (elastic.steps.start, elastic.rewind) = (elastic.steps.start + 1, None);
        let totals = tally.totals.try_into().map_err(|theirs: Vec<f64>| {
            error!(Mismatch, "this replica commits {N} totals, and the others {}", theirs.len())
        });
        totals.map(Some)
    }
}

/// Sets a model's level of synchronization back when it is dropped.
struct Restore(Engine, GradientSync);

impl Drop for Restore {
    fn drop(&mut self) {
        self.0.set_gradient_sync(self.1);
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attempt(step {})", self.step())
    }
}
