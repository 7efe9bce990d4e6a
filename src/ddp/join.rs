//! What a rank does once it has run out of data, while others still have some.

use super::roll::Next;
use super::{Ddp, State};
use crate::error::{Result, ensure};
use crate::model::Phase;

impl Ddp {
    /// Says that this rank has run out of data, and returns once all have. All ranks call it.
    ///
    /// Until then this rank adds zeros to the others' gradients, which are still divided by the
    /// number of all ranks. For each of their steps it calls `step`, which must do what they do after
    /// backward: clip, set the learning rate, and step the optimizer. So all end with equal weights,
    /// and with equal optimizer state.
    pub fn join<E: From<crate::Error>>(
        &self,
        mut step: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        {
            let mut state = self.state()?;
            state.expect_stepped("join")?;
            state.reducer.joined = true;
        }
        let mut follow = || {
            while self.follow_to_step()? {
                step()?;
                // The others are waiting for this rank in their step.
                self.state()?.expect_stepped("go on after the closure of join")?;
            }
            Ok(())
        };
        let result = follow();
        self.state.lock().reducer.joined = false;
        result
    }

    /// Takes part in the others' reductions. Returns true when they step, and false when all have joined.
    fn follow_to_step(&self) -> Result<bool> {
        let state = &mut *self.state()?;
        loop {
            // The others do this before they vote, and a hook may communicate in it.
            state.reducer.buckets.collect()?;
            match self.replica.waits.count(|| state.reducer.roll.listen())? {
                Some(Next::Step) => return state.common.phase.accumulate().map(|()| true),
                Some(Next::Accumulate) => state.reducer.reduce_all()?,
                Some(Next::Reduce) => {
                    state.reducer.clear().and_then(|()| state.reducer.reduce_all())?
                }
                None => return state.reducer.clear().map(|()| false),
            }
        }
    }
}

impl State {
    /// `action` completes "cannot ...".
    fn expect_stepped(&self, action: &str) -> Result<()> {
        ensure!(
            matches!(self.common.phase, Phase::Clear),
            "cannot {action} with gradients that have not been applied; step the optimizer first. Ranks \
             may have different numbers of microbatches in a step if all are under no_sync"
        );
        Ok(())
    }
}
