//! The description of one parameter.

use std::ops::Range;

use super::{Init, ParamId, UnitId};
use crate::device::{DType, View};
use crate::error::{Error, Result, ensure, error};
use crate::mesh::{Placement, TensorPart};

/// The description of one parameter.
#[derive(Clone, Debug)]
pub struct Param {
    pub(super) id: ParamId,
    pub(super) unit: UnitId,
    pub(super) name: String,
    pub(super) placement: Placement,
    pub(super) part: TensorPart,
    pub(super) init: Init,
    /// The elements of the whole tensor that start as zeros, whatever `init` says.
    pub(super) zeros: Range<usize>,
    pub(super) trainable: bool,
    pub(super) dtype: DType,
    /// Whether the other ranks of the tensor-parallel group have other parts of it. After
    /// [`Units::split`](super::Units::split) that is all that is known, and the placement says `Whole`.
    pub(crate) is_split: bool,
    /// Whether this rank computes as if it were zeros, since another tensor-parallel rank adds it.
    pub(crate) is_left_out: bool,
    /// If a step without a gradient for it is an error, the likely cause of that.
    pub(super) if_unused: Option<&'static str>,
    /// The flat parameter that holds it, and its elements there. A strategy sets both.
    pub(crate) flat: usize,
    pub(crate) range: Range<usize>,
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

    /// The shape in which it is lent, row-major. For a split parameter that is the shape of this rank's part.
    pub fn shape(&self) -> &[usize] {
        self.part.shape()
    }

    /// The shape with which it was declared.
    pub fn global_shape(&self) -> &[usize] {
        self.part.global_shape()
    }

    /// How the tensor-parallel ranks hold it.
    pub fn placement(&self) -> Placement {
        self.placement
    }

    /// The part of the whole tensor that this rank computes with.
    pub fn part(&self) -> &TensorPart {
        &self.part
    }

    /// The number of elements in its [shape](Self::shape).
    pub fn len(&self) -> usize {
        self.part.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.part.is_empty()
    }

    /// Whether it has a gradient.
    pub fn is_trainable(&self) -> bool {
        self.trainable
    }

    /// The type in which it is stored: `F32`, unless it was [frozen as](super::Units::freeze_as) another.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its index among the model's parameters.
    pub(crate) fn index(&self) -> usize {
        self.id.index()
    }

    /// Its unit's index among the model's units.
    pub(crate) fn unit_index(&self) -> usize {
        self.unit.index()
    }

    /// Whether several ranks hold its parts, and it is known where those lie in the whole tensor.
    pub(crate) fn is_placed(&self) -> bool {
        self.is_split && self.placement != Placement::Whole
    }

    /// Its elements that lie in a `slice` of its flat parameter, counted from the start of the slice.
    pub(crate) fn within(&self, slice: &Range<usize>) -> Range<usize> {
        within(&self.range, slice)
    }

    /// The same elements, counted from its own start.
    pub(crate) fn covered_by(&self, slice: &Range<usize>) -> Range<usize> {
        within(slice, &self.range)
    }

    /// Fails unless `values` can be the whole tensor.
    pub(super) fn check_values(&self, values: View<'_>) -> Result<()> {
        let (name, shape, len) = (&self.name, self.global_shape(), self.part.global_len());
        ensure!(
            values.dtype() == DType::F32 && values.len() == len,
            "parameter {name:?} of shape {shape:?} needs {len} x f32, but got {values}"
        );
        Ok(())
    }

    /// The error for an `ndarray` view with another number of axes.
    pub(super) fn wrong_axes(&self) -> Error {
        let (name, shape) = (&self.name, self.shape());
        error!(Invalid, "parameter {name:?} has shape {shape:?}, not the number of axes asked for")
    }
}

/// The part of `range` that lies in `slice`, counted from the start of the slice.
pub(crate) fn within(range: &Range<usize>, slice: &Range<usize>) -> Range<usize> {
    let locate = |index: usize| index.clamp(slice.start, slice.end) - slice.start;
    locate(range.start)..locate(range.end)
}
