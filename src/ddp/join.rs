//! What a rank does once it has run out of data, while others still have some.

use super::Ddp;
use super::reducer::BucketReducer;
use super::vote::Next;
use crate::error::{Result, ensure};
use crate::model::{Phase, Progress, Reducer};

impl Ddp {
    /// Says that this rank has run out of data, and returns once all have. All ranks call it.
    ///
    /// Until then this rank adds zeros to the others' gradients, which are still divided by the
    /// number of all ranks. For each of their steps it calls `step`, which must do what they do after
    /// backward: clip, set the learning rate, and step the optimizer. Ranks compare that as in any step, so all
    /// end with equal weights and optimizer state. Buffers come from a rank that still has data.
    pub fn join<E: From<crate::Error>>(
        &self,
        mut step: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        self.engine.with_reducer(|reducer: &mut BucketReducer, progress| {
            expect_stepped(progress, "join").map(|()| reducer.joined = true)
        })?;
        let mut follow = || {
            while self.engine.with_reducer(|reducer, progress| self.follow(reducer, progress))? {
                step()?;
                // The others are waiting for this rank in their step.
                self.engine.with_reducer(|_: &mut BucketReducer, progress| {
                    expect_stepped(progress, "go on after the closure of join")
                })?;
            }
            Ok(())
        };
        let result = follow();
        let left = self.engine.with_reducer(|reducer: &mut BucketReducer, _| {
            reducer.joined = false;
            Ok(())
        });
        result.and_then(|()| Ok(left?))
    }

    /// Takes part in the others' reductions. Returns true when they step, and false when all have joined.
    fn follow(&self, reducer: &mut BucketReducer, progress: &mut Progress) -> Result<bool> {
        loop {
            // The others do this before they vote, and a hook may communicate in it.
            reducer.buckets.collect()?;
            match self.layout.sharding.waits.count(|| reducer.vote.listen(progress.tag))? {
                Some(Next::Step) => return progress.phase.accumulate().map(|()| true),
                Some(Next::Accumulate) => reducer.reduce_all(progress)?,
                Some(Next::Reduce) => {
                    reducer.discard(progress)?;
                    reducer.reduce_all(progress)?;
                }
                None => return reducer.discard(progress).map(|()| false),
            }
        }
    }
}

/// `action` completes "cannot ...".
fn expect_stepped(progress: &Progress, action: &str) -> Result<()> {
    ensure!(
        matches!(progress.phase, Phase::Clear),
        "cannot {action} with gradients that have not been applied; step the optimizer first. Ranks \
         may have different numbers of microbatches in a step if all are under no_sync"
    );
    Ok(())
}
