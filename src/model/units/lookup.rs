//! From ids to indices among a model's units and parameters, and from indices to what is there.

use smallvec::SmallVec;

use super::{FlatKind, FlatParam, NamedBuffer, Unit, Units};
use crate::error::{Error, Result, ensure, error};
use crate::model::{BufferId, Param, ParamId, UnitId};

impl Units {
    /// Whether the ids of each are those of the other.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let size = |units: &Self| (units.model, units.units.len(), units.params.len());
        size(self) == size(other)
    }

    pub(crate) fn units(&self) -> &[Unit] {
        &self.units
    }

    pub(crate) fn unit_id(&self, index: usize) -> UnitId {
        UnitId { model: self.model, index }
    }

    pub(crate) fn params_of(&self, unit: usize) -> impl Iterator<Item = &Param> {
        self.units[unit].params.iter().map(|&index| &self.params[index])
    }

    pub(crate) fn trainable_of(&self, unit: usize) -> impl Iterator<Item = &Param> {
        self.params_of(unit).filter(|param| param.trainable)
    }

    /// Whether a unit has anything to train on this rank.
    pub(crate) fn trains(&self, unit: usize) -> bool {
        self.units[unit].trainable > 0 && self.holds(unit)
    }

    pub(crate) fn flats(&self) -> &[FlatParam] {
        &self.flats
    }

    pub(crate) fn params_in(&self, flat: usize) -> impl Iterator<Item = &Param> {
        self.flats[flat].params.iter().map(|&index| &self.params[index])
    }

    /// The flat parameter with a unit's trainable parameters, if it has any.
    pub(crate) fn trainable_flat(&self, unit: usize) -> Option<usize> {
        self.units[unit].flats.clone().find(|&flat| self.flats[flat].kind == FlatKind::Trainable)
    }

    /// Without padding.
    pub(crate) fn trainable_len(&self, unit: usize) -> usize {
        self.trainable_of(unit).map(Param::len).sum()
    }

    pub(crate) fn trainable(&self, id: ParamId) -> Result<&Param> {
        let param = self.param(id)?;
        ensure!(param.trainable, "parameter {:?} is frozen, so it has no gradient", param.name);
        Ok(param)
    }

    pub(crate) fn buffers(&self) -> &[NamedBuffer] {
        &self.buffers
    }

    pub(crate) fn buffer(&self, id: BufferId) -> Result<&NamedBuffer> {
        let buffer = self.buffers.get(id.index).filter(|_| id.model == self.model);
        buffer.ok_or_else(|| error!(Invalid, "this buffer belongs to another model"))
    }

    /// The indices of the units that one call enters.
    pub(crate) fn indices(&self, ids: &[UnitId]) -> Result<SmallVec<[usize; 2]>> {
        let mut indices = SmallVec::new();
        for &id in ids {
            let index = self.unit_index(id)?;
            ensure!(
                !indices.contains(&index),
                "unit {:?} is listed twice in one call",
                self.units[index].name
            );
            ensure!(
                self.holds(index),
                "unit {:?} is on pipeline rank {}, so rank {} of the pipeline cannot enter it",
                self.units[index].name,
                self.owner(index),
                self.pipeline_rank()
            );
            indices.push(index);
        }
        Ok(indices)
    }

    /// The error for changing the weights of a unit that is lent.
    pub(crate) fn lent(&self, unit: usize) -> Error {
        let name = &self.units[unit].name;
        error!(
            Invalid,
            "cannot change weights while unit {name:?} is lent; leave its closure, or drop its `Params`, first"
        )
    }

    pub(crate) fn unfinished(&self, unit: usize) -> Error {
        error!(
            Invalid,
            "backward has not finished: unit {:?} still awaits it; run it, or call finish_backward to \
             do without. A forward that needs no backward, or that recomputes an earlier one, is `evaluate`",
            self.units[unit].name
        )
    }

    pub(crate) fn unit_index(&self, id: UnitId) -> Result<usize> {
        ensure!(
            id.model == self.model && id.index < self.units.len(),
            "this unit belongs to another model"
        );
        Ok(id.index)
    }

    pub(super) fn param_index(&self, id: ParamId) -> Result<usize> {
        ensure!(
            id.model == self.model && id.index < self.params.len(),
            "this parameter belongs to another model"
        );
        Ok(id.index)
    }
}
