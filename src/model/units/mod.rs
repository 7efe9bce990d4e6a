//! The description of a model: named parameters, grouped into units.

mod check;
mod flat;
mod lookup;
mod split;
mod stages;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use self::flat::end_of;
pub(crate) use self::flat::{FlatKind, FlatParam, MAX_UNIT_LEN, aligned};
use super::{BufferId, Init, Param, ParamId, UnitId};
use crate::comm::Group;
use crate::device::DType;
use crate::error::{Error, Result, error};
use crate::mesh::{Placement, TensorPart};

/// A model's parameters, grouped into units. It holds no weights.
///
/// The parameters of a unit are gathered and reduced together, so make each block of the model one. Declare
/// units in the order in which forward uses them: that guides prefetching in the first step. To tie
/// a weight, use its [`ParamId`] twice. Each parameter's weights and gradient start at an address that
/// is a multiple of 16 bytes.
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
    /// Empty until a strategy has laid the parameters out.
    flats: Vec<FlatParam>,
    buffers: Vec<NamedBuffer>,
    /// The ranks over which some parameters are split.
    pub(crate) tensor_group: Option<Group>,
    /// Whether each of those ranks has only a term of the gradient of a parameter that is not split.
    has_partial_gradients: bool,
    /// The ranks over which each sequence's tokens are spread, if there are several.
    pub(crate) context_group: Option<Group>,
    /// The ranks that hold the stages of a pipeline, if there are several.
    pub(crate) pipeline_group: Option<Group>,
    mistake: Option<Error>,
}

#[derive(Clone, Debug)]
pub(crate) struct NamedBuffer {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Init,
    /// Where it lies among all buffers.
    pub range: Range<usize>,
    /// The pipeline rank that changes it.
    pub holder: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Unit {
    pub name: String,
    /// Indices of the parameters, in the order in which they were added.
    pub params: Vec<usize>,
    /// The elements of all of them, whole, to be held against the limit.
    len: usize,
    /// Indices of its flat parameters.
    pub flats: Range<usize>,
    /// How many of them are trainable.
    pub trainable: usize,
    /// The pipeline ranks that hold it, in order.
    pub holders: SmallVec<[usize; 2]>,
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
            flats: Vec::new(),
            buffers: Vec::new(),
            tensor_group: None,
            has_partial_gradients: false,
            context_group: None,
            pipeline_group: None,
            mistake: None,
        }
    }

    /// Adds an empty unit.
    pub fn add_unit(&mut self, name: impl Into<String>) -> UnitId {
        self.units.push(Unit {
            name: name.into(),
            params: Vec::new(),
            len: 0,
            flats: 0..0,
            trainable: 0,
            holders: SmallVec::new(),
        });
        UnitId { model: self.model, index: self.units.len() - 1 }
    }

    /// Adds a trainable `f32` parameter to a unit. Its name must be unique in the model.
    pub fn add_param(
        &mut self,
        unit: UnitId,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> ParamId {
        let (name, shape) = (name.into(), shape.as_ref());
        if let Err(mistake) = self.make_room(unit, &name, shape) {
            self.note_mistake(mistake);
        }
        let id = ParamId { model: self.model, index: self.params.len() };
        self.params.push(Param {
            id,
            unit,
            name,
            placement: Placement::Whole,
            part: TensorPart::whole(shape),
            init,
            zeros: 0..0,
            trainable: true,
            dtype: DType::F32,
            is_split: false,
            is_left_out: false,
            if_unused: None,
            flat: 0,
            range: 0..0,
        });
        id
    }

    /// Counts the next parameter in its unit.
    fn make_room(&mut self, unit: UnitId, name: &str, shape: &[usize]) -> Result<()> {
        let index = self
            .unit_index(unit)
            .map_err(|cause| error!(Invalid, "cannot add {name:?}: {cause}"))?;
        let unit = &mut self.units[index];
        unit.len = end_of(aligned(unit.len), shape).ok_or_else(|| {
            error!(
                Invalid,
                "parameter {name:?} of shape {shape:?} takes unit {:?} past 2^40 elements",
                unit.name
            )
        })?;
        unit.params.push(self.params.len());
        unit.trainable += 1;
        Ok(())
    }

    /// Leaves a parameter out of training. It then costs its own bytes and nothing else: it has no gradient
    /// and no optimizer state, and is never reduced.
    pub fn freeze(&mut self, param: ParamId) {
        match self.param_index(param) {
            Ok(index) => {
                let param = &mut self.params[index];
                // A parameter that found no room is in no unit, and its model is refused.
                if std::mem::take(&mut param.trainable) && self.mistake.is_none() {
                    self.units[param.unit.index].trainable -= 1;
                }
            }
            Err(mistake) => self.note_mistake(mistake),
        }
    }

    /// [Freezes](Self::freeze) a parameter, and stores it as `F32` or `BF16`. One in `BF16` is also gathered,
    /// lent and saved in that type, whatever the config's `param_dtype` is.
    pub fn freeze_as(&mut self, param: ParamId, dtype: DType) {
        self.freeze(param);
        let Ok(index) = self.param_index(param) else { return };
        self.params[index].dtype = dtype;
        if !matches!(dtype, DType::F32 | DType::BF16) {
            let name = &self.params[index].name;
            self.note_mistake(error!(
                Invalid,
                "{name:?} can be frozen as f32 or bf16, not as {dtype}"
            ));
        }
    }

    /// Has these elements of a parameter's whole tensor start as zeros.
    pub(crate) fn start_at_zero(&mut self, param: ParamId, elements: Range<usize>) {
        self.params[param.index].zeros = elements;
    }

    /// Has the strategy that is built from this description fail, unless there is an earlier mistake.
    pub(crate) fn note_mistake(&mut self, mistake: Error) {
        self.mistake.get_or_insert(mistake);
    }

    /// Adds `f32` values that the model changes by itself, such as running statistics. Every rank has
    /// them whole. At each step all take the values of the first rank that had data in that step and whose
    /// values are finite. If every such rank has a NaN, the step is refused. On a GPU that choice makes
    /// each step wait for the device.
    pub fn add_buffer(
        &mut self,
        name: impl Into<String>,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> BufferId {
        let (name, shape) = (name.into(), shape.as_ref().to_vec());
        let start = self.buffers.last().map_or(0, |last| last.range.end);
        let end = end_of(start, &shape).unwrap_or_else(|| {
            self.note_mistake(error!(
                Invalid,
                "buffer {name:?} of shape {shape:?} takes the buffers past 2^40 elements"
            ));
            start
        });
        self.buffers.push(NamedBuffer { name, shape, init, range: start..end, holder: None });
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
}

impl Default for Units {
    fn default() -> Self {
        Self::new()
    }
}
