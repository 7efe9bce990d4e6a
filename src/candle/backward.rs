//! One backward pass, through the blocks of one model or of several.
//!
//! Under HSDP a block's backward takes part in collectives, so all ranks must run the same blocks' backwards in the
//! same order. candle's graph does not promise that. It drops history where a tensor is empty or is
//! multiplied by the number 0, and the order of its backward depends on the graph's shape. So the order
//! comes from forward instead:
//!
//! - Blocks that the loss depends on run their backward in the reverse order of forward.
//! - A block that has run since the last backward, and that the loss does not depend on, is *skipped* at its
//!   place in that order: it takes part in the collectives, and adds nothing to the gradients. DDP needs
//!   no skipping, since it lets ranks run different blocks.

use std::cell::RefCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, bail};

use super::Trainer;
use super::blueprint::BlockSpec;
use super::invocation::Invocation;
use super::scope::Scope;
use super::trainer::Gradients;
use crate::model::{DataParallel, Params, Pass};

/// The record of one forward of a block. It holds no tensors, so it may outlive the graph.
#[derive(Clone)]
pub(super) struct ForwardRecord {
    /// Later forwards have greater numbers, also across models.
    pub order: u64,
    pub spec: Arc<BlockSpec>,
    pub gradients: Gradients,
    /// The version of the weights that the block ran on.
    version: u64,
}

impl ForwardRecord {
    pub fn new(trainer: &Trainer, spec: &Arc<BlockSpec>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            order: NEXT.fetch_add(1, Ordering::Relaxed),
            spec: Arc::clone(spec),
            gradients: trainer.gradients,
            version: trainer.engine().version_of(&spec.units)?,
        })
    }

    /// Whether the block's weights have changed since this forward.
    pub fn is_outdated(&self, trainer: &Trainer) -> Result<bool> {
        Ok(trainer.engine().version_of(&self.spec.units)? != self.version)
    }

    /// Gets the block's weights again. If they get no gradient, the strategy is not told of a backward.
    pub fn unshard_for_backward(&self, model: &dyn DataParallel) -> Result<Params> {
        let pass = if self.gradients == Gradients::All { Pass::Backward } else { Pass::Evaluate };
        Ok(model.unshard(&self.spec.units, pass)?)
    }

    /// Makes the calls to the strategy that the block's backward would, and computes nothing.
    fn skip_backward(&self, model: &dyn DataParallel) -> Result<()> {
        let _weights = self.unshard_for_backward(model)?;
        if self.gradients == Gradients::All {
            self.spec.trainable(model).try_for_each(|param| model.gradient_ready(param.id()))?;
        }
        Ok(())
    }
}

/// A model's forwards since its last backward or step.
#[derive(Default)]
pub(super) struct OpenForwards {
    step: u64,
    forwards: Vec<ForwardRecord>,
}

impl OpenForwards {
    /// Forgets the forwards, if they belong to another step than this.
    pub fn move_to_step(&mut self, step: u64) {
        if self.step != step {
            *self = Self { step, forwards: Vec::new() };
        }
    }

    pub fn push(&mut self, forward: ForwardRecord) {
        self.forwards.push(forward);
    }

    /// Sets the forwards of one microbatch aside, or brings them back.
    pub fn replace(&mut self, forwards: Vec<ForwardRecord>) -> Vec<ForwardRecord> {
        std::mem::replace(&mut self.forwards, forwards)
    }

    pub fn any(&self) -> bool {
        !self.forwards.is_empty()
    }
}

/// The state of the backward pass that is running on this thread.
#[derive(Default)]
struct Progress {
    /// The forwards that are still to be skipped, each with its model's trainer, earliest first.
    unreached: Vec<(ForwardRecord, Trainer)>,
    /// The address of the scope whose inner graph is being differentiated.
    inside: Option<usize>,
    /// For each recomputed output, its block's name, and how many elements differed from forward's.
    differences: Vec<(String, Tensor)>,
}

thread_local! {
    static PROGRESS: RefCell<Option<Progress>> = const { RefCell::new(None) };
}

/// Applies `change` to the running pass's state. Returns `None` if no pass is running.
fn with_progress<T>(change: impl FnOnce(&mut Progress) -> T) -> Option<T> {
    PROGRESS.with_borrow_mut(|progress| progress.as_mut().map(change))
}

/// Whether the caller of backward takes the gradients of its own variables.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum UserVariables {
    Allowed,
    Refused,
}

/// Runs the backward of `loss`, and returns candle's gradients for the user's own graph.
pub(super) fn run(trainer: &Trainer, loss: &Tensor, variables: UserVariables) -> Result<GradStore> {
    let nodes = loss.sorted_nodes();
    let reached = Invocation::among(&nodes);
    let trainers = reached.iter().map(|(invocation, _)| &invocation.trainer);
    let models = distinct_models([trainer].into_iter().chain(trainers.clone()));
    let anchors = Vec::from_iter(models.iter().map(|model| model.anchor().clone()));
    if variables == UserVariables::Refused
        && let Some(variable) = other_variable(&nodes, &anchors)
    {
        bail!(
            "the loss depends on a variable of shape {:?}, whose gradient `backward` would discard; call \
             `backward_with_vars`, which returns it, or detach the variable",
            variable.dims()
        );
    }

    let mut unreached = Vec::new();
    for model in &models {
        let open = std::mem::take(&mut model.open_forwards()?.forwards);
        for forward in open {
            let found = reached.binary_search_by_key(&forward.order, |(it, _)| it.forward.order);
            if found.is_err() && !forward.is_outdated(model)? {
                unreached.push((forward, model.clone()));
            }
        }
    }
    unreached.sort_by_key(|(forward, _)| forward.order);

    let skipped = unreached.iter().filter(|(forward, _)| forward.gradients == Gradients::All);
    let trained = distinct_models(
        [trainer]
            .into_iter()
            .filter(|trainer| trainer.gradients != Gradients::Inputs)
            .chain(trainers.filter(|trainer| trainer.gradients == Gradients::All))
            .chain(skipped.map(|(_, model)| model)),
    );
    let mut guard = Guard::begin(trained, unreached);

    // candle sorts its graph depth first, from a node's first operand to its last, and goes through that
    // list backwards. Putting the block nodes first, in the order of forward, makes their backwards run in
    // the reverse of that order. They ignore the gradient that this gives them.
    let mut roots = Vec::new();
    for (invocation, block_node) in &reached {
        invocation.clear_output_gradients();
        roots.push(block_node.to_device(loss.device())?);
    }
    roots.push(loss.sum_all()?.to_dtype(DType::F32)?);
    let mut gradients = Tensor::stack(&roots, 0)?.backward()?;
    skip_unreached(|_| true)?;
    expect_equal_recomputations()?;
    guard.unfinished.iter().try_for_each(|trainer| trainer.model().finish_backward())?;
    guard.unfinished.clear();

    for anchor in &anchors {
        gradients.remove(anchor);
    }
    Ok(gradients)
}

/// The first trainer of each model.
fn distinct_models<'a>(trainers: impl Iterator<Item = &'a Trainer>) -> Vec<Trainer> {
    let mut distinct = Vec::<Trainer>::new();
    for trainer in trainers {
        if distinct.iter().all(|known| known.anchor().id() != trainer.anchor().id()) {
            distinct.push(trainer.clone());
        }
    }
    distinct
}

/// The first variable among `nodes` that is not `known`.
pub(super) fn other_variable<'a>(nodes: &[&'a Tensor], known: &[Tensor]) -> Option<&'a Tensor> {
    let is_known = |node: &Tensor| known.iter().any(|known| known.id() == node.id());
    nodes.iter().copied().find(|node| node.is_variable() && !is_known(node))
}

/// Ends a pass, whether it returns or panics.
struct Guard {
    /// The models whose gradients may be half written. Their next step is refused.
    unfinished: Vec<Trainer>,
    /// The state of an enclosing pass, if a custom operation's backward began this one.
    enclosing: Option<Progress>,
}

impl Guard {
    fn begin(trained: Vec<Trainer>, unreached: Vec<(ForwardRecord, Trainer)>) -> Self {
        let enclosing = PROGRESS.replace(Some(Progress { unreached, ..Progress::default() }));
        Self { unfinished: trained, enclosing }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        PROGRESS.set(self.enclosing.take());
        self.unfinished.iter().for_each(|trainer| trainer.engine().spoil_gradients());
    }
}

/// Skips the blocks that ran after `forward`, and that the loss does not depend on.
pub(super) fn skip_unreached_after(forward: &ForwardRecord) -> Result<()> {
    skip_unreached(|unreached| unreached.order > forward.order)
}

fn skip_unreached(is_due: impl Fn(&ForwardRecord) -> bool) -> Result<()> {
    let next = || with_progress(|it| it.unreached.pop_if(|(forward, _)| is_due(forward))).flatten();
    while let Some((forward, trainer)) = next() {
        forward.skip_backward(trainer.model())?;
    }
    Ok(())
}

/// Runs the backward of a scope's inner graph.
pub(super) fn inside<T>(scope: &Scope, backward: impl FnOnce() -> T) -> T {
    with_progress(|progress| progress.inside = Some(ptr::from_ref(scope).addr()));
    let result = backward();
    with_progress(|progress| progress.inside = None);
    result
}

/// Fails unless a pass is running, and is in the user's own graph.
pub(super) fn expect_outside_blocks(block: &str) -> Result<()> {
    match with_progress(|progress| progress.inside) {
        None => bail!("call `Trainer::backward(&loss)` in place of `loss.backward()`"),
        Some(Some(_)) => bail!(
            "the result of block {block:?} is captured or made by another block's closure; run it outside, and pass it as an input"
        ),
        Some(None) => Ok(()),
    }
}

/// Fails unless a pass is running, and is in the inner graph of `scope`.
pub(super) fn expect_inside(scope: &Scope) -> Result<()> {
    if with_progress(|progress| progress.inside).flatten() != Some(ptr::from_ref(scope).addr()) {
        bail!(
            "a weight of block {:?} reached the loss by another way than the block's result",
            scope.spec.name
        );
    }
    Ok(())
}

/// Counts the elements in which a block's recomputed output differs from forward's. The count is read only
/// when the pass ends, because reading it waits for the GPU.
pub(super) fn compare_recomputed(block: &str, first: &Tensor, second: &Tensor) -> Result<()> {
    let (first, second) = (first.to_dtype(DType::F32)?, second.detach().to_dtype(DType::F32)?);
    // Element by element, since an attention mask's huge values would drown a sum. NaNs count as equal.
    let differs = (&first - second)?.abs()?.gt(&first.abs()?.affine(1e-4, 1e-6)?)?;
    let count = differs.to_dtype(DType::F32)?.sum_all()?;
    with_progress(|progress| progress.differences.push((block.into(), count)));
    Ok(())
}

fn expect_equal_recomputations() -> Result<()> {
    let differences = with_progress(|progress| std::mem::take(&mut progress.differences));
    for (block, count) in differences.unwrap_or_default() {
        if count.to_scalar::<f32>()? > 0.0 {
            bail!(
                "block {block:?} gave another result when it ran again for backward, as it does with dropout from \
                 candle; use devicemesh::candle::Dropout, or run the block with Activations::Keep"
            );
        }
    }
    Ok(())
}
