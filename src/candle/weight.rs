//! How a layer reaches a parameter's values and its gradient.
//!
//! A candle tensor owns its memory, so a stock module gets a copy of each weight, with a hook that adds
//! the copy's gradient to the parameter's. A clone of that copy stays valid, but no step updates it.
//!
//! Our own layers get a [`ParamRef`] instead, and read the weight in the strategy's memory on each use.
//! Once the block has run, that memory is no longer lent, and using the layer is an error.

use std::sync::Arc;

use candle_core::{Result, Shape, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use super::blueprint::Source;
use super::node::{node, storage_of};
use super::scope::Scope;
use super::trainer::Gradients;
use super::{backward, bridge};
use crate::device::{DType, View, ViewMut, kernels};
use crate::model::{ParamId, Write};

/// The matrix of one of our layers.
#[derive(Clone)]
pub(super) enum Weight {
    /// From a trainer's builder.
    Lent(ParamRef),
    /// From any other builder.
    Owned(Tensor),
}

impl Weight {
    pub fn of(builder: &VarBuilder<'_>, shape: (usize, usize), init: Init) -> Result<Self> {
        let shape = Shape::from(shape);
        if let Some((scope, name)) = Scope::behind(builder, "weight")
            && let Source::Param(param) = scope.source_of(&name, &shape)?
        {
            return ParamRef::new(scope, param).map(Self::Lent);
        }
        builder.get_with_hints(shape, "weight", init).map(Self::Owned)
    }
}

/// A parameter, as one invocation of a block sees it.
#[derive(Clone)]
pub(super) struct ParamRef {
    pub scope: Arc<Scope>,
    pub param: ParamId,
    /// That of this rank's part.
    pub shape: Shape,
}

impl ParamRef {
    pub fn new(scope: Arc<Scope>, param: ParamId) -> Result<Self> {
        let shape = scope.trainer.model().units().param(param)?.shape().into();
        Ok(Self { scope, param, shape })
    }

    /// Fails if other ranks have parts of it. `user` completes "... cannot take".
    pub fn expect_whole(&self, user: &str) -> Result<()> {
        let param = self.scope.trainer.model().units().param(self.param)?;
        if param.is_split {
            bail!(
                "{user} cannot take {:?}, which is split over ranks; leave that weight whole",
                param.name()
            );
        }
        Ok(())
    }

    /// Zeros in place of a bias that another rank adds. They have its history, so that all ranks run the same backwards.
    pub fn zeros_in_its_place(self) -> Result<Tensor> {
        let trainer = &self.scope.trainer;
        let zeros = Tensor::zeros(&self.shape, trainer.dtype(), trainer.device())?;
        let Some(anchor) = self.register_use()? else { return Ok(zeros) };
        node([anchor; 2], storage_of(&zeros)?, zeros.dims(), |_, _| Ok(None))
    }

    pub fn read<T>(&self, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        self.scope.read(self.param, read)
    }

    /// The type in which the strategy lends this parameter. A frozen one's may be narrower than the trainer's.
    pub fn lent_dtype(&self) -> Result<DType> {
        self.read(|values| Ok(values.dtype()))
    }

    /// A copy with no history, in `f32` or `bf16`.
    pub fn copy_as(&self, dtype: DType) -> Result<Tensor> {
        Ok(bridge::tensor(self.storage_as(dtype)?, self.shape.dims()))
    }

    /// A copy in the trainer's type, for a stock module. Its gradient is added to the parameter's.
    pub fn copy_with_hook(self) -> Result<Tensor> {
        let dtype = self.scope.trainer.engine().param_dtype();
        if self.shape.rank() > 1 {
            self.scope.note_copied_matrix(self.lent_dtype()?.size() < dtype.size());
        }
        let Some(anchor) = self.register_use()?.cloned() else { return self.copy_as(dtype) };
        let (storage, shape) = (self.storage_as(dtype)?, self.shape.clone());
        node([&anchor; 2], storage, shape.dims(), move |_, gradient| {
            self.add_gradient(gradient).map(|()| None)
        })
    }

    /// Counts one more node that will [write to the gradient](Self::write_gradient), and returns the anchor
    /// for that node. Returns `None` if this parameter gets no gradient.
    pub fn register_use(&self) -> Result<Option<&Tensor>> {
        let trainer = &self.scope.trainer;
        let is_trainable = trainer.model().units().param(self.param)?.is_trainable();
        if !is_trainable || trainer.gradients != Gradients::All {
            return Ok(None);
        }
        self.scope.expect_write(self.param);
        Ok(Some(trainer.anchor()))
    }

    /// Lends the parameter's gradient to `write`, which must fill it or add to it, as it is told.
    pub fn write_gradient(
        &self,
        write: impl FnOnce(ViewMut<'_>, Write) -> Result<()>,
    ) -> Result<()> {
        backward::expect_inside(&self.scope)?;
        let mut gradient = self.scope.trainer.model().gradient(self.param)?;
        let (memory, mode) = gradient.overwrite()?;
        write(memory, mode)?;
        drop(gradient);
        self.scope.note_write(self.param)
    }

    pub fn add_gradient(&self, gradient: &Tensor) -> Result<()> {
        let add = |sum: ViewMut<'_>, mode, term: View<'_>| {
            if mode == Write::Fill { kernels::copy(sum, term) } else { kernels::add(sum, term) }
        };
        bridge::read(gradient, |term| self.write_gradient(|sum, mode| Ok(add(sum, mode, term)?)))
    }

    fn storage_as(&self, dtype: DType) -> Result<candle_core::Storage> {
        self.read(|values| bridge::copy_as(self.scope.trainer.device(), values, dtype))
    }
}
