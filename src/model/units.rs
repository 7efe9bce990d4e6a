//! The description of a model: named parameters, grouped into units.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::{BufferId, Init, Param, ParamId, UnitId};
use crate::comm::Group;
use crate::device::{Buffer, DType, Device};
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
    buffers: Vec<NamedBuffer>,
    /// The ranks over which some parameters are split.
    pub(crate) tensor_group: Option<Group>,
    mistake: Option<Error>,
}

#[derive(Clone, Debug)]
pub(crate) struct NamedBuffer {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Init,
    /// Where it lies among all buffers.
    pub range: Range<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub name: String,
    /// Indices of the parameters, in the order in which they lie.
    pub params: Vec<usize>,
    /// The elements of all of them.
    pub len: usize,
    /// How many of them are trainable.
    pub trainable: usize,
}

impl Units {
    /// A model with nothing in it yet.
    pub fn new() -> Self {
        static MODELS: AtomicU64 = AtomicU64::new(0);
        let model = MODELS.fetch_add(1, Ordering::Relaxed);
        Self {
            model,
            units: Vec::new(),
            params: Vec::new(),
            buffers: Vec::new(),
            tensor_group: None,
            mistake: None,
        }
    }

    /// Adds an empty unit.
    pub fn add_unit(&mut self, name: impl Into<String>) -> UnitId {
        self.units.push(Unit { name: name.into(), params: Vec::new(), len: 0, trainable: 0 });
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
        self.params.push(Param {
            id,
            unit,
            name,
            shape,
            init,
            trainable: true,
            is_split: false,
            if_unused: None,
            range,
        });
        id
    }

    /// Leaves a parameter out of training. A unit that is wholly frozen has no gradient and no
    /// optimizer state, and is never reduced, so give large frozen weights units of their own.
    pub fn freeze(&mut self, param: ParamId) {
        match self.param_index(param) {
            Ok(index) => {
                let param = &mut self.params[index];
                // A parameter that could not be placed is in no unit, and its model is refused.
                if std::mem::take(&mut param.trainable) && self.mistake.is_none() {
                    self.units[param.unit.index].trainable -= 1;
                }
            }
            Err(mistake) => _ = self.mistake.get_or_insert(mistake),
        }
    }

    /// Says that a parameter is one part of a tensor, whose other parts the other members of `group` have,
    /// as in tensor parallelism. All other parameters must have the same gradients on all members.
    ///
    /// The gradient norm is then that of the whole model, and the parts start with different values. It needs
    /// [`Hsdp`](crate::Hsdp) on the mesh's other dimensions. Checkpoints refuse such a model.
    pub fn split(&mut self, param: ParamId, group: &Group) {
        let split = self.param_index(param).and_then(|index| {
            let (param, first) =
                (&mut self.params[index], self.tensor_group.get_or_insert(group.clone()));
            ensure!(
                first == group,
                "{:?} is split over {group:?}, but others are over {first:?}",
                param.name
            );
            param.is_split = group.size() > 1;
            Ok(())
        });
        self.mistake = self.mistake.take().or(split.err());
    }

    /// Fails if a parameter is split. `what` completes "... cannot take".
    pub(crate) fn expect_unsplit(&self, what: &str) -> Result<()> {
        let split = self.params.iter().find(|param| param.is_split).zip(self.tensor_group.as_ref());
        split.map_or(Ok(()), |(Param { name, .. }, group)| {
            Err(error!(
                Invalid,
                "{what} cannot take {name:?}, which tensor parallelism splits over {group:?}"
            ))
        })
    }

    /// Adds `f32` values that the model changes by itself, such as running statistics. Every rank has
    /// them whole, and at each step all take the values of the mesh's first rank.
    pub fn add_buffer(
        &mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> BufferId {
        let (name, shape) = (name.into(), shape.as_ref().to_vec());
        let start = self.buffers.last().map_or(0, |last| last.range.end);
        let end = end_of(start, &shape).unwrap_or_else(|| {
            self.mistake.get_or_insert(error!(
                Invalid,
                "buffer {name:?} of shape {shape:?} takes the buffers past 2^40 elements"
            ));
            start
        });
        self.buffers.push(NamedBuffer { name, shape, init, range: start..end });
        BufferId { model: self.model, index: self.buffers.len() - 1 }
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

    #[cfg(feature = "candle")]
    pub(crate) fn expect_gradient(&mut self, param: ParamId, if_unused: Option<&'static str>) {
        self.params[param.index].if_unused = if_unused;
    }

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

    pub(crate) fn trainable_len(&self, unit: usize) -> usize {
        self.trainable_of(unit).map(Param::size).sum()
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

    /// The places of the units that one call enters.
    pub(crate) fn indices(&self, ids: &[UnitId]) -> Result<SmallVec<[usize; 2]>> {
        let mut indices = SmallVec::new();
        for &id in ids {
            let index = self.unit_index(id)?;
            ensure!(
                !indices.contains(&index),
                "unit {:?} is listed twice in one call",
                self.units[index].name
            );
            indices.push(index);
        }
        Ok(indices)
    }

    /// Lays each unit out anew, with its frozen parameters last.
    pub(crate) fn put_trainable_first(&mut self) {
        for unit in &mut self.units {
            unit.params.sort_by_key(|&index| !self.params[index].trainable);
            let mut end = 0;
            for &index in &unit.params {
                let range = &mut self.params[index].range;
                *range = end..end + range.len();
                end = range.end;
            }
        }
    }

    /// The initial values of a `slice` of a unit, with zeros past its end.
    pub(crate) fn initial(
        &self,
        device: &Device,
        unit: usize,
        slice: Range<usize>,
        seed: u64,
    ) -> Result<Buffer> {
        let mut values = Buffer::zeros(device, DType::F32, slice.len())?;
        for param in self.params_of(unit) {
            let first = slice.start.saturating_sub(param.range.start);
            let part = self.tensor_group.as_ref().filter(|_| param.is_split).map(Group::rank);
            let seed = part.map_or(seed, |part| crate::hash::random(seed, part as u64));
            param.init.fill(
                values.view_mut().slice(param.within(&slice))?,
                seed,
                &param.name,
                first,
            )?;
        }
        Ok(values)
    }

    /// The error for changing the weights of a unit that is lent.
    pub(crate) fn lent(&self, unit: usize) -> Error {
        let name = &self.units[unit].name;
        error!(
            Invalid,
            "cannot change weights while unit {name:?} is lent; leave its closure, or drop its `Params`, first"
        )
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
        let end = end_of(unit.len, shape).ok_or_else(|| {
            error!(
                Invalid,
                "parameter {name:?} of shape {shape:?} takes unit {:?} past 2^40 elements",
                unit.name
            )
        })?;
        unit.params.push(self.params.len());
        unit.trainable += 1;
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
        for NamedBuffer { name, init, .. } in &self.buffers {
            ensure!(params.insert(name), "the name of buffer {name:?} is taken");
            ensure!(init.is_finite(), "buffer {name:?} would start as {init:?}");
        }
        Ok(())
    }
}

/// The end of a tensor that lies from `start` on, if that is within the limit.
fn end_of(start: usize, shape: &[usize]) -> Option<usize> {
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
    len.checked_add(start).filter(|&end| end <= MAX_UNIT_LEN)
}

impl Default for Units {
    fn default() -> Self {
        Self::new()
    }
}
