//! What stands for the parts of a model.

use std::slice;

/// Names one unit of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitId {
    pub(super) model: u64,
    pub(super) index: usize,
}

/// Names one parameter of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParamId {
    pub(super) model: u64,
    pub(super) index: usize,
}

/// Names one buffer of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId {
    pub(super) model: u64,
    pub(super) index: usize,
}

impl ParamId {
    pub(crate) fn index(self) -> usize {
        self.index
    }
}

impl UnitId {
    pub(crate) fn index(self) -> usize {
        self.index
    }
}

/// Lets one unit stand where several may.
impl AsRef<[UnitId]> for UnitId {
    fn as_ref(&self) -> &[UnitId] {
        slice::from_ref(self)
    }
}
