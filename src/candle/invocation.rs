//! One use of a block, as one node of the user's graph with a graph of its own inside.
//!
//! candle's operations have at most three inputs. So each input feeds a scalar *tap*, and the node
//! depends on the sum of those. Its backward leaves each input's gradient for its tap to pass on.

use std::fmt::Display;
use std::sync::Arc;

use candle_core::{Result, Tensor, Var, bail};
use parking_lot::Mutex;

use super::blueprint::BlockSpec;
use super::node::{node, storage_of};
use super::scope::{BufferSnapshot, Scope};
use super::{Activations, LOST_GRADIENT, Trainer};
use crate::model::{Params, Pass, UnitId};

type Compute = dyn Fn(&Arc<Scope>, &[Tensor]) -> Result<Tensor> + Send + Sync;

struct Invocation {
    trainer: Trainer,
    spec: Arc<BlockSpec>,
    compute: Box<Compute>,
    /// The model's steps before this run.
    updates: u64,
    /// `None` once the backward has run.
    saved: Mutex<Option<Saved>>,
    /// For each input.
    gradients: Mutex<Vec<Option<Tensor>>>,
}

struct Saved {
    /// Those that need a gradient are variables: candle gets that of a merely detached one wrong.
    inputs: Vec<Tensor>,
    buffers: BufferSnapshot,
    /// `None` if it is to be recomputed.
    graph: Option<(Arc<Scope>, Tensor)>,
}

pub(super) fn forward(
    trainer: &Trainer,
    spec: &Arc<BlockSpec>,
    given: &[&Tensor],
    compute: Box<Compute>,
) -> Result<Tensor> {
    let model = trainer.model();
    let is_tracked = |x: &Tensor| x.track_op() && x.dtype().is_float();
    let learns = |unit: &UnitId| model.units().trainable_len(unit.index()) > 0;
    // A frozen block before all trainable ones has no backward.
    let trains = !trainer.evaluates
        && (spec.units.iter().any(learns) || given.iter().any(|x| is_tracked(x)));
    let lent = model.unshard(&spec.units, if trains { Pass::Forward } else { Pass::Evaluate })?;
    let _span = crate::model::spans::compute(model.mesh(), Pass::Forward, &lent);
    let boundary = |x: &&Tensor| match trains && is_tracked(x) {
        true => Var::from_tensor(&x.detach()).map(Var::into_inner),
        false => Ok(x.detach()),
    };
    let inputs = given.iter().map(boundary).collect::<Result<Vec<_>>>()?;
    let (scope, output) = enter(trainer, spec, (lent, BufferSnapshot::new()), &inputs, &compute)?;
    if !trainer.evaluates {
        let mut known = [inputs.clone(), scope.buffers()].concat();
        known.extend(trains.then(|| trainer.anchor().clone()));
        expect_no_other_variable(&output, &known, format_args!("block {:?}", spec.name))?;
        scope.store_buffers()?;
    }
    if !trains {
        return Ok(output.detach());
    }

    let is_sharded = model.engine().is_sharded();
    let recomputes = match trainer.activations {
        Activations::Auto => is_sharded && !spec.is_whole && scope.copied_a_matrix(),
        Activations::Keep => false,
        Activations::Recompute => true,
    };
    let (storage, shape) = (storage_of(&output)?, output.shape().clone());
    let tapped = Vec::from_iter((0..inputs.len()).filter(|&at| inputs[at].is_variable()));
    let updates = model.engine().version_of(&spec.units)?;
    let run = Arc::new(Invocation {
        trainer: trainer.clone(),
        spec: Arc::clone(spec),
        compute,
        updates,
        gradients: Mutex::default(),
        saved: Mutex::new(Some(Saved {
            inputs,
            buffers: scope.found(),
            graph: (!recomputes).then_some((scope, output)),
        })),
    });
    let (anchor, mut taps) = (trainer.anchor(), trainer.anchor().clone());
    for at in tapped {
        let run = Arc::clone(&run);
        let tap = node([given[at], anchor], storage_of(anchor)?, &[], move |_, _| {
            run.gradient_of(at).map(Some)
        })?;
        taps = (taps + tap)?;
    }
    node([&taps, anchor], storage, shape.dims(), move |result, gradient| {
        run.backward(result, gradient).map(|()| Some(run.trainer.anchor().detach()))
    })
}

/// The gradient of a variable that is not `known` would go nowhere.
pub(super) fn expect_no_other_variable(
    result: &Tensor,
    known: &[Tensor],
    user: impl Display,
) -> Result<()> {
    let is_other =
        |node: &&Tensor| node.is_variable() && known.iter().all(|known| known.id() != node.id());
    match result.sorted_nodes().into_iter().find(is_other) {
        None => Ok(()),
        Some(other) => bail!(
            "{user} depends on a variable of shape {:?} that would get no gradient: a `Var` of your own, a \
             captured result, or another model's block. Take it from the builder, pass it as an input, or detach it",
            other.dims()
        ),
    }
}

/// Computes with the weights, and returns them.
fn enter(
    trainer: &Trainer,
    spec: &Arc<BlockSpec>,
    (lent, buffers): (Params, BufferSnapshot),
    inputs: &[Tensor],
    compute: &Compute,
) -> Result<(Arc<Scope>, Tensor)> {
    let scope = Scope::new(trainer, spec, lent, buffers);
    let output = compute(&scope, inputs);
    scope.set_lent(None);
    Ok((scope, output?))
}

impl Invocation {
    fn backward(&self, result: &Tensor, gradient: &Tensor) -> Result<()> {
        let Self { trainer, spec, compute, .. } = self;
        trainer.expect_in_backward(&spec.name)?;
        let Some(Saved { inputs, buffers, graph }) = self.saved.lock().take() else {
            bail!(
                "block {:?} has had its backward, and its graph is gone; add the losses up, and call backward once",
                spec.name
            )
        };
        if trainer.model().engine().version_of(&spec.units)? != self.updates {
            bail!(
                "a step has changed the weights since block {:?} ran; call backward before the step",
                spec.name
            );
        }
        let lent = trainer.model().unshard(&spec.units, Pass::Backward)?;
        let _span = crate::model::spans::compute(trainer.model().mesh(), Pass::Backward, &lent);
        let (scope, output) = match graph {
            Some(graph) => graph,
            None => enter(trainer, spec, (lent.clone(), buffers), &inputs, compute).and_then(
                |(scope, output)| {
                    trainer.compare(&spec.name, result, &output).map(|()| (scope, output))
                },
            )?,
        };
        scope.set_lent(Some(lent));
        let found = trainer.inside(&scope, || (output * gradient)?.sum_all()?.backward());
        scope.set_lent(None);
        let found = found?;

        // Zeros in its place would starve every earlier block in silence.
        if let Some(at) =
            inputs.iter().position(|input| input.is_variable() && found.get(input).is_none())
        {
            bail!(
                "block {:?} gives no gradient to its input {at}, nor to its weights {:?}: {LOST_GRADIENT}. If that is meant, detach the input",
                spec.name,
                scope.unwritten()
            );
        }
        *self.gradients.lock() =
            inputs.iter().map(|input| found.get(input).map(Tensor::detach)).collect();
        scope.finish()
    }

    fn gradient_of(&self, input: usize) -> Result<Tensor> {
        let gradient = self.gradients.lock().get_mut(input).and_then(Option::take);
        gradient.map_or_else(|| bail!("block {:?} has not had its backward", self.spec.name), Ok)
    }
}
