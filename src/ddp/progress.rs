//! How far a backward pass has come. It depends on the order of calls alone.

use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::model::{Param, Units};

pub(super) struct Progress {
    units: Arc<Units>,
    /// For each parameter, whether its gradient has been said to be ready.
    ready: Vec<bool>,
    stages: Vec<Stage>,
    /// The units that have a forward without its backward.
    waiting: usize,
    /// Whether a backward has begun for those forwards.
    descending: bool,
}

#[derive(Clone, Copy, Default)]
struct Stage {
    /// Forwards that have not had their backward.
    uses: usize,
    /// How many of its parameters are ready.
    ready: usize,
}

impl Progress {
    pub fn new(units: &Arc<Units>) -> Self {
        Self {
            units: Arc::clone(units),
            ready: vec![false; units.params().len()],
            stages: vec![Stage::default(); units.units().len()],
            waiting: 0,
            descending: false,
        }
    }

    pub fn forward(&mut self, unit: usize) {
        // Otherwise it is being recomputed, for the backward that it awaits.
        if self.stages[unit].uses == 0 || !self.descending {
            self.waiting += usize::from(self.stages[unit].uses == 0);
            self.stages[unit].uses += 1;
        }
        self.reopen(unit);
    }

    /// Lets a unit's gradients be written again, if all were ready.
    pub fn reopen(&mut self, unit: usize) {
        if self.stages[unit].ready == 0 {
            self.units.params_of(unit).for_each(|param| self.ready[param.index()] = false);
        }
    }

    pub fn descend(&mut self) {
        self.descending = self.waiting > 0;
    }

    /// `fault` completes "the gradient of x was ...".
    pub fn expect_open(&self, param: &Param, fault: &str) -> Result<()> {
        ensure!(!self.ready[param.index()], "the gradient of {:?} was {fault}", param.name());
        Ok(())
    }

    /// Returns whether that ended the last backward of its unit.
    pub fn mark_ready(&mut self, param: &Param) -> bool {
        let unit = param.unit_index();
        let stage = &mut self.stages[unit];
        self.ready[param.index()] = true;
        stage.ready += 1;
        if stage.ready < self.units.units()[unit].trainable {
            return false;
        }
        self.waiting -= usize::from(stage.uses == 1);
        self.descending &= self.waiting > 0;
        *stage = Stage { uses: stage.uses.saturating_sub(1), ready: 0 };
        let last = stage.uses == 0;
        if !last {
            self.reopen(unit);
        }
        last
    }

    pub fn expect_finished(&self) -> Result<()> {
        let unfinished = self.stages.iter().rposition(|stage| stage.uses > 0 || stage.ready > 0);
        unfinished.map_or(Ok(()), |unit| Err(self.units.unfinished(unit)))
    }

    pub fn reset(&mut self) {
        self.ready.fill(false);
        self.stages.fill(Stage::default());
        (self.waiting, self.descending) = (0, false);
    }
}
