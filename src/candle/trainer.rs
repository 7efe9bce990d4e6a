//! The handle through which blocks run.

use std::fmt;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var, bail};
use parking_lot::{Mutex, MutexGuard};

use super::backward::{self, OpenForwards, UserVariables};
use super::dropout::Samples;
use super::scope::Scope;
use super::{Block, bridge, check, invocation};
use crate::model::{DataParallel, Engine};

/// Runs the blocks of a model under its strategy. Optimizers, clipping and checkpoints take the strategy
/// itself, not the trainer. Clones are cheap, and may differ in their settings.
#[derive(Clone)]
pub struct Trainer {
    shared: Arc<Shared>,
    /// The `train` flag that blocks get.
    pub(super) is_training: bool,
    pub(super) gradients: Gradients,
    pub(super) activations: Activations,
    pub(super) samples: Option<Arc<Samples>>,
}

/// What becomes of a block's graph between its forward and its backward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activations {
    /// The graph is kept, unless the block has a stock layer whose matrix is sharded or is frozen in
    /// `bf16`. Such a block runs again in backward, so that no copy of its weights outlives it.
    /// [`Linear`](super::Linear) and [`Embedding`](super::Embedding) keep no copies.
    #[default]
    Auto,
    /// The graph is kept, with the stock layers' copies of their weights.
    Keep,
    /// Only the inputs are kept, and backward runs the block again. It must give the same result, so it
    /// needs our [`Dropout`](super::Dropout) and not candle's.
    Recompute,
}

/// Which gradients the backward of a trainer's blocks computes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gradients {
    /// There is no backward. Blocks keep no graph, and change no buffer.
    None,
    /// Those of the inputs alone.
    Inputs,
    /// Those of the inputs and of the trainable weights.
    All,
}

struct Shared {
    model: Box<dyn DataParallel>,
    device: Device,
    /// A scalar variable that all our nodes depend on. candle runs the backward of a node only if that
    /// node depends on a variable.
    anchor: Var,
    open_forwards: Mutex<OpenForwards>,
}

impl Trainer {
    /// `model` is a strategy that was built from a [`Blueprint`](super::Blueprint)'s units.
    pub fn new(model: &(impl DataParallel + Clone + 'static)) -> Result<Self> {
        let device = bridge::device_of(model.mesh().device())?;
        let anchor = Var::zeros((), DType::F32, &device)?;
        let shared = Shared {
            model: Box::new(model.clone()),
            device,
            anchor,
            open_forwards: Mutex::default(),
        };
        let trainer = Self {
            shared: Arc::new(shared),
            is_training: true,
            gradients: Gradients::All,
            activations: Activations::Auto,
            samples: None,
        };
        if trainer.dtype() == DType::BF16 && trainer.device().is_cpu() {
            bail!("candle cannot multiply bf16 matrices on the cpu; use f32 there");
        }
        Ok(trainer)
    }

    /// A trainer for passes with no backward. Its blocks get `train = false`, keep no graph, and change
    /// no buffer.
    #[must_use]
    pub fn evaluating(&self) -> Self {
        Self { is_training: false, ..self.forward_only() }
    }

    /// A trainer whose blocks pass gradients on to their inputs, and add none to the model's weights. Run
    /// a discriminator so for its generator's loss, or a classifier for the gradient of its input.
    ///
    /// The `train` flag stays as it is, so call [`evaluating`](Self::evaluating) first to turn it off.
    #[must_use]
    pub fn without_weight_gradients(&self) -> Self {
        Self { gradients: Gradients::Inputs, ..self.clone() }
    }

    /// A trainer whose blocks keep or recompute their graphs as `activations` says.
    #[must_use]
    pub fn with_activations(&self, activations: Activations) -> Self {
        Self { activations, ..self.clone() }
    }

    /// A trainer for one microbatch, which [`Dropout`](super::Dropout) needs. `samples` has a number for
    /// each of its samples, in the order of their rows. The numbers must not depend on which rank or
    /// microbatch has the sample: use [`Batch::indices`](crate::data::Batch::indices), or a slice of it.
    ///
    /// Two calls with the same numbers in one step give the same masks. For two different masks on one
    /// sample, run the block twice with the same trainer.
    #[must_use]
    pub fn with_samples(&self, samples: &[usize]) -> Self {
        Self { samples: Some(Samples::new(samples)), ..self.clone() }
    }

    /// The mesh's device, on which all tensors belong.
    pub fn device(&self) -> &Device {
        &self.shared.device
    }

    /// The type of the weights that blocks get.
    pub fn dtype(&self) -> DType {
        bridge::type_of(self.engine().param_dtype())
    }

    /// Runs a block that is a [`Module`].
    pub fn forward<M: Module + 'static>(&self, block: &Block<M>, x: &Tensor) -> Result<Tensor> {
        self.run(block, [x], |module, [x]| module.forward(x))
    }

    /// Runs a block that is a [`ModuleT`]. Its `train` flag is true unless the trainer is
    /// [`evaluating`](Self::evaluating).
    pub fn forward_t<M: ModuleT + 'static>(&self, block: &Block<M>, x: &Tensor) -> Result<Tensor> {
        self.run_t(block, [x], |module, [x], train| module.forward_t(x, train))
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
        self.run_t(block, inputs, move |module, inputs, _| compute(module, inputs))
    }

    /// As [`run`](Self::run), and `compute` also gets the `train` flag of [`forward_t`](Self::forward_t).
    pub fn run_t<M: 'static, const N: usize>(
        &self,
        block: &Block<M>,
        inputs: [&Tensor; N],
        compute: impl Fn(&M, &[Tensor; N], bool) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let [output] = self.run_many(block, inputs, move |module, inputs, train| {
            Ok([compute(module, inputs, train)?])
        })?;
        Ok(output)
    }

    /// As [`run_t`](Self::run_t), for a block with several results, such as a router's output and its
    /// balancing loss. The loss need not use them all, and some may be integers.
    pub fn run_many<M: 'static, const N: usize, const K: usize>(
        &self,
        block: &Block<M>,
        inputs: [&Tensor; N],
        compute: impl Fn(&M, &[Tensor; N], bool) -> Result<[Tensor; K]> + Send + Sync + 'static,
    ) -> Result<[Tensor; K]> {
        let build = Arc::clone(&block.build);
        let compute = move |scope: &Arc<Scope>, inputs: &[Tensor]| {
            let inputs = inputs.try_into().expect("an invocation keeps all its inputs");
            compute(&build(scope.builder())?, inputs, scope.trainer.is_training).map(Vec::from)
        };
        let outputs = invocation::forward(self, &block.spec, &inputs, Box::new(compute))?;
        Ok(outputs.try_into().expect("an invocation returns all its outputs"))
    }

    /// Adds the gradient of `loss` to the model's, in place of `loss.backward()`. Each block's gradient
    /// starts to be reduced as soon as that block's backward ends.
    ///
    /// If `loss` passes through another model's blocks, that model's weights get their gradients too,
    /// unless its blocks ran [`without_weight_gradients`](Self::without_weight_gradients).
    ///
    /// The clip or step that follows is an error if a trainable weight has had no gradient on any rank.
    /// It is also an error if this call fails or panics halfway, until `zero_grad` is called.
    pub fn backward(&self, loss: &Tensor) -> Result<()> {
        backward::run(self, loss, UserVariables::Refused).map(drop)
    }

    /// As [`backward`](Self::backward), for a loss that also depends on `Var`s of your own, and returns
    /// their gradients. Those are of this rank's loss alone: they are neither reduced nor clipped.
    pub fn backward_with_vars(&self, loss: &Tensor) -> Result<GradStore> {
        backward::run(self, loss, UserVariables::Allowed)
    }

    /// Compares the gradient of `loss` with finite differences, and names each parameter where they
    /// disagree. That finds a backward that is wrong, and a gradient that is only partly lost.
    ///
    /// It takes 16 forward passes for each parameter, so use a small model, in `f32` on a mesh of one rank.
    /// `loss` must be deterministic, which it is with our [`Dropout`](super::Dropout). Earlier gradients
    /// are discarded, and the check counts as a step that changes no weight.
    pub fn check_gradients(&self, loss: impl Fn(&Self) -> Result<Tensor>) -> Result<()> {
        check::gradients(self, &loss)
    }

    /// A trainer with no backward, and the same `train` flag.
    pub(super) fn forward_only(&self) -> Self {
        Self { gradients: Gradients::None, ..self.clone() }
    }

    /// A trainer for the same samples, which draws this step's dropout masks again from the first.
    pub(super) fn restarting_dropout(&self) -> Self {
        self.samples
            .as_ref()
            .map_or_else(|| self.clone(), |samples| self.with_samples(&samples.numbers))
    }

    pub(super) fn model(&self) -> &dyn DataParallel {
        &*self.shared.model
    }

    pub(super) fn engine(&self) -> &Engine {
        self.shared.model.engine()
    }

    pub(super) fn anchor(&self) -> &Tensor {
        &self.shared.anchor
    }

    pub(super) fn open_forwards(&self) -> Result<MutexGuard<'_, OpenForwards>> {
        let step = self.engine().steps()?;
        let mut open = self.shared.open_forwards.lock();
        open.move_to_step(step);
        Ok(open)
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
