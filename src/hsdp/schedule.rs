//! Which units come next. It depends on the order of calls alone, so all ranks prefetch alike.

use smallvec::SmallVec;

use crate::model::Pass;

pub(super) struct Schedule {
    /// The units of the last forward pass, in order. At first, those of the description.
    order: Vec<usize>,
    /// How far into `order` the current pass has come.
    position: usize,
    /// Forward uses that have not had their backward, latest last.
    stack: Vec<usize>,
    /// How often each unit is in `stack`.
    uses: Vec<usize>,
    /// Whether the latest use in training was a forward.
    ascending: bool,
}

impl Schedule {
    pub fn new(units: usize) -> Self {
        let order = Vec::from_iter(0..units);
        Self { order, position: 0, stack: Vec::new(), uses: vec![0; units], ascending: false }
    }

    /// Notes a use of `entered`, and returns up to `depth` other units that are expected next.
    pub fn enter(&mut self, entered: &[usize], pass: Pass, depth: usize) -> SmallVec<[usize; 2]> {
        let is_other = |unit: &usize| !entered.contains(unit);
        if pass == Pass::Backward {
            if std::mem::take(&mut self.ascending) {
                self.order.clone_from(&self.stack);
            }
            self.position = 0;
            for &unit in entered {
                if let Some(latest) = self.stack.iter().rposition(|&used| used == unit) {
                    self.stack.remove(latest);
                    self.uses[unit] -= 1;
                }
            }
            return self.stack.iter().rev().copied().filter(is_other).take(depth).collect();
        }

        for &unit in entered {
            // A pass that has ended, or strayed, picks up wherever its unit is.
            let mut places = (self.position..self.order.len()).chain(0..self.position);
            self.position = places
                .find(|&place| self.order[place] == unit)
                .map_or(self.position, |place| place + 1);
            if pass == Pass::Forward {
                self.stack.push(unit);
                self.uses[unit] += 1;
                self.ascending = true;
            }
        }
        self.order[self.position..].iter().copied().filter(is_other).take(depth).collect()
    }

    pub fn awaits_backward(&self, unit: usize) -> bool {
        self.uses[unit] > 0
    }

    /// The units whose backward has not come, the first that is due first.
    pub fn awaiting(&self) -> impl Iterator<Item = usize> {
        self.stack.iter().rev().copied()
    }

    /// Forgets forwards whose backward never came.
    pub fn end_pass(&mut self) {
        self.stack.drain(..).for_each(|unit| self.uses[unit] = 0);
        self.ascending = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_a_tied_model_is_learned_in_one_step() {
        let mut schedule = Schedule::new(3);
        let mut run = |units: [usize; 4], pass| {
            units.map(|unit| schedule.enter(&[unit], pass, 1).first().copied())
        };
        assert_eq!(run([0, 1, 2, 0], Pass::Forward), [Some(1), Some(2), None, Some(1)]);
        assert_eq!(run([0, 2, 1, 0], Pass::Backward), [Some(2), Some(1), Some(0), None]);
        assert_eq!(run([0, 1, 2, 0], Pass::Forward), [Some(1), Some(2), Some(0), None]);
        assert_eq!(run([0, 1, 2, 0], Pass::Evaluate), [Some(1), Some(2), Some(0), None]);
    }
}
