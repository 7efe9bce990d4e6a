//! Which units await a backward, and which come next. It depends on the order of calls alone, so all ranks
//! prefetch alike, and start a unit's reduction at the same point.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Units;
use crate::error::{Result, ensure};

/// What a pipeline is running. It interleaves the passes of several microbatches, so the order of calls
/// does not tell a forward from a recomputation, nor which backward is a unit's last.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PipelineTask {
    Forward,
    Backward { more_forwards: bool },
    Evaluate,
}

pub(super) struct Schedule {
    units: Arc<Units>,
    pub pipeline_task: Option<PipelineTask>,
    /// The units of the last forward pass, in order. At first, those of the description.
    order: Vec<usize>,
    /// How far into `order` the current pass has come.
    position: usize,
    /// The forwards that have not had their backward, latest last.
    stack: Vec<usize>,
    uses: Vec<Uses>,
    /// How many trainable units are in `stack`.
    waiting: usize,
    /// Whether the latest use in training was a forward.
    ascending: bool,
    descent: Option<Descent>,
    /// The number of backward passes so far.
    descents: u64,
    /// Whether `zero_grad` has come since the forwards in `stack`. Either their backward follows, as in
    /// PyTorch's usual loop, or a new forward shows that they were given up.
    after_zero_grad: bool,
}

#[derive(Clone, Copy, Default)]
struct Uses {
    /// How often the unit is in the stack.
    awaited: usize,
    /// Whether a forward ran on weights that have changed since.
    outdated: bool,
    /// The number of the last backward pass that reached it.
    descent: u64,
}

/// A backward pass that is under way. A forward within it recomputes activations, and is not counted.
/// It ends once it has reached every waiting unit, and is done with the one with which forward began.
struct Descent {
    unreached: usize,
    last_unit: usize,
    /// How many more backwards `last_unit` has in this pass.
    last_uses: usize,
}

impl Schedule {
    pub fn new(units: &Arc<Units>) -> Self {
        let count = units.units().len();
        Self {
            units: Arc::clone(units),
            pipeline_task: None,
            order: (0..count).filter(|&unit| units.holds(unit)).collect(),
            position: 0,
            stack: Vec::new(),
            uses: vec![Uses::default(); count],
            waiting: 0,
            ascending: false,
            descent: None,
            descents: 0,
            after_zero_grad: false,
        }
    }

    /// Counts a forward, unless it recomputes an earlier one.
    pub fn forward(&mut self, unit: usize) {
        if self.pipeline_task.is_some_and(|task| task != PipelineTask::Forward) {
            return;
        }
        if self.descent.is_none() && self.after_zero_grad {
            self.clear();
        }
        let awaited = &mut self.uses[unit].awaited;
        if self.descent.is_some() && *awaited > 0 {
            return;
        }
        self.waiting += usize::from(*awaited == 0 && self.units.trains(unit));
        *awaited += 1;
        self.stack.push(unit);
        self.ascending = true;
    }

    /// Counts the start of a backward through the `entered` units.
    pub fn backward(&mut self, entered: &[usize]) -> Result<()> {
        for &unit in entered {
            ensure!(
                !self.uses[unit].outdated || self.awaits_backward(unit),
                "the weights of unit {:?} have changed since its forward; run the forward again",
                self.units.units()[unit].name
            );
        }
        if std::mem::take(&mut self.ascending) {
            self.order.clone_from(&self.stack);
        }
        self.position = 0;
        if self.descent.is_none()
            && self.pipeline_task.is_none()
            && self.waiting > 0
            && let Some(&last_unit) = self.stack.iter().find(|&&unit| self.units.trains(unit))
        {
            self.descents += 1;
            // Each waiting forward pass has used each unit at least once.
            let trained = self.stack.iter().filter(|&&unit| self.units.trains(unit));
            let passes = trained.map(|&unit| self.uses[unit].awaited).min().unwrap_or(1);
            let last_uses = self.uses[last_unit].awaited / passes;
            self.descent = Some(Descent { unreached: self.waiting, last_unit, last_uses });
        }
        entered.iter().rev().for_each(|&unit| self.pop(unit));
        let has_ended = |descent: &mut Descent| {
            let is_at_end = descent.last_uses == 0 && entered.contains(&descent.last_unit);
            self.waiting == 0 || descent.unreached == 0 && is_at_end
        };
        self.descent.take_if(has_ended);
        Ok(())
    }

    fn pop(&mut self, unit: usize) {
        if !self.awaits_backward(unit) {
            return;
        }
        let latest = self.stack.iter().rposition(|&used| used == unit).expect("it is counted");
        self.stack.remove(latest);
        let uses = &mut self.uses[unit];
        uses.awaited -= 1;
        if let Some(descent) = self.descent.as_mut().filter(|_| self.units.trains(unit)) {
            let is_new = std::mem::replace(&mut uses.descent, self.descents) != self.descents;
            descent.unreached = descent.unreached.saturating_sub(usize::from(is_new));
            descent.last_uses =
                descent.last_uses.saturating_sub(usize::from(unit == descent.last_unit));
        }
        self.waiting -= usize::from(uses.awaited == 0 && self.units.trains(unit));
    }

    /// Up to `depth` other units that are expected after a forward of `entered`.
    pub fn after_forward(&mut self, entered: &[usize], depth: usize) -> SmallVec<[usize; 2]> {
        if depth == 0 {
            return SmallVec::new();
        }
        for &unit in entered {
            // A pass that has ended, or strayed, picks up wherever its unit is.
            let mut places = (self.position..self.order.len()).chain(0..self.position);
            let place = places.find(|&place| self.order[place] == unit);
            self.position = place.map_or(self.position, |place| place + 1);
        }
        others(self.order[self.position..].iter(), entered, depth)
    }

    /// Up to `depth` other units that are expected after a backward of `entered`.
    pub fn after_backward(&self, entered: &[usize], depth: usize) -> SmallVec<[usize; 2]> {
        others(self.stack.iter().rev(), entered, depth)
    }

    pub fn awaits_backward(&self, unit: usize) -> bool {
        self.uses[unit].awaited > 0
    }

    /// Whether a unit's gradient will be added to before it is reduced.
    pub fn expects_more_backwards(&self, unit: usize) -> bool {
        self.awaits_backward(unit)
            || self.pipeline_task == Some(PipelineTask::Backward { more_forwards: true })
    }

    /// Whether units stay gathered, as a stage does for all microbatches.
    pub fn keeps_all_units(&self) -> bool {
        self.pipeline_task.is_some() && self.units.pipeline_group.is_some()
    }

    /// Fails if a trainable unit has had more forwards than backwards.
    pub fn expect_finished(&self) -> Result<()> {
        match self.stack.iter().rfind(|&&unit| self.units.trains(unit)) {
            Some(&unit) if !self.after_zero_grad => Err(self.units.unfinished(unit)),
            _ => Ok(()),
        }
    }

    pub fn zero_grad(&mut self) {
        (self.after_zero_grad, self.descent) = (true, None);
    }

    /// Notes that the waiting forwards of the `changed` units can have no backward any more.
    pub fn outdate(&mut self, changed: impl Fn(usize) -> bool) {
        for unit in self.stack.extract_if(.., |unit| changed(*unit)) {
            let uses = &mut self.uses[unit];
            self.waiting -= usize::from(uses.awaited > 0 && self.units.trains(unit));
            (uses.awaited, uses.outdated) = (0, true);
        }
        self.descent = None;
    }

    /// Forgets the forwards whose backward never came.
    pub fn clear(&mut self) {
        self.stack.clear();
        self.uses.fill(Uses::default());
        (self.waiting, self.descent) = (0, None);
        (self.ascending, self.after_zero_grad) = (false, false);
    }
}

fn others<'a>(
    coming: impl Iterator<Item = &'a usize>,
    entered: &[usize],
    depth: usize,
) -> SmallVec<[usize; 2]> {
    coming.copied().filter(|unit| !entered.contains(unit)).take(depth).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Init;

    fn of_three_units() -> Schedule {
        let mut units = Units::new();
        for name in ["a", "b", "c"] {
            let unit = units.add_unit(name);
            units.add_param(unit, name, [1], Init::Constant(0.0));
        }
        Schedule::new(&Arc::new(units))
    }

    fn forward(schedule: &mut Schedule, unit: usize) -> Option<usize> {
        schedule.forward(unit);
        schedule.after_forward(&[unit], 1).first().copied()
    }

    fn backward(schedule: &mut Schedule, unit: usize) -> Option<usize> {
        schedule.backward(&[unit]).unwrap();
        schedule.after_backward(&[unit], 1).first().copied()
    }

    #[test]
    fn the_order_of_a_tied_model_is_learned_in_one_step() {
        let schedule = &mut of_three_units();
        assert_eq!([0, 1, 2, 0].map(|it| forward(schedule, it)), [Some(1), Some(2), None, Some(1)]);
        assert_eq!(
            [0, 2, 1, 0].map(|it| backward(schedule, it)),
            [Some(2), Some(1), Some(0), None]
        );
        assert_eq!([0, 1, 2, 0].map(|it| forward(schedule, it)), [Some(1), Some(2), Some(0), None]);
    }

    #[test]
    fn recomputing_a_looped_first_unit_is_not_counted() {
        for microbatches in [1, 2] {
            let schedule = &mut of_three_units();
            for unit in [0, 0, 1].repeat(microbatches) {
                forward(schedule, unit);
            }
            for _ in 0..microbatches {
                backward(schedule, 1);
                for _ in 0..2 {
                    forward(schedule, 0);
                    backward(schedule, 0);
                }
            }
            assert_eq!(schedule.expect_finished(), Ok(()));
        }
    }

    #[test]
    fn recomputing_a_tied_model_is_not_counted() {
        let schedule = &mut of_three_units();
        let _ = [0, 1, 2, 0].map(|unit| forward(schedule, unit));
        backward(schedule, 0);
        for unit in [2, 1, 0] {
            forward(schedule, unit);
            backward(schedule, unit);
        }
        assert_eq!(schedule.expect_finished(), Ok(()));
    }
}
