//! The norms, SwiGLU and attention of [`nn`](crate::nn), as operations with a backward.

use candle_core::{D, Result, Tensor, bail};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow};

use crate::candle::bridge::{self, has_kernels, lend, like};
use crate::candle::node::node_of_three;
use crate::device::DType;
use crate::nn::raw::{self, AttentionResults, Normalization};
use crate::nn::{Attention, Factor, Sequences};

/// Divides the last dimension by its root mean square, and multiplies it by `alpha`.
pub fn rms_norm(x: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    if fits_kernel(x, &[alpha]) { norm(x, alpha, None, eps) } else { rms_norm_slow(x, alpha, eps) }
}

/// Gives the last dimension the mean 0 and the variance 1, multiplies it by `alpha`, and adds `beta`.
pub fn layer_norm(x: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    match fits_kernel(x, &[alpha, beta]) {
        true => norm(x, alpha, Some(beta), eps),
        false => layer_norm_slow(x, alpha, beta, eps),
    }
}

/// candle's slow forms also take other types and devices, and parameters that broadcast.
fn fits_kernel(x: &Tensor, parameters: &[&Tensor]) -> bool {
    let is_row =
        |parameter: &&Tensor| parameter.rank() == 1 && x.dims().ends_with(parameter.dims());
    x.dims().last().is_some_and(|&width| width > 0)
        && has_kernels(&[x])
        && has_kernels(parameters)
        && parameters.iter().all(is_row)
}

fn norm(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, eps: f32) -> Result<Tensor> {
    let (width, centred) = (x.dim(D::Minus1)?, bias.is_some());
    let (norm, inputs) =
        (Normalization { width, eps, centred }, [x, weight, bias.unwrap_or(weight)]);
    let y = lend(inputs, |[values, weight, bias]| {
        bridge::storage(x.device(), like(values), |y| {
            Ok(norm.forward(y, values, weight, centred.then_some(bias))?)
        })
    })?;
    let [x, weight, bias] = inputs.map(Tensor::detach);
    node_of_three(inputs, y, inputs[0].dims(), move |_, dy| {
        let [dx, d_weight, d_bias] = lend([&x, dy, &weight], |[values, dy, weight]| {
            let outputs = [like(values), (DType::F32, width), (DType::F32, width)];
            bridge::storages(x.device(), outputs, |[dx, d_weight, d_bias]| {
                if centred {
                    raw::add_rows(d_bias, Factor::new(dy, [dy.len() / width, width])?)?;
                }
                Ok(norm.backward(dx, Some(d_weight), [values, dy], weight)?)
            })
        })?;
        let d_weight = bridge::tensor(d_weight, &[width]).to_dtype(weight.dtype())?;
        let d_bias =
            centred.then(|| bridge::tensor(d_bias, &[width]).to_dtype(bias.dtype())).transpose()?;
        Ok([Some(bridge::tensor(dx, x.dims())), Some(d_weight), d_bias])
    })
}

/// `silu(gate) * up`, for tensors of one shape, in `f32` or `bf16`. It keeps nothing but its inputs.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    if gate.dims() != up.dims() {
        bail!("swiglu needs two tensors of one shape, not {:?} and {:?}", gate.dims(), up.dims());
    }
    let y = lend([gate, up], |inputs| {
        bridge::storage(gate.device(), like(inputs[0]), |y| Ok(raw::swiglu(y, inputs)?))
    })?;
    let kept = [gate.detach(), up.detach()];
    node_of_three([gate, up, up], y, gate.dims(), move |_, dy| {
        let gradients = lend([&kept[0], &kept[1], dy], |inputs| {
            bridge::storages(dy.device(), [like(inputs[0]); 2], |outputs| {
                Ok(raw::swiglu_backward(outputs, inputs)?)
            })
        })?;
        let [d_gate, d_up] = gradients.map(|gradient| Some(bridge::tensor(gradient, dy.dims())));
        Ok([d_gate, d_up, None])
    })
}

/// [`Attention`] of queries, keys and values in `f32` or `bf16`, in memory that is linear in the length.
///
/// Each has the shape `[.., heads, head_width]`, whose leading dimensions hold the tokens of `sequences` in order. So a
/// batch is `[batch, positions, heads, head_width]`, with no transposing. The result has the shape of the queries.
pub fn attention(
    [q, k, v]: [&Tensor; 3],
    attention: Attention,
    sequences: &Sequences,
) -> Result<Tensor> {
    let Attention { heads, key_heads, head_width, .. } = attention;
    for (input, heads, role) in
        [(q, heads, "queries"), (k, key_heads, "keys"), (v, key_heads, "values")]
    {
        if !input.dims().ends_with(&[heads, head_width]) {
            bail!(
                "attention's {role} must have the shape [.., {heads}, {head_width}], not {:?}",
                input.dims()
            );
        }
    }
    let mut log_sums = None;
    let output = lend([q, k, v], |inputs| {
        bridge::storage(q.device(), like(inputs[0]), |output| {
            log_sums = Some(attention.attend(output, inputs, sequences)?);
            Ok(())
        })
    })?;
    let (log_sums, sequences) = (log_sums.expect("the closure has run"), sequences.clone());
    let kept = [q, k, v].map(Tensor::detach);
    node_of_three([q, k, v], output, q.dims(), move |output, dy| {
        let [q, k, v] = &kept;
        let [dq, dk, dv] = lend([q, k, v, output, dy], |[queries, keys, values, output, dy]| {
            let (inputs, results) = (
                [queries, keys, values],
                AttentionResults { output, log_sums: log_sums.view(), dy },
            );
            bridge::storages(q.device(), inputs.map(like), |gradients| {
                Ok(attention.attend_backward(gradients, inputs, results, &sequences)?)
            })
        })?;
        Ok([(dq, q), (dk, k), (dv, v)]
            .map(|(gradient, input)| Some(bridge::tensor(gradient, input.dims()))))
    })
}
