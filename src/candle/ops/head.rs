//! The fused head of [`nn`](crate::nn), as an operation with a backward.

use candle_core::{Result, Storage, Tensor, bail};

use crate::candle::node::node_of_three;
use crate::candle::weight::Weight;
use crate::candle::{Linear, bridge};
use crate::device::{DType, View, ViewMut};
use crate::model::Write;
use crate::nn::raw::{Head, HeadBackward, add_rows, multiply};
use crate::nn::{Factor, Targets};

/// Each token's `-log softmax(head(x))[target] + z_loss * log(sum(exp(head(x))))²`, in `f32` and in the shape of
/// `targets`, which is that of `x` without its last dimension. A token whose target is negative is ignored, and its loss is 0.
///
/// Scores exist for only [some rows](crate::nn::HeadLoss) at a time, so backward computes them again. `targets` may be on the CPU
/// although `x` is on a GPU, and the host then need not wait for them.
pub fn head_loss(head: &Linear, x: &Tensor, targets: &Tensor, z_loss: f32) -> Result<Tensor> {
    let Some((&width, _)) = x.dims().split_last().filter(|(_, leading)| *leading == targets.dims())
    else {
        bail!("an input of shape {:?} does not fit targets of shape {:?}", x.dims(), targets.dims())
    };
    if let Weight::Lent(weight) = &head.weight {
        weight.expect_whole("head_loss")?;
    }
    let id = |id: i64| (id >= 0).then(|| u32::try_from(id).unwrap_or(u32::MAX));
    let ids = bridge::ids_on_host(targets)?.into_iter().map(id);
    let x_dense = x.detach().contiguous()?;
    let loss = Loss {
        targets: bridge::lend([&x_dense], |[x]| Ok(Targets::new(&x.device(), ids)?))?,
        x: x_dense,
        shape: [targets.elem_count(), width],
        head: head.clone(),
        z_loss,
    };
    let losses = loss.with_head(|head, x| Ok(head.run(x, &loss.targets, None)?))?;
    let losses = bridge::copy_as(x.device(), losses.0.view(), DType::F32)?;

    // A lent weight's gradient goes straight to the strategy, so the anchor stands in for that weight.
    let trained = match &head.weight {
        Weight::Lent(weight) => weight.register_use()?,
        Weight::Owned(weight) => Some(weight).filter(|weight| weight.track_op()),
    };
    let (inputs, is_trained) =
        ([x, trained.unwrap_or(x), head.bias.as_ref().unwrap_or(x)], trained.is_some());
    node_of_three(inputs, losses, targets.dims(), move |_, dy| loss.backward(dy, is_trained))
}

/// What backward needs.
struct Loss {
    head: Linear,
    x: Tensor,
    /// The rows and columns of `x`.
    shape: [usize; 2],
    targets: Targets,
    z_loss: f32,
}

impl Loss {
    /// Lends the head's values, and the input.
    fn with_head<T>(&self, compute: impl FnOnce(Head<'_>, Factor<'_>) -> Result<T>) -> Result<T> {
        let bias = self.head.bias.as_ref();
        let with_weight = |weight: View<'_>, shape: (usize, usize)| {
            bridge::lend([&self.x, bias.unwrap_or(&self.x)], |[x, values]| {
                let (weight, bias) = (Factor::new(weight, shape.into())?, bias.map(|_| values));
                compute(
                    Head { weight, bias, z_loss: self.z_loss, part: None },
                    Factor::new(x, self.shape)?,
                )
            })
        };
        match &self.head.weight {
            Weight::Lent(weight) => {
                weight.read(|values| with_weight(values, weight.shape.dims2()?))
            }
            Weight::Owned(weight) => {
                bridge::lend([weight], |[values]| with_weight(values, weight.dims2()?))
            }
        }
    }

    /// The gradients of the input, of a weight that the layer owns, and of the bias.
    fn backward(&self, dy: &Tensor, is_trained: bool) -> Result<[Option<Tensor>; 3]> {
        let mut others = None;
        let mut run = |d_weight: Option<(ViewMut<'_>, Write)>| {
            self.gradients(dy, d_weight).map(|found| others = Some(found))
        };
        let d_weight = match &self.head.weight {
            _ if !is_trained => run(None).map(|()| None)?,
            Weight::Lent(weight) => {
                weight.write_gradient(|sum, write| run(Some((sum, write)))).map(|()| None)?
            }
            Weight::Owned(weight) => {
                let sum = bridge::storage(dy.device(), (DType::F32, weight.elem_count()), |sum| {
                    run(Some((sum, Write::Add)))
                })?;
                Some(bridge::tensor(sum, weight.dims()).to_dtype(weight.dtype())?)
            }
        };
        let [dx, d_bias] = others.expect("each arm has run the closure");
        let d_bias = self
            .head
            .bias
            .as_ref()
            .map(|bias| bridge::tensor(d_bias, bias.dims()).to_dtype(bias.dtype()));
        Ok([Some(bridge::tensor(dx, self.x.dims())), d_weight, d_bias.transpose()?])
    }

    /// Writes the weight's gradient, and returns those of the input and of the bias.
    fn gradients(
        &self,
        dy: &Tensor,
        mut d_weight: Option<(ViewMut<'_>, Write)>,
    ) -> Result<[Storage; 2]> {
        self.with_head(|head, x| {
            let outputs = [bridge::like(x.values), (DType::F32, head.weight.shape[0])];
            bridge::storages(dy.device(), outputs, |[mut dx, mut d_bias]| {
                bridge::lend([dy], |[weights]| {
                    let backward = HeadBackward {
                        dx: dx.view_mut(),
                        weights: Some(weights),
                        write_gradients: &mut |x, d_scores| {
                            if let Some((sum, write)) = &mut d_weight {
                                multiply(
                                    (sum.view_mut(), std::mem::replace(write, Write::Add)),
                                    d_scores.t(),
                                    x.into(),
                                )?;
                            }
                            head.bias
                                .map_or(Ok(()), |_| add_rows(d_bias.view_mut(), d_scores.into()))
                        },
                    };
                    Ok(head.run(x, &self.targets, Some(backward)).map(drop)?)
                })
            })
        })
    }
}
