//! One invocation of a block: a custom operation in the user's graph, with its own graph inside.
//!
//! candle's custom operations have at most three inputs and one output, so an invocation takes several
//! nodes, which pass gradients to each other through the [`Invocation`] and not through candle:
//!
//! ```text
//! input 0 ── input node ──┐                     ┌── output node ── output 0
//!                         ├── sum ── block node ┤
//! input 1 ── input node ──┘                     └── output node ── output 1
//! ```
//!
//! In backward, each output node stores its gradient. The block node then runs the inner graph's backward,
//! and stores the inputs' gradients. Each input node hands its input's gradient to candle.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use candle_core::{Result, Tensor, TensorId, Var, bail};
use parking_lot::Mutex;

use super::backward::{self, ForwardRecord};
use super::blueprint::BlockSpec;
use super::node::{node, storage_of};
use super::scope::{Replay, Scope};
use super::trainer::Gradients;
use super::{Activations, LOST_GRADIENT, Trainer};
use crate::model::{Params, Pass, spans};

/// Builds a block's module in a scope, and maps the inputs to the outputs.
type Compute = dyn Fn(&Arc<Scope>, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// The living invocations, by the id of their block node. candle does not show a tensor's operation, so
/// this is how backward finds the blocks, of any model, that a loss depends on.
static BY_BLOCK_NODE: LazyLock<Mutex<HashMap<TensorId, Weak<Invocation>>>> =
    LazyLock::new(Mutex::default);

pub(super) struct Invocation {
    pub trainer: Trainer,
    pub forward: ForwardRecord,
    compute: Box<Compute>,
    block_node: OnceLock<TensorId>,
    /// `None` once the backward has run.
    saved: Mutex<Option<Saved>>,
    output_gradients: Mutex<Vec<OutputGradient>>,
    /// For each input, from the block's backward until the input node takes it.
    input_gradients: Mutex<Vec<Option<Tensor>>>,
}

/// What forward keeps for backward.
struct Saved {
    /// The inputs, cut off from the user's graph. Those that need a gradient are variables, because candle
    /// does not propagate gradients all the way to a tensor that is merely detached.
    inputs: Vec<Tensor>,
    inner: InnerGraph,
}

enum InnerGraph {
    Kept { scope: Arc<Scope>, outputs: Vec<Tensor> },
    ToRecompute(Replay),
}

/// The gradient of an output that the loss depends on.
struct OutputGradient {
    index: usize,
    /// The output itself, to compare with the recomputed one.
    value: Tensor,
    gradient: Tensor,
}

/// Runs a block, and links its outputs to the `given` inputs in the user's graph.
pub(super) fn forward(
    trainer: &Trainer,
    spec: &Arc<BlockSpec>,
    given: &[&Tensor],
    compute: Box<Compute>,
) -> Result<Vec<Tensor>> {
    let model = trainer.model();
    let has_tracked_input = given.iter().any(|x| is_tracked(x));
    let needs_gradients = match trainer.gradients {
        Gradients::None => false,
        Gradients::Inputs => has_tracked_input,
        Gradients::All => has_tracked_input || spec.trainable(model).next().is_some(),
    };
    // Whether an input is tracked can differ between ranks, since candle drops history on empty tensors.
    // So a sharded block that follows a block with a backward always takes part in backward too.
    let joins_backward = needs_gradients
        || (trainer.gradients != Gradients::None
            && trainer.engine().is_sharded()
            && trainer.open_forwards()?.any());
    let is_counted = joins_backward && trainer.gradients == Gradients::All;
    let weights =
        model.unshard(&spec.units, if is_counted { Pass::Forward } else { Pass::Evaluate })?;
    let _span = spans::compute(model.mesh(), Pass::Forward, &weights);
    let forward = ForwardRecord::new(trainer, spec)?;
    if joins_backward && !trainer.engine().takes_any_order() {
        trainer.open_forwards()?.push(forward.clone());
    }

    let cut_off = |x: &&Tensor| match needs_gradients && is_tracked(x) {
        true => Var::from_tensor(&x.detach()).map(Var::into_inner),
        false => Ok(x.detach()),
    };
    let inputs = given.iter().map(cut_off).collect::<Result<Vec<_>>>()?;
    let scope = Scope::new(trainer, spec, Replay::default());
    let outputs = scope.with_weights(weights, || compute(&scope, &inputs))?;
    if trainer.gradients != Gradients::None {
        let mut known = [inputs.clone(), scope.buffers()].concat();
        known.extend(needs_gradients.then(|| trainer.anchor().clone()));
        outputs.iter().try_for_each(|output| expect_no_captured_variable(spec, output, &known))?;
        if trainer.is_training {
            scope.store_buffers()?;
        }
    }
    if !needs_gradients {
        return Ok(outputs.iter().map(Tensor::detach).collect());
    }

    let tracked = Vec::from_iter(given.iter().copied().enumerate().filter(|(_, x)| is_tracked(x)));
    let inner = match should_recompute(&scope) {
        true => InnerGraph::ToRecompute(scope.replay()),
        false => InnerGraph::Kept { scope, outputs: outputs.clone() },
    };
    let invocation = Arc::new(Invocation {
        trainer: trainer.clone(),
        forward,
        compute,
        block_node: OnceLock::new(),
        saved: Mutex::new(Some(Saved { inputs, inner })),
        output_gradients: Mutex::default(),
        input_gradients: Mutex::default(),
    });
    let block_node = invocation.add_block_node(&tracked)?;
    let outputs = outputs.iter().enumerate();
    outputs.map(|(index, output)| invocation.add_output_node(&block_node, index, output)).collect()
}

fn is_tracked(x: &Tensor) -> bool {
    x.track_op() && x.dtype().is_float()
}

/// Under [`Activations::Auto`], a graph is dropped if its copies of weights would undo the memory that
/// sharding or storing in `bf16` saves. A whole model has all its copies at once either way.
fn should_recompute(scope: &Scope) -> bool {
    let copies = scope.matrix_copies();
    match scope.trainer.activations {
        Activations::Auto => {
            !scope.spec.is_whole
                && (copies.widened || (copies.any && scope.trainer.engine().is_sharded()))
        }
        Activations::Keep => false,
        Activations::Recompute => true,
    }
}

/// Fails if a block's `output` depends on a variable that is not `known`, whose gradient would be lost.
fn expect_no_captured_variable(spec: &BlockSpec, output: &Tensor, known: &[Tensor]) -> Result<()> {
    if let Some(captured) = backward::other_variable(&output.sorted_nodes(), known) {
        bail!(
            "block {:?} depends on a variable of shape {:?} that would get no gradient: its closure has captured a \
             `Var` of your own, or the result of a block. Pass that as an input, or detach it",
            spec.name,
            captured.dims()
        );
    }
    Ok(())
}

impl Invocation {
    /// The invocations whose block nodes are among `nodes`, each with that node, in the order of forward.
    pub fn among<'a>(nodes: &[&'a Tensor]) -> Vec<(Arc<Self>, &'a Tensor)> {
        let living = BY_BLOCK_NODE.lock();
        let invocation_of = |node: &&'a Tensor| Some((living.get(&node.id())?.upgrade()?, *node));
        let mut found = Vec::from_iter(nodes.iter().filter_map(invocation_of));
        found.sort_by_key(|(invocation, _)| invocation.forward.order);
        found
    }

    /// Adds a node for each tracked input, which comes with its index, and the block node after those.
    fn add_block_node(self: &Arc<Self>, tracked: &[(usize, &Tensor)]) -> Result<Tensor> {
        let anchor = self.trainer.anchor();
        let mut sum = anchor.clone();
        for &(index, input) in tracked {
            let this = Arc::clone(self);
            let backward = move |_: &Tensor, _: &Tensor| this.take_input_gradient(index).map(Some);
            sum = (sum + node([input, anchor], storage_of(anchor)?, &[], backward)?)?;
        }
        let this = Arc::clone(self);
        let block_node = node([&sum, anchor], storage_of(anchor)?, &[], move |zero, _| {
            this.backward().map(|()| Some(zero.clone()))
        })?;
        let id = *self.block_node.get_or_init(|| block_node.id());
        BY_BLOCK_NODE.lock().insert(id, Arc::downgrade(self));
        Ok(block_node)
    }

    /// A copy of an output that belongs to the user's graph.
    fn add_output_node(
        self: &Arc<Self>,
        block_node: &Tensor,
        index: usize,
        output: &Tensor,
    ) -> Result<Tensor> {
        if !output.dtype().is_float() {
            return Ok(output.detach());
        }
        let (this, anchor) = (Arc::clone(self), self.trainer.anchor());
        node([block_node, anchor], storage_of(output)?, output.dims(), move |value, gradient| {
            backward::expect_outside_blocks(this.name())?;
            let (value, gradient) = (value.clone(), gradient.clone());
            this.output_gradients.lock().push(OutputGradient { index, value, gradient });
            Ok(Some(this.trainer.anchor().detach()))
        })
    }

    /// Forgets the outputs' gradients of a backward pass that failed before it reached the block node.
    pub fn clear_output_gradients(&self) {
        self.output_gradients.lock().clear();
    }

    fn backward(&self) -> Result<()> {
        let (name, model) = (self.name(), self.trainer.model());
        let used = std::mem::take(&mut *self.output_gradients.lock());
        let Some(Saved { inputs, inner }) = self.saved.lock().take() else {
            bail!(
                "block {name:?} has had its backward, and its graph is gone; add the losses up, and call backward once"
            )
        };
        if self.forward.is_outdated(&self.trainer)? {
            bail!(
                "a step has changed the weights since block {name:?} ran, or a checkpoint, `write` or `Pretrained` has; \
                 call backward before that, or run the forward again"
            );
        }
        backward::skip_unreached_after(&self.forward)?;
        let weights = self.forward.unshard_for_backward(model)?;
        let _span = spans::compute(model.mesh(), Pass::Backward, &weights);
        let (scope, outputs) = match inner {
            InnerGraph::Kept { scope, outputs } => (scope, outputs),
            InnerGraph::ToRecompute(replay) => self.recompute(replay, &weights, &inputs, &used)?,
        };

        // A scalar whose backward hands an output its gradient.
        let term = |OutputGradient { index, gradient, .. }: &OutputGradient| {
            let (anchor, gradient) = (self.trainer.anchor(), gradient.clone());
            node([&outputs[*index]; 2], storage_of(anchor)?, &[], move |_, _| {
                Ok(Some(gradient.clone()))
            })
        };
        let root = Tensor::stack(&used.iter().map(term).collect::<Result<Vec<_>>>()?, 0)?;
        let gradients =
            scope.with_weights(weights, || backward::inside(&scope, || root.backward()))?;

        let mut input_gradients = vec![None; inputs.len()];
        for (index, input) in inputs.iter().enumerate().filter(|(_, input)| input.is_variable()) {
            input_gradients[index] = Some(match gradients.get(input) {
                Some(gradient) => gradient.detach(),
                None if may_lack_gradient(input, &inputs, &outputs) => input.zeros_like()?,
                // With zeros here, every earlier block would stop learning, and nothing would say so.
                None => bail!(
                    "block {name:?} gives no gradient to its input {index}, nor to its weights {:?}: {LOST_GRADIENT}. \
                     If that is meant, detach the input",
                    scope.unwritten()
                ),
            });
        }
        *self.input_gradients.lock() = input_gradients;
        if self.forward.gradients == Gradients::All {
            scope.finish_backward()?;
        }
        Ok(())
    }

    /// Builds the inner graph again, and has the `used` outputs compared with those of forward.
    fn recompute(
        &self,
        replay: Replay,
        weights: &Params,
        inputs: &[Tensor],
        used: &[OutputGradient],
    ) -> Result<(Arc<Scope>, Vec<Tensor>)> {
        let scope = Scope::new(&self.trainer, &self.forward.spec, replay);
        let outputs = scope.with_weights(weights.clone(), || (self.compute)(&scope, inputs))?;
        for OutputGradient { index, value, .. } in used {
            backward::compare_recomputed(self.name(), value, &outputs[*index])?;
        }
        Ok((scope, outputs))
    }

    fn take_input_gradient(&self, index: usize) -> Result<Tensor> {
        let gradient = self.input_gradients.lock().get_mut(index).and_then(Option::take);
        gradient.map_or_else(|| bail!("block {:?} has not had its backward", self.name()), Ok)
    }

    fn name(&self) -> &str {
        &self.forward.spec.name
    }
}

/// Whether there is a harmless reason that `input` got no gradient. Either the batch is empty, and candle
/// drops history on empty tensors; or the input leads only to outputs that the loss does not use.
fn may_lack_gradient(input: &Tensor, inputs: &[Tensor], outputs: &[Tensor]) -> bool {
    let depends_on_input =
        |output: &Tensor| output.sorted_nodes().iter().any(|node| node.id() == input.id());
    inputs.iter().chain(outputs).any(|x| x.elem_count() == 0)
        || outputs.iter().any(depends_on_input)
}

impl Drop for Invocation {
    fn drop(&mut self) {
        if let Some(id) = self.block_node.get() {
            BY_BLOCK_NODE.lock().remove(id);
        }
    }
}
