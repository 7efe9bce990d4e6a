//! The description of a model: named parameters, grouped into units.

use std::collections::HashSet;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Init;
use crate::error::{Error, Result, ensure, error};

/// The most elements in one unit: far above any device's memory, and far below an overflow.
const MAX_UNIT_LEN: usize = 1 << 40;

/// A model's parameters, all `f32`, grouped into units. It holds no weights.
///
/// A unit is gathered and reduced as one flat buffer, so make each block of the model one. Declare
/// units in the order in which forward uses them: that guides prefetching in the first step. To tie
/// a weight, use its [`ParamId`] twice.
///
/// Describing never fails. A mistake is reported by the strategy that is built from the description.
///
/// ```
/// use devicemesh::model::{Init, Units};
///
/// let mut units = Units::new();
/// let head = units.add_unit("head");
/// let weight = units.add_param(head, "head.weight", [5, 10], Init::Normal { std: 0.02 });
/// assert_eq!(units.find("head.weight")?, weight);
/// assert_eq!(units.param(weight)?.shape(), [5, 10]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Units {
    /// Tells this model's ids from another's. Clones share it.
    model: u64,
    units: Vec<Unit>,
    params: Vec<Param>,
    mistake: Option<Error>,
}

/// Names one unit of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnitId {
    model: u64,
    index: usize,
}

/// Names one parameter of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParamId {
    model: u64,
    index: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub name: String,
    /// Indices of the parameters, in the order in which they lie.
    pub params: Vec<usize>,
    /// The elements of all of them.
    pub len: usize,
}

/// The description of one parameter.
#[derive(Clone, Debug)]
pub struct Param {
    id: ParamId,
    unit: UnitId,
    name: String,
    shape: Vec<usize>,
    pub(crate) init: Init,
    trainable: bool,
    /// Where it lies in its unit's flat buffer.
    pub(crate) range: Range<usize>,
}

impl Units {
    /// A model with nothing in it yet.
    pub fn new() -> Self {
        static MODELS: AtomicU64 = AtomicU64::new(0);
        let model = MODELS.fetch_add(1, Ordering::Relaxed);
        Self { model, units: Vec::new(), params: Vec::new(), mistake: None }
    }

    /// Adds an empty unit.
    pub fn add_unit(&mut self, name: impl Into<String>) -> UnitId {
        self.units.push(Unit { name: name.into(), params: Vec::new(), len: 0 });
        UnitId { model: self.model, index: self.units.len() - 1 }
    }

    /// Adds a trainable parameter to a unit. Its name must be unique in the model.
    pub fn add_param(
        &mut self,
        unit: UnitId,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> ParamId {
        let (name, shape) = (name.into(), shape.as_ref().to_vec());
        let range = self.place(unit, &name, &shape).unwrap_or_else(|mistake| {
            self.mistake.get_or_insert(mistake);
            0..0
        });
        let id = ParamId { model: self.model, index: self.params.len() };
        self.params.push(Param { id, unit, name, shape, init, trainable: true, range });
        id
    }

    /// Leaves a parameter out of training. A unit that is wholly frozen has no gradient and no
    /// optimizer state, and is never reduced, so give large frozen weights units of their own.
    pub fn freeze(&mut self, param: ParamId) {
        match self.param_index(param) {
            Ok(index) => self.params[index].trainable = false,
            Err(mistake) => _ = self.mistake.get_or_insert(mistake),
        }
    }

    /// All parameters, in the order in which they were added.
    pub fn params(&self) -> &[Param] {
        &self.params
    }

    /// One parameter.
    pub fn param(&self, id: ParamId) -> Result<&Param> {
        Ok(&self.params[self.param_index(id)?])
    }

    /// The parameter with this name.
    pub fn find(&self, name: &str) -> Result<ParamId> {
        let found = self.params.iter().find(|param| param.name == name);
        found.map(Param::id).ok_or_else(|| error!(Invalid, "the model has no parameter {name:?}"))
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

    pub(crate) fn unit_index(&self, id: UnitId) -> Result<usize> {
        ensure!(
            id.model == self.model && id.index < self.units.len(),
            "this unit belongs to another model"
        );
        Ok(id.index)
    }

    fn param_index(&self, id: ParamId) -> Result<usize> {
        ensure!(
            id.model == self.model && id.index < self.params.len(),
            "this parameter belongs to another model"
        );
        Ok(id.index)
    }

    /// Makes room for the next parameter at the end of its unit.
    fn place(&mut self, unit: UnitId, name: &str, shape: &[usize]) -> Result<Range<usize>> {
        let index = self
            .unit_index(unit)
            .map_err(|cause| error!(Invalid, "cannot add {name:?}: {cause}"))?;
        let unit = &mut self.units[index];
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size));
        let end = len.and_then(|len| len.checked_add(unit.len)).filter(|&end| end <= MAX_UNIT_LEN);
        let end = end.ok_or_else(|| {
            error!(
                Invalid,
                "parameter {name:?} of shape {shape:?} takes unit {:?} past 2^40 elements",
                unit.name
            )
        })?;
        unit.params.push(self.params.len());
        Ok(std::mem::replace(&mut unit.len, end)..end)
    }

    /// Reports the first mistake in the description.
    pub(crate) fn check(&self) -> Result<()> {
        self.mistake.clone().map_or(Ok(()), Err)?;
        ensure!(!self.params.is_empty(), "the model has no parameters");
        let (mut units, mut params) = (HashSet::new(), HashSet::new());
        for Unit { name, .. } in &self.units {
            ensure!(
                !name.is_empty(),
                "a unit needs a name, by which ranks tell it from the others"
            );
            ensure!(units.insert(name), "two units are named {name:?}");
        }
        for Param { name, init, .. } in &self.params {
            ensure!(
                params.insert(name),
                "two parameters are named {name:?}; to tie a weight, use its id twice"
            );
            ensure!(init.is_finite(), "parameter {name:?} would start as {init:?}");
        }
        Ok(())
    }
}

impl Default for Units {
    fn default() -> Self {
        Self::new()
    }
}

impl Param {
    /// The id that stands for this parameter.
    pub fn id(&self) -> ParamId {
        self.id
    }

    /// The unit that it is in.
    pub fn unit(&self) -> UnitId {
        self.unit
    }

    /// Its name, which is unique in the model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its shape. Elements lie row-major.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its number of elements.
    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// Whether it has a gradient.
    pub fn is_trainable(&self) -> bool {
        self.trainable
    }

    /// Its place among the model's parameters.
    pub(crate) fn index(&self) -> usize {
        self.id.index
    }

    /// Its unit's place among the model's units.
    pub(crate) fn unit_index(&self) -> usize {
        self.unit.index
    }

    /// The part of it that lies in a `slice` of its unit, counted from the start of the slice.
    pub(crate) fn within(&self, slice: &Range<usize>) -> Range<usize> {
        let locate = |index: usize| index.clamp(slice.start, slice.end) - slice.start;
        locate(self.range.start)..locate(self.range.end)
    }

    /// The error for an `ndarray` view with another number of axes.
    pub(super) fn wrong_axes(&self) -> Error {
        error!(
            Invalid,
            "parameter {:?} has shape {:?}, not the number of axes asked for",
            self.name,
            self.shape
        )
    }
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
