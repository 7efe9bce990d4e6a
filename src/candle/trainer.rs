//! The handle through which blocks run.

use std::sync::Arc;
use std::{fmt, ptr};

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use parking_lot::Mutex;

use super::scope::Scope;
use super::{Block, bridge, check, invocation};
use crate::model::DataParallel;

/// Runs the blocks of a model under its strategy. Optimizers, clipping and checkpoints take that strategy
/// itself. Clones are cheap, and may differ in their settings.
#[derive(Clone)]
pub struct Trainer {
    shared: Arc<Shared>,
    pub(super) evaluates: bool,
    pub(super) activations: Activations,
}

/// What becomes of a block's graph between its forward and its backward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activations {
    /// It is kept, unless it would keep copies of sharded matrices. Stock modules make those, and
    /// [`Linear`](super::Linear) and [`Embedding`](super::Embedding) do not.
    #[default]
    Auto,
    /// It is kept, with any such copies.
    Keep,
    /// Only the inputs are kept, and backward runs the block again. It must give the same result, so
    /// dropout is an error.
    Recompute,
}

struct Shared {
    model: Box<dyn DataParallel>,
    device: Device,
    /// The variable behind every weight, which makes candle call their backward.
    anchor: Var,
    backward: Mutex<Option<Backward>>,
}

#[derive(Default)]
struct Backward {
    /// The address of the scope whose turn it is.
    inside: Option<usize>,
    /// For each block that ran again, how many elements of its result differed.
    recomputed: Vec<(String, Tensor)>,
}

impl Trainer {
    /// `model` is a strategy that was built from a [`Blueprint`](super::Blueprint)'s units.
    pub fn new(model: &(impl DataParallel + Clone + 'static)) -> Result<Self> {
        let device = bridge::device_of(model.mesh().device())?;
        if model.engine().param_dtype() == crate::DType::BF16 && device.is_cpu() {
            bail!("candle cannot multiply bf16 matrices on the cpu; use f32 there");
        }
        let anchor = Var::zeros((), DType::F32, &device)?;
        let shared =
            Shared { model: Box::new(model.clone()), device, anchor, backward: Mutex::default() };
        Ok(Self { shared: Arc::new(shared), evaluates: false, activations: Activations::Auto })
    }

    /// A trainer whose blocks keep no graph and change no buffer, for passes with no backward.
    #[must_use]
    pub fn evaluating(&self) -> Self {
        Self { evaluates: true, ..self.clone() }
    }

    /// A trainer whose blocks treat their activations so.
    #[must_use]
    pub fn with_activations(&self, activations: Activations) -> Self {
        Self { activations, ..self.clone() }
    }

    /// The mesh's device, on which all tensors belong.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The type of the weights that blocks get.
    pub fn dtype(&self) -> DType {
        bridge::type_of(self.model().engine().param_dtype())
    }

    /// Runs a block that is a [`Module`].
    pub fn forward<M: Module + 'static>(&self, block: &Block<M>, x: &Tensor) -> Result<Tensor> {
        self.run(block, [x], |module, [x]| module.forward(x))
    }

    /// Builds a block's module, and has `compute` use it. Every tensor that needs a gradient must be among
    /// the `inputs`; masks and tables may be there too, or be captured.
    ///
    /// Under HSDP, all ranks run the same blocks in the same order.
    pub fn run<M: 'static, const N: usize>(
        &self,
        block: &Block<M>,
        inputs: [&Tensor; N],
        compute: impl Fn(&M, &[Tensor; N]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let build = Arc::clone(&block.build);
        let compute = move |scope: &Arc<Scope>, inputs: &[Tensor]| {
            compute(&build(scope.builder())?, inputs.try_into().expect("a run keeps its inputs"))
        };
        invocation::forward(self, &block.spec, &inputs, Box::new(compute))
    }

    /// Adds the gradient of `loss` to the model's, in place of `loss.backward()`. Each block's leaves as
    /// its backward ends.
    ///
    /// The clip or step that follows is an error if a trainable weight has had no gradient on any rank.
    pub fn backward(&self, loss: &Tensor) -> Result<()> {
        invocation::expect_no_other_variable(loss, &[self.anchor().clone()], "the loss")?;
        *self.shared.backward.lock() = Some(Backward::default());
        let result = loss.backward();
        let recomputed = self.shared.backward.lock().take().unwrap_or_default().recomputed;
        let result = result.and_then(|_| {
            for (block, excess) in recomputed {
                if excess.to_scalar::<f32>()? > 0.0 {
                    bail!(
                        "block {block:?} gave another result when it ran again for backward, as it does with \
                         dropout; run it with Activations::Keep"
                    );
                }
            }
            Ok(self.model().finish_backward()?)
        });
        result.inspect_err(|_| self.model().engine().spoil_gradients())
    }

    /// Compares the gradient of `loss` with finite differences, and names each parameter where they
    /// disagree. That finds a gradient that is only partly lost, as a fused projection's can be.
    ///
    /// It takes 16 forward passes for each parameter, so use a small model, in `f32` on a mesh of one rank.
    /// `loss` must be deterministic. Earlier gradients are discarded.
    pub fn check_gradients(&self, loss: impl Fn(&Self) -> Result<Tensor>) -> Result<()> {
        check::gradients(self, &loss)
    }

    pub(super) fn model(&self) -> &dyn DataParallel {
        &*self.shared.model
    }

    pub(super) fn anchor(&self) -> &Tensor {
        &self.shared.anchor
    }

    /// Fails unless it is the turn of the user's own graph.
    pub(super) fn expect_in_backward(&self, block: &str) -> Result<()> {
        match self.shared.backward.lock().as_ref().map(|state| state.inside) {
            None => bail!("call `Trainer::backward(&loss)` in place of `loss.backward()`"),
            Some(Some(_)) => bail!(
                "the result of block {block:?} is captured or made by another block's closure; run it outside, and pass it as an input"
            ),
            Some(None) => Ok(()),
        }
    }

    /// Runs the backward of one scope.
    pub(super) fn inside<T>(&self, scope: &Scope, backward: impl FnOnce() -> T) -> T {
        let set =
            |inside| self.shared.backward.lock().iter_mut().for_each(|state| state.inside = inside);
        set(Some(ptr::from_ref(scope).addr()));
        let result = backward();
        set(None);
        result
    }

    pub(super) fn expect_in_backward_of(&self, scope: &Scope) -> Result<()> {
        let inside = self.shared.backward.lock().as_ref().and_then(|state| state.inside);
        if inside != Some(ptr::from_ref(scope).addr()) {
            bail!(
                "a weight of block {:?} reached the loss by another way than the block's result",
                scope.spec.name
            );
        }
        Ok(())
    }

    /// Notes both results of a block. They are compared at the end, since a GPU would have to stop for it.
    pub(super) fn compare(&self, block: &str, first: &Tensor, second: &Tensor) -> Result<()> {
        let (first, second) = (first.to_dtype(DType::F32)?, second.detach().to_dtype(DType::F32)?);
        // Element by element, since a mask's huge values would drown a sum. A NaN counts as the same.
        let differs = (&first - second)?.abs()?.gt(&first.abs()?.affine(1e-4, 1e-6)?)?;
        let excess = differs.to_dtype(DType::F32)?.sum_all()?;
        self.shared
            .backward
            .lock()
            .iter_mut()
            .for_each(|state| state.recomputed.push((block.into(), excess.clone())));
        Ok(())
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("mesh", self.model().mesh())
            .field("activations", &self.activations)
            .finish_non_exhaustive()
    }
}
