//! When buckets are launched.
//!
//! A *round* is one backward pass. It opens with the first gradient, and closes when every unit has
//! had its backward, when the user says so, or when a unit that has had it is entered again.

use std::sync::Arc;

use super::buckets::Buckets;
use super::progress::Progress;
use super::replica::Replica;
use super::roll::{Next, Roll};
use crate::device::Stamp;
use crate::error::Result;
use crate::model::{Gradient, GradientSync, Param};

pub(super) struct Reducer {
    replica: Arc<Replica>,
    pub buckets: Buckets,
    pub progress: Progress,
    pub roll: Roll,
    pub sync: GradientSync,
    /// Whether this rank has run out of data, and follows the others.
    pub joined: bool,
    round: Option<Round>,
    /// Whether a round has been opened since `finish` or `clear`.
    opened: bool,
    /// How many rounds have been reduced since `clear`.
    pub sums: usize,
    /// Whether the latest round was not reduced.
    held_back: bool,
}

struct Round {
    reduces: bool,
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

impl Reducer {
    pub fn new(replica: &Arc<Replica>) -> Result<Self> {
        Ok(Self {
            replica: Arc::clone(replica),
            buckets: Buckets::new(replica)?,
            progress: Progress::new(&replica.units),
            roll: Roll::new(&replica.group)?,
            sync: GradientSync::Full,
            joined: false,
            round: None,
            opened: false,
            sums: 0,
            held_back: false,
        })
    }

    /// Makes sure of a round in which this unit's gradients can be written.
    pub fn enter(&mut self, unit: usize) -> Result<()> {
        if self.round.as_ref().is_some_and(|round| round.ended[unit]) {
            self.close()?;
        }
        self.progress.descend();
        if self.round.is_none() { self.open(self.sync == GradientSync::Full) } else { Ok(()) }
    }

    pub fn lend(&mut self, param: &Param) -> Result<Gradient> {
        self.progress.expect_open(param, "taken after it was marked ready")?;
        self.enter(param.unit_index())?;
        self.buckets.lend(param)
    }

    pub fn mark_ready(&mut self, param: &Param) -> Result<()> {
        self.progress.expect_open(param, "marked ready twice")?;
        self.enter(param.unit_index())?;
        let (true, Some(round)) = (self.progress.mark_ready(param), &mut self.round) else {
            return Ok(());
        };
        let bucket = self.replica.place_of(param).0;
        round.ended[param.unit_index()] = true;
        round.missing[bucket] -= 1;
        if round.missing[bucket] == 0 {
            round.ready[bucket] = Some(Stamp::now(self.replica.mesh.device())?);
        }
        while round.missing.get(round.in_order) == Some(&0) {
            round.in_order += 1;
        }
        // A segment has ended when the first bucket that is not ready belongs to a later one.
        let planned = self.replica.plan.buckets();
        match planned.get(round.in_order) {
            Some(next) => {
                self.launch(planned.partition_point(|bucket| bucket.segment() < next.segment()))
            }
            None => self.close(),
        }
    }

    /// Ends a backward pass. A rank that has entered nothing takes part in it with zeros.
    pub fn finish(&mut self) -> Result<()> {
        if !self.opened {
            self.open(self.sync == GradientSync::Full)?;
        }
        self.close()?;
        self.progress.reset();
        self.opened = false;
        Ok(())
    }

    /// Reduces all that was held back, and waits for everything.
    pub fn complete(&mut self) -> Result<()> {
        self.close()?;
        if self.held_back {
            self.reduce_all()?;
        }
        self.buckets.collect()?;
        self.announce(Next::Step)
    }

    /// A whole round with nothing new.
    pub fn reduce_all(&mut self) -> Result<()> {
        self.open(true).and_then(|()| self.close())
    }

    pub fn clear(&mut self) -> Result<()> {
        // Other ranks may have launched more of an open round. They get zeros for the rest of it.
        self.buckets.forget();
        self.close()?;
        self.buckets.collect()?;
        self.buckets.forget();
        self.progress.reset();
        (self.opened, self.sums, self.held_back) = (false, 0, false);
        Ok(())
    }

    fn announce(&mut self, next: Next) -> Result<()> {
        if self.joined { Ok(()) } else { self.replica.waits.count(|| self.roll.announce(next)) }
    }

    fn open(&mut self, reduces: bool) -> Result<()> {
        self.buckets.collect()?;
        if reduces {
            self.announce(if self.sums > 0 { Next::Accumulate } else { Next::Reduce })?;
        }
        let Replica { mesh, units, plan, .. } = &*self.replica;
        self.round = Some(Round {
            reduces,
            start: Stamp::now(mesh.device())?,
            ended: vec![false; units.units().len()],
            missing: plan.buckets().iter().map(|bucket| bucket.indices().len()).collect(),
            ready: vec![None; plan.buckets().len()],
            in_order: 0,
        });
        (self.opened, self.held_back) = (true, !reduces);
        self.sums += usize::from(reduces);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        self.launch(self.replica.plan.buckets().len())?;
        self.round = None;
        Ok(())
    }

    /// Launches what is left of the first `count` buckets: by their index, never by their arrival.
    fn launch(&mut self, count: usize) -> Result<()> {
        let Some(round) = self.round.as_ref().filter(|round| round.reduces) else { return Ok(()) };
        for bucket in self.buckets.launched()..count {
            let ready = round.ready[bucket]
                .clone()
                .map_or_else(|| Stamp::now(self.replica.mesh.device()), Ok)?;
            self.buckets.launch_next(&round.start, ready)?;
        }
        Ok(())
    }
}
