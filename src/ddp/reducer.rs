//! When buckets are launched.
//!
//! A *round* is one backward pass. It opens with the first gradient, and closes when every unit has
//! had its backward, when the user says so, or when a unit that has had it is entered again.

use std::sync::Arc;

use super::buckets::Buckets;
use super::layout::BucketLayout;
use super::vote::{JoinVote, Next};
use crate::comm::ModelTag;
use crate::device::{Stamp, View, ViewMut};
use crate::error::Result;
use crate::model::{GradientMemory, GradientSync, Param, Progress, Reducer};

pub(super) struct BucketReducer {
    layout: Arc<BucketLayout>,
    pub buckets: Buckets,
    pub vote: JoinVote,
    /// Whether this rank has run out of data, and follows the others.
    pub joined: bool,
    round: Option<Round>,
    /// Whether a round has been opened since `finish_backward` or `discard`.
    opened: bool,
    /// Whether the latest round was not reduced.
    held_back: bool,
}

struct Round {
    /// The tag of its all-reduces, unless it is held back.
    reduction: Option<ModelTag>,
    start: Stamp,
    /// For each unit, whether it has had its last backward.
    ended: Vec<bool>,
    /// For each bucket, how many of its units have not.
    missing: Vec<usize>,
    /// For each bucket, when none was missing any more.
    ready: Vec<Option<Stamp>>,
    /// How many of the first buckets are ready.
    in_order: usize,
}

impl BucketReducer {
    pub fn new(layout: &Arc<BucketLayout>) -> Result<Self> {
        Ok(Self {
            layout: Arc::clone(layout),
            buckets: Buckets::new(layout)?,
            vote: JoinVote::new(&layout.group)?,
            joined: false,
            round: None,
            opened: false,
            held_back: false,
        })
    }

    /// A whole round with nothing new.
    pub fn reduce_all(&mut self, progress: &mut Progress) -> Result<()> {
        self.open(GradientSync::Full, progress)?;
        self.close(progress)
    }

    fn announce(&mut self, next: Next, progress: &Progress) -> Result<()> {
        if self.joined {
            return Ok(());
        }
        self.layout.sharding.waits.count(|| self.vote.announce(next, progress.tag))
    }

    fn open(&mut self, sync: GradientSync, progress: &mut Progress) -> Result<()> {
        self.buckets.prepare_for_round(progress)?;
        let mut reduction = None;
        if sync == GradientSync::Full {
            let next =
                if progress.replica_reductions > 0 { Next::Accumulate } else { Next::Reduce };
            self.announce(next, progress)?;
            reduction = Some(progress.next_replica_reduction());
        }
        let BucketLayout { sharding, plan, .. } = &*self.layout;
        self.round = Some(Round {
            reduction,
            start: Stamp::now(sharding.mesh.device())?,
            ended: vec![false; sharding.units.units().len()],
            missing: plan.buckets().iter().map(|bucket| bucket.indices().len()).collect(),
            ready: vec![None; plan.buckets().len()],
            in_order: 0,
        });
        (self.opened, self.held_back) = (true, reduction.is_none());
        Ok(())
    }

    fn close(&mut self, progress: &mut Progress) -> Result<()> {
        self.launch(self.layout.plan.buckets().len(), progress)?;
        self.round = None;
        Ok(())
    }

    /// Launches what is left of the first `count` buckets: by their index, never by their arrival.
    fn launch(&mut self, count: usize, progress: &mut Progress) -> Result<()> {
        let Some(round @ Round { reduction: Some(tag), .. }) = &self.round else { return Ok(()) };
        for bucket in self.buckets.launched()..count {
            let now = || Stamp::now(self.layout.sharding.mesh.device());
            let ready = round.ready[bucket].clone().map_or_else(now, Ok)?;
            self.buckets.launch_next([round.start.clone(), ready], *tag, progress)?;
        }
        Ok(())
    }
}

impl Reducer for BucketReducer {
    fn enter(&mut self, unit: usize, progress: &mut Progress) -> Result<()> {
        if self.round.as_ref().is_some_and(|round| round.ended[unit]) {
            self.close(progress)?;
        }
        if self.round.is_none() { self.open(progress.sync, progress) } else { Ok(()) }
    }

    fn memory(&mut self, param: &Param) -> Result<GradientMemory> {
        self.buckets.lend(param)
    }

    fn unit_ready(&mut self, unit: usize, progress: &mut Progress) -> Result<()> {
        self.enter(unit, progress)?;
        let round = self.round.as_mut().expect("entering opens one");
        let bucket = self.layout.place_of_unit(unit).0;
        round.ended[unit] = true;
        round.missing[bucket] -= 1;
        if round.missing[bucket] == 0 {
            round.ready[bucket] = Some(Stamp::now(self.layout.sharding.mesh.device())?);
        }
        while round.missing.get(round.in_order) == Some(&0) {
            round.in_order += 1;
        }
        // A segment has ended when the first bucket that is not ready belongs to a later one.
        let planned = self.layout.plan.buckets();
        let Some(next) = planned.get(round.in_order) else { return self.close(progress) };
        self.launch(planned.partition_point(|bucket| bucket.segment() < next.segment()), progress)
    }

    /// A rank that has entered nothing takes part in the pass with zeros.
    fn finish_backward(&mut self, progress: &mut Progress) -> Result<()> {
        if !self.opened {
            self.open(progress.sync, progress)?;
        }
        self.opened = false;
        self.close(progress)
    }

    fn complete(&mut self, progress: &mut Progress) -> Result<()> {
        self.close(progress)?;
        if self.held_back {
            self.reduce_all(progress)?;
        }
        self.buckets.collect()?;
        self.announce(Next::Step, progress)
    }

    fn reduced(&mut self, unit: usize) -> Result<Option<View<'_>>> {
        self.buckets.sum_of(unit)?.map(|(bucket, range)| bucket.view().slice(range)).transpose()
    }

    fn reduced_mut(&mut self, unit: usize) -> Result<Option<ViewMut<'_>>> {
        self.buckets.sum_of(unit)?.map(|(bucket, range)| bucket.view_mut().slice(range)).transpose()
    }

    fn adopt(&mut self, unit: usize) -> Result<ViewMut<'_>> {
        self.buckets.holds_sums = true;
        Ok(self.reduced_mut(unit)?.expect("the buckets hold sums"))
    }

    fn discard(&mut self, progress: &mut Progress) -> Result<()> {
        // Other ranks may have launched more of an open round. They get zeros for the rest of it.
        progress.clear();
        self.close(progress)?;
        self.buckets.discard()?;
        (self.opened, self.held_back) = (false, false);
        Ok(())
    }
}
