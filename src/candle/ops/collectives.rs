//! Collectives that have a backward, for tensor and context parallelism.
//!
//! Each takes the model's loss to be the sum of the ranks' losses. All ranks must use a result on the way to their
//! loss, or none: candle runs the backward only of what the loss depends on.

use candle_core::{Result, Tensor, bail};

use crate::candle::bridge;
use crate::candle::node::node;
use crate::comm::{Group, ReduceOp};
use crate::nn::{Matrix, TokenSplit};

/// [`TokenSplit::gather`] along the first axis. Its backward is a reduce-scatter.
pub fn all_gather(split: &TokenSplit, x: &Tensor) -> Result<Tensor> {
    let [gather, reduce_scatter] = both(split)?;
    with_backward(x, gather, reduce_scatter)
}

/// [`TokenSplit::reduce_scatter`] along the first axis. Its backward is a gather.
pub fn reduce_scatter(split: &TokenSplit, x: &Tensor) -> Result<Tensor> {
    let [gather, reduce_scatter] = both(split)?;
    with_backward(x, reduce_scatter, gather)
}

/// The sum of the members' tensors, which have at least one axis. Its backward is the sum of their gradients.
pub fn all_reduce(group: &Group, x: &Tensor) -> Result<Tensor> {
    let sum = |group: Group| -> Collective {
        Box::new(move |mut terms| group.all_reduce(&mut terms, ReduceOp::Sum).map(|()| terms))
    };
    with_backward(x, sum(group.clone()), sum(group.clone()))
}

type Collective = Box<dyn Fn(Matrix) -> crate::Result<Matrix> + Send + Sync>;

fn both(split: &TokenSplit) -> Result<[Collective; 2]> {
    let (tokens, ranks) = (split.tokens(), split.ranks());
    if (1..ranks).contains(&tokens) {
        bail!(
            "{tokens} tokens cannot be split over {ranks} ranks in a candle model: candle drops the history of an empty \
             tensor, so a rank with no token would leave out a backward. Use at least {ranks} tokens"
        );
    }
    let (first, second) = (split.clone(), split.clone());
    Ok([
        Box::new(move |own| first.gather_owned(own)),
        Box::new(move |terms| second.reduce_scatter(terms)),
    ])
}

fn with_backward(x: &Tensor, forward: Collective, backward: Collective) -> Result<Tensor> {
    let (storage, shape) = apply(&forward, x)?;
    node([x; 2], storage, &shape, move |_, dy| {
        apply(&backward, dy).map(|(storage, shape)| Some(bridge::tensor(storage, &shape)))
    })
}

/// The elements of the result, and its shape.
fn apply(collective: &Collective, x: &Tensor) -> Result<(candle_core::Storage, Vec<usize>)> {
    let Some((&rows, others)) = x.dims().split_first() else {
        bail!("a collective cannot take a scalar")
    };
    let y = collective(bridge::matrix_as(x, [rows, others.iter().product()])?)?;
    Ok((bridge::copy_as(x.device(), y.view(), y.dtype())?, [&y.shape()[..1], others].concat()))
}
