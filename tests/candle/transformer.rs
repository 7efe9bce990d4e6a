//! The kernels of `nn` as candle's operations, against the same functions built from candle's own.

use devicemesh::candle::candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use devicemesh::candle::candle_nn::{self, VarBuilder};
use devicemesh::candle::{Blueprint, Linear, RmsNorm, ops};
use devicemesh::nn::{Attention, Sequences};

use super::assert_says;
use crate::training::support::{assert_close, noise};

type Operation<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

fn random(shape: &[usize], seed: usize) -> Result<Tensor> {
    Tensor::from_vec(noise(shape.iter().product(), seed), shape, &Device::Cpu)
}

/// The result, and then each input's gradient. The inputs lie transposed in memory.
fn results(shapes: &[&[usize]], dtype: DType, operation: Operation<'_>) -> Result<Vec<Vec<f32>>> {
    let flipped = |x: &Tensor| x.transpose(0, x.rank() - 1);
    let variable = |(seed, shape): (usize, &&[usize])| {
        Var::from_tensor(
            &flipped(&random(shape, seed)?)?
                .contiguous()?
                .to_dtype(DType::BF16)?
                .to_dtype(dtype)?,
        )
    };
    let variables = shapes.iter().enumerate().map(variable).collect::<Result<Vec<_>>>()?;
    let y = operation(&variables.iter().map(|x| flipped(x)).collect::<Result<Vec<_>>>()?)?;
    let gradients = (y.to_dtype(DType::F32)? * random(y.dims(), 9)?)?.sum_all()?.backward()?;
    let all = [&y].into_iter().chain(variables.iter().map(|x| gradients.get(x).unwrap()));
    all.map(|x| x.flatten_all()?.to_dtype(DType::F32)?.to_vec1()).collect()
}

#[track_caller]
fn assert_same(shapes: &[&[usize]], ours: Operation<'_>, theirs: Operation<'_>) -> Result<()> {
    let expected = results(shapes, DType::F32, theirs)?;
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 5e-2)] {
        for (found, expected) in results(shapes, dtype, ours)?.iter().zip(&expected) {
            assert_close(found, expected, tolerance);
        }
    }
    Ok(())
}

#[test]
fn the_norms_and_swiglu_are_those_of_candle() -> Result<()> {
    let (x, row): (&[usize], &[usize]) = (&[2, 5, 19], &[19]);
    assert_same(&[x, row], &|x| ops::rms_norm(&x[0], &x[1], 0.1), &|x| {
        candle_nn::ops::rms_norm_slow(&x[0], &x[1], 0.1)
    })?;
    assert_same(&[x, row, row], &|x| ops::layer_norm(&x[0], &x[1], &x[2], 0.1), &|x| {
        candle_nn::ops::layer_norm_slow(&x[0], &x[1], &x[2], 0.1)
    })?;
    assert_same(&[x, x], &|x| ops::swiglu(&x[0], &x[1]), &|x| x[0].silu()? * &x[1])?;
    // The kernels take neither this type nor this shape of weight.
    let wide = |shape| random(shape, 0)?.to_dtype(DType::F64);
    assert_eq!(ops::rms_norm(&wide(x)?, &wide(&[5, 1])?, 0.1)?.dims(), x);
    Ok(())
}

#[test]
fn attention_is_that_of_candle() -> Result<()> {
    let (attention, sequences) = (Attention::causal(4, 2, 3), Sequences::new([7, 7])?);
    let (queries, keys): (&[usize], &[usize]) = (&[2, 7, 4, 3], &[2, 7, 2, 3]);
    let ours = |x: &[Tensor]| ops::attention([&x[0], &x[1], &x[2]], attention, &sequences);
    assert_same(&[queries, keys, keys], &ours, &|x| {
        let repeated =
            |x: &Tensor| Tensor::stack(&[x, x], 3)?.reshape(queries)?.transpose(1, 2)?.contiguous();
        let scores =
            (x[0].transpose(1, 2)?.contiguous()?.matmul(&repeated(&x[1])?.t()?)? / 3_f64.sqrt())?;
        let masked = scores.broadcast_add(&Tensor::tril2(7, DType::F32, &Device::Cpu)?.log()?)?;
        candle_nn::ops::softmax(&masked, D::Minus1)?.matmul(&repeated(&x[2])?)?.transpose(1, 2)
    })?;
    let by_heads = random(&[2, 4, 7, 3], 0)?;
    assert_says(
        ours(&[by_heads.clone(), by_heads.clone(), by_heads]),
        "must have the shape [.., 4, 3]",
    );
    Ok(())
}

#[test]
fn the_fused_head_is_a_linear_layer_and_a_cross_entropy() -> Result<()> {
    let targets = Tensor::new(&[[3_i64, -100, 0], [10, 4, -1]], &Device::Cpu)?;
    let head = |x: &[Tensor]| {
        let tensors = [("weight".into(), x[1].clone()), ("bias".into(), x[2].clone())].into();
        Linear::new(5, 11, VarBuilder::from_tensors(tensors, x[0].dtype(), &Device::Cpu))
    };
    assert_same(
        &[&[2, 3, 5], &[11, 5], &[11]],
        &|x| ops::head_loss(&head(x)?, &x[0], &targets, 0.25),
        &|x| {
            let scores = head(x)?.forward(&x[0])?;
            let total = scores.exp()?.sum(D::Minus1)?.log()?;
            let own = scores
                .contiguous()?
                .gather(&targets.maximum(0_i64)?.unsqueeze(2)?, 2)?
                .squeeze(2)?;
            ((&total - own)? + (total.sqr()? * 0.25)?)? * targets.ge(0_i64)?.to_dtype(DType::F32)?
        },
    )?;
    let x = [random(&[2, 3, 5], 0)?, random(&[11, 5], 0)?, random(&[11], 0)?];
    assert_says(ops::head_loss(&head(&x)?, &x[0], &targets.t()?, 0.0), "does not fit targets");
    assert_says(ops::head_loss(&head(&x)?, &x[0], &(targets + 1.0)?, 0.0), "no token 11 among 11");
    Ok(())
}

#[test]
fn a_block_that_no_rank_has_a_row_for_gets_zero_gradients() {
    super::under_both(&[2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let expert = blueprint.block("expert", |vb| {
            Ok((RmsNorm::new(4, 0.1, vb.pp("norm"))?, Linear::new(4, 8, vb)?))
        })?;
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let none = Tensor::zeros((0, 4), DType::F32, trainer.device())?;
        let [gated, half] = trainer.run_many(&expert, [&none], |(norm, linear), [x], _| {
            let both = x.apply(norm)?.apply(linear)?;
            Ok([
                ops::swiglu(&both.narrow(1, 0, 4)?, &both.narrow(1, 4, 4)?)?,
                both.narrow(1, 4, 4)?,
            ])
        })?;
        trainer.backward(&(gated.sum_all()? + half.sum_all()?)?)?;
        assert_eq!(model.clip_grad_norm(1.0)?, 0.0);
        Ok(())
    });
}
