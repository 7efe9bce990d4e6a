//! Which ranks of a pipeline hold each unit.
//!
//! Every rank describes the whole model, so ids, statistics and checkpoints are the same on all. A rank
//! has an empty slice of each unit that it does not hold. A unit that two ranks hold is *tied*.

use super::Units;
use crate::comm::Group;
use crate::error::{Result, ensure};
use crate::model::{BufferId, UnitId};

impl Units {
    /// Has member `holder` of a pipeline's `group` hold a unit.
    pub(crate) fn hold_unit(&mut self, unit: UnitId, group: &Group, holder: usize) {
        let held = self.join_pipeline(group).and(self.unit_index(unit)).and_then(|index| {
            let unit = &mut self.units[index];
            if let Err(at) = unit.holders.binary_search(&holder) {
                unit.holders.insert(at, holder);
            }
            ensure!(
                unit.holders.len() <= 2,
                "unit {:?} is in stages of pipeline ranks {:?}, but at most two ranks can share a unit",
                unit.name,
                unit.holders
            );
            Ok(())
        });
        held.unwrap_or_else(|mistake| self.note_mistake(mistake));
    }

    /// Has all ranks of a pipeline take a buffer's values from member `holder` at each step.
    pub(crate) fn hold_buffer(&mut self, buffer: BufferId, group: &Group, holder: usize) {
        let held = self.join_pipeline(group).and(self.buffer(buffer).map(drop)).and_then(|()| {
            let buffer = &mut self.buffers[buffer.index];
            ensure!(
                *buffer.holder.get_or_insert(holder) == holder,
                "buffer {:?} is in stages of two pipeline ranks, but only one can change it",
                buffer.name
            );
            Ok(())
        });
        held.unwrap_or_else(|mistake| self.note_mistake(mistake));
    }

    fn join_pipeline(&mut self, group: &Group) -> Result<()> {
        let first = self.pipeline_group.get_or_insert_with(|| group.clone());
        ensure!(first == group, "the model has stages on both {first:?} and {group:?}");
        Ok(())
    }

    /// Whether this rank has the weights of a unit.
    pub(crate) fn holds(&self, unit: usize) -> bool {
        let holders = &self.units[unit].holders;
        let is_holder = |group: &Group| holders.is_empty() || holders.contains(&group.rank());
        self.pipeline_group.as_ref().is_none_or(is_holder)
    }

    /// The pipeline rank that speaks for a unit in the gradient norm and in checkpoints.
    pub(crate) fn owner(&self, unit: usize) -> usize {
        self.units[unit].holders.first().copied().unwrap_or(0)
    }

    /// This rank's place in the pipeline.
    pub(crate) fn pipeline_rank(&self) -> usize {
        self.pipeline_group.as_ref().map_or(0, Group::rank)
    }

    /// The other pipeline rank that holds a unit, if this rank holds it and it is tied.
    pub(crate) fn other_holder(&self, unit: usize) -> Option<usize> {
        let mut holders = self.units[unit].holders.iter().copied();
        holders.find(|&holder| holder != self.pipeline_rank()).filter(|_| self.holds(unit))
    }

    pub(super) fn check_stages(&self) -> Result<()> {
        if self.pipeline_group.is_none() {
            return Ok(());
        }
        for unit in self.units.iter().filter(|unit| !unit.params.is_empty()) {
            ensure!(
                !unit.holders.is_empty(),
                "unit {:?} is in no stage of the pipeline; call `Pipeline::assign` for it on every rank",
                unit.name
            );
        }
        for buffer in &self.buffers {
            ensure!(
                buffer.holder.is_some(),
                "buffer {:?} is in no stage of the pipeline; call `Pipeline::assign_buffer` for it on every rank",
                buffer.name
            );
        }
        self.expect_whole_tensors("a pipeline")
    }
}
