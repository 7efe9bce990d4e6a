//! Whole weights, on loan.

use std::fmt;
use std::sync::Arc;

use ndarray::{ArrayView, Dimension};
use smallvec::SmallVec;

use super::{Param, ParamId, Units};
use crate::device::{Buffer, DType, View};
use crate::error::{Result, ensure, error};

/// The whole weights of one or several units. Dropping it lets the strategy reshard them.
/// [`DataParallel`](super::DataParallel) has an example.
#[derive(Clone)]
pub struct Params {
    units: Arc<Units>,
    /// Indices of the units.
    entered: SmallVec<[usize; 2]>,
    lent: LentFlats,
}

/// The index and the memory of each flat parameter.
type LentFlats = SmallVec<[(usize, Arc<Buffer>); 4]>;

impl Params {
    pub(crate) fn described(&self) -> &Units {
        &self.units
    }

    pub(super) fn new(units: &Arc<Units>, entered: SmallVec<[usize; 2]>, lent: LentFlats) -> Self {
        Self { units: Arc::clone(units), entered, lent }
    }

    pub(super) fn unit_names(&self) -> impl Iterator<Item = &str> {
        self.entered.iter().map(|&unit| &*self.units.units()[unit].name)
    }

    /// A parameter's description, which has the shape in which it is lent.
    pub fn param(&self, param: ParamId) -> Result<&Param> {
        self.units.param(param)
    }

    /// A parameter's elements, row-major, on the mesh's device, in the config's `param_dtype`. A parameter
    /// that is [frozen as](Units::freeze_as) `BF16` is always of that type.
    pub fn get(&self, param: ParamId) -> Result<View<'_>> {
        let param = self.units.param(param)?;
        let (_, buffer) =
            self.lent.iter().find(|(flat, _)| *flat == param.flat).ok_or_else(|| {
                let (name, unit) = (param.name(), &self.units.units()[param.unit_index()].name);
                error!(
                    Invalid,
                    "parameter {name:?} is in unit {unit:?}, but this call entered {self:?}"
                )
            })?;
        buffer.view().slice(param.range.clone())
    }

    /// An `f32` parameter on the CPU as an `ndarray` view of its own shape.
    pub fn array<D: Dimension>(&self, param: ParamId) -> Result<ArrayView<'_, f32, D>> {
        let (values, param) = (self.get(param)?, self.units.param(param)?);
        let (name, dtype) = (param.name(), values.dtype());
        ensure!(
            dtype == DType::F32,
            "{name:?} is lent as {dtype}, by the config's param_dtype or because it is frozen so; read it with `get`"
        );
        let values = values.as_slice()?;
        let array =
            ArrayView::from_shape(param.shape(), values).and_then(ArrayView::into_dimensionality);
        array.map_err(|_| param.wrong_axes())
    }
}

/// Lists the lent units.
impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.unit_names()).finish()
    }
}
