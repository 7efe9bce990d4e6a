//! A weight as `f32`, in which these layers compute. One of a narrower type is cast to a scratch buffer.

use crate::device::{DType, Scratch, View, kernels};
use crate::error::Result;
use crate::model::{ParamId, Params};

pub(crate) enum Weight<'a> {
    Lent(View<'a>),
    Widened(Scratch),
}

impl<'a> Weight<'a> {
    pub fn of(params: &'a Params, param: ParamId) -> Result<Self> {
        Self::widened(params.get(param)?)
    }

    pub fn widened(lent: View<'a>) -> Result<Self> {
        if lent.dtype() == DType::F32 {
            return Ok(Self::Lent(lent));
        }
        let mut wide = Scratch::new(&lent.device(), DType::F32, lent.len())?;
        kernels::cast(wide.view_mut(), lent, 1.0)?;
        Ok(Self::Widened(wide))
    }

    pub fn view(&self) -> View<'_> {
        match self {
            Self::Lent(view) => *view,
            Self::Widened(wide) => wide.view(),
        }
    }
}
