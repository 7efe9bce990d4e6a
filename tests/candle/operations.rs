//! candle's differentiable operations, and our replacements, against finite differences.
//!
//! Each faulty operation is listed with its fault, so a test fails when a release of candle mends one.
//! Then move it to the sound ones, and update the lists in `candle::ops` and in the manual.

use std::convert::identity;

use devicemesh::candle::candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use devicemesh::candle::candle_nn::{self as nn, RNN, loss, rotary_emb};
use devicemesh::candle::{Linear, ops};

use crate::training::support::{assert_close, noise};

/// What an operation's backward does, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Backward {
    Right,
    Fails,
    Missing,
    Wrong,
}

type Operation = fn(&[Tensor]) -> Result<Tensor>;
type Shapes = &'static [&'static [usize]];

const VECTOR: &[usize] = &[4];
const MATRIX: &[usize] = &[3, 4];
const SIGNAL: &[usize] = &[2, 4, 7];
const IMAGE: &[usize] = &[2, 2, 4, 4];
const ODD_IMAGE: &[usize] = &[2, 2, 5, 6];

/// Well below the distance between two inputs, so that no difference crosses a kink.
const STEP: f64 = 1.0 / 1024.0;

/// Shuffled values between -2 and 2, all different and none near 0. With `strided`, the first and the
/// last dimension are swapped in memory.
fn input(shape: &[usize], seed: usize, strided: bool) -> Result<Tensor> {
    let len: usize = shape.iter().product();
    let value = |index| ((index * 101 + seed * 7) % len) as f32 + 0.2 + 0.17 * seed as f32;
    let values = (0..len).map(|index| 4.0 * value(index) / len as f32 - 2.0);
    let x = Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?;
    if strided { x.transpose(0, shape.len() - 1)?.contiguous() } else { Ok(x) }
}

fn random_like(x: &Tensor, seed: usize) -> Result<Tensor> {
    Tensor::from_vec(noise(x.elem_count(), seed), x.shape(), x.device())
}

fn dot(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    (left.to_dtype(DType::F64)? * right.to_dtype(DType::F64)?)?.sum_all()
}

/// Compares the gradient for each input with central differences along random directions.
fn judge_in_layout(shapes: Shapes, operation: Operation, strided: bool) -> Result<Backward> {
    let loss = |inputs: &[Tensor]| {
        let restore =
            |x: &Tensor| if strided { x.transpose(0, x.rank() - 1) } else { Ok(x.clone()) };
        let y = operation(&inputs.iter().map(restore).collect::<Result<Vec<_>>>()?)?;
        dot(&y, &random_like(&y, 9)?)
    };
    let variable = |(seed, shape): (usize, &&[usize])| {
        Var::from_tensor(&input(shape, seed, strided)?).map(Var::into_inner)
    };
    let inputs = shapes.iter().enumerate().map(variable).collect::<Result<Vec<_>>>()?;
    let Ok(gradients) = loss(&inputs)?.backward() else { return Ok(Backward::Fails) };
    for (index, x) in inputs.iter().enumerate() {
        let Some(gradient) = gradients.get(x) else { return Ok(Backward::Missing) };
        for seed in 0..2 {
            let direction = random_like(x, seed)?;
            let moved = |by: f64| {
                let mut moved = Vec::from_iter(inputs.iter().map(Tensor::detach));
                moved[index] = (&moved[index] + (&direction * by)?)?;
                loss(&moved)?.to_scalar::<f64>()
            };
            let slope = (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP);
            let claimed = dot(gradient, &direction)?.to_scalar::<f64>()?;
            let agrees = (slope - claimed).abs() <= 0.01 * (1.0 + slope.abs());
            if !agrees {
                return Ok(Backward::Wrong);
            }
        }
    }
    Ok(Backward::Right)
}

/// The worse verdict of both layouts. A forward may refuse strided inputs, as some of candle's do.
fn judge(shapes: Shapes, operation: Operation) -> Result<Backward> {
    let strided = judge_in_layout(shapes, operation, true).unwrap_or(Backward::Right);
    Ok(judge_in_layout(shapes, operation, false)?.max(strided))
}

fn positive(x: &Tensor) -> Result<Tensor> {
    x + 3.0
}

/// Each row holds every value twice, so its extremes are tied and yet differentiable.
fn tied(x: &Tensor) -> Result<Tensor> {
    Tensor::cat(&[x, x], 1)
}

/// `[3, N]` positions in a row of 4, with repeats.
fn indexes<const N: usize>() -> Result<Tensor> {
    let positions = (0..3 * N as u32).map(|at| at * at / 3 % 4);
    Tensor::from_iter(positions, &Device::Cpu)?.reshape((3, N))
}

fn ids() -> Result<Tensor> {
    Tensor::new(&[2_u32, 0, 2], &Device::Cpu)
}

type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

fn rotate(rope: Rope, x: &Tensor) -> Result<Tensor> {
    let angles = input(&[4, 2], 0, false)?;
    rope(x, &angles.cos()?, &angles.sin()?)
}

/// A builder for a recurrent layer of 4 inputs, whose two matrices are `weights`.
fn recurrent(weights: &[Tensor]) -> Result<nn::VarBuilder<'static>> {
    let bias = Tensor::zeros(weights[0].dim(0)?, DType::F32, &Device::Cpu)?;
    let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].map(String::from);
    let tensors =
        names.into_iter().zip([weights[0].clone(), weights[1].clone(), bias.clone(), bias]);
    Ok(nn::VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu))
}

/// Rows of input shapes and an expression in the inputs `$x`, each with its source text as its name.
macro_rules! operations {
    ($x:ident: $($shapes:expr => $body:expr;)*) => {
        [$((stringify!($body), identity::<Shapes>(&$shapes), (|$x| $body) as Operation)),*]
    };
}

#[test]
fn candle_s_other_operations_have_the_right_backward() -> Result<()> {
    let sound = operations! { x:
        [MATRIX, MATRIX] => (&x[0] + &x[1])? * (&x[0] - &x[1])?;
        [MATRIX, MATRIX] => &x[0] / positive(&x[1])?;
        [MATRIX, MATRIX] => x[0].maximum(&x[1]);
        [MATRIX, MATRIX] => x[0].minimum(&x[1]);
        [MATRIX] => x[0].maximum(&x[0]);
        [MATRIX, MATRIX] => positive(&x[0])?.pow(&x[1]);
        [MATRIX, VECTOR] => x[0].broadcast_mul(&x[1])?.broadcast_sub(&x[1]);
        [MATRIX, MATRIX] => x[0].gt(0.0)?.where_cond(&x[0], &x[1]);
        [MATRIX] => x[0].affine(2.0, 1.0)?.neg();
        [MATRIX] => x[0].clamp(-1.0, 1.0);
        [MATRIX] => x[0].abs();
        [MATRIX] => x[0].exp();
        [MATRIX] => x[0].sin()? + x[0].cos()?;
        [MATRIX] => x[0].tanh();
        [MATRIX] => x[0].sqr();
        [MATRIX] => x[0].powf(3.0);
        [MATRIX] => positive(&x[0])?.log();
        [MATRIX] => positive(&x[0])?.sqrt();
        [MATRIX] => positive(&x[0])?.recip();
        [MATRIX] => x[0].erf();
        [MATRIX] => x[0].gelu();
        [MATRIX] => x[0].gelu_erf();
        [MATRIX] => x[0].relu();
        [MATRIX] => x[0].silu();
        [MATRIX] => (&x[0] * 100.0)?.silu()? / 100.0;
        [MATRIX] => x[0].elu(0.7);
        [MATRIX] => x[0].to_dtype(DType::F64)?.copy();
        [SIGNAL] => x[0].sum((0, 2));
        [SIGNAL] => x[0].mean_keepdim(1);
        [SIGNAL] => x[0].var(1);
        [SIGNAL] => x[0].max(1)? + x[0].min(1)?;
        [SIGNAL] => x[0].max_all()? + x[0].norm()?;
        [SIGNAL] => x[0].log_sum_exp((0, 2));
        [SIGNAL] => x[0].cumsum(1);
        [SIGNAL] => x[0].permute((2, 0, 1))?.reshape((14, 4))?.t();
        [SIGNAL] => x[0].narrow(2, 2, 3)?.get(1);
        [SIGNAL] => x[0].roll(2, 2)?.repeat((1, 2, 1));
        [SIGNAL] => x[0].flip(&[0, 2]);
        [SIGNAL] => x[0].pad_with_zeros(1, 1, 2)?.pad_with_same(2, 2, 1);
        [MATRIX, MATRIX] => Tensor::cat(&[&x[0], &x[1], &x[0]], 1);
        [MATRIX, MATRIX] => Tensor::stack(&[&x[0], &x[1]], 1);
        [MATRIX, &[3, 2]] => x[0].slice_scatter(&x[1], 1, 1);
        [MATRIX, &[2, 2]] => x[0].slice_assign(&[1..3, 1..3], &x[1]);
        [MATRIX] => x[0].gather(&indexes::<5>()?, 1);
        [MATRIX] => x[0].index_select(&ids()?, 1);
        [MATRIX] => x[0].embedding(&ids()?);
        [MATRIX, &[3, 3]] => x[0].index_add(&ids()?, &x[1], 1);
        [MATRIX] => Ok(x[0].sort_last_dim(true)?.0);
        [MATRIX, &[4, 2]] => x[0].matmul(&x[1]);
        [SIGNAL, &[2, 7, 3]] => x[0].matmul(&x[1]);
        [SIGNAL, &[7, 3]] => x[0].broadcast_matmul(&x[1]);
        [MATRIX, SIGNAL] => x[0].broadcast_matmul(&x[1]);
        [SIGNAL, &[7, 3]] => x[0].matmul(&x[1].broadcast_left(2)?);
        [MATRIX, SIGNAL] => x[0].broadcast_left(2)?.matmul(&x[1]);
        [SIGNAL, &[3, 7]] => nn::Linear::new(x[1].clone(), None).forward(&x[0]);
        [SIGNAL, &[4, 3]] => ops::matmul(&x[0].t()?, &x[1].broadcast_left(2)?);
        [MATRIX, VECTOR] => x[0].mv(&x[1])?.broadcast_mul(&x[1].dot(&x[1])?);
        [ODD_IMAGE, &[3, 2, 3, 3]] => x[0].conv2d(&x[1], 1, 1, 1, 1);
        [ODD_IMAGE, &[4, 1, 2, 3]] => x[0].conv2d(&x[1], 1, 1, 2, 2);
        [IMAGE, &[3, 2, 3, 3]] => x[0].conv2d(&x[1], 1, 2, 1, 1);
        [IMAGE, &[3, 2, 1, 1]] => x[0].conv2d(&x[1], 0, 1, 1, 1);
        [IMAGE, &[3, 2, 1, 1]] => x[0].conv2d(&x[1], 0, 2, 1, 1);
        [IMAGE, &[3, 2, 4, 4]] => x[0].conv2d(&x[1], 0, 1, 1, 1);
        [ODD_IMAGE, &[2, 3, 3, 2]] => x[0].conv_transpose2d(&x[1], 1, 1, 2, 1);
        [IMAGE, &[2, 3, 2, 2]] => x[0].conv_transpose2d(&x[1], 0, 0, 1, 2);
        [IMAGE] => x[0].avg_pool2d(2);
        [MATRIX] => nn::ops::softmax(&tied(&x[0])?, 1);
        [MATRIX] => nn::ops::log_softmax(&x[0], 0);
        [MATRIX] => nn::ops::sigmoid(&x[0]);
        [MATRIX] => nn::ops::hard_sigmoid(&(&x[0] * 2.0)?);
        [MATRIX] => nn::ops::leaky_relu(&x[0], 0.1);
        [MATRIX] => nn::ops::swiglu(&x[0]);
        [MATRIX] => nn::ops::mish(&x[0]);
        [MATRIX] => nn::ops::selu(&x[0], 1.7, 1.1);
        [IMAGE] => nn::ops::pixel_shuffle(&nn::ops::pixel_unshuffle(&x[0], 2)?.exp()?, 2);
        [IMAGE] => nn::ops::replication_pad2d(&x[0], 1);
        [&[2, 4, 4, 4]] => rotate(rotary_emb::rope_slow, &x[0]);
        [&[2, 4, 4, 4]] => rotate(rotary_emb::rope_i_slow, &x[0]);
        [SIGNAL, VECTOR] => nn::PReLU::new(x[1].clone(), false).forward(&x[0]);
        [SIGNAL, VECTOR, VECTOR] => nn::GroupNorm::new(x[1].clone(), x[2].clone(), 4, 2, 1e-5)?.forward(&x[0]);
        [SIGNAL, VECTOR, VECTOR] => {
            let (mean, variance) = (x[1].zeros_like()?, x[1].ones_like()?);
            nn::BatchNorm::new(4, mean, variance, x[1].clone(), x[2].clone(), 1e-5)?.forward_t(&x[0], true)
        };
        [&[2, 3, 4], &[8, 4], &[8, 2]] => {
            let lstm = nn::lstm(4, 2, Default::default(), recurrent(&x[1..])?)?;
            lstm.states_to_tensor(&lstm.seq(&x[0])?)
        };
        [&[2, 3, 4], &[6, 4], &[6, 2]] => {
            let gru = nn::gru(4, 2, Default::default(), recurrent(&x[1..])?)?;
            gru.states_to_tensor(&gru.seq(&x[0])?)
        };
        [MATRIX] => loss::cross_entropy(&x[0], &ids()?);
        [MATRIX, MATRIX] => loss::mse(&x[0], &x[1]);
        [MATRIX, MATRIX] => loss::huber(&x[0], &x[1], 1.0);
        [MATRIX, MATRIX] => loss::binary_cross_entropy_with_logit(&x[0], &x[1]);
        [MATRIX] => ops::cross_entropy(&x[0], &ids()?);
    };
    let mut surprises = Vec::new();
    for (name, shapes, operation) in sound {
        let found = judge(shapes, operation).map_err(|error| error.to_string());
        if found != Ok(Backward::Right) {
            surprises.push(format!("{name} on {shapes:?}: {found:?}"));
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
    Ok(())
}

/// Rows of a fault, input shapes, candle's operation and our replacement.
macro_rules! replacements {
    ($x:ident: $($fault:ident, $shapes:expr => $stock:expr, $ours:expr;)*) => {
        [$((stringify!($stock), Backward::$fault, identity::<Shapes>(&$shapes), [(|$x| $stock) as Operation, |$x| $ours])),*]
    };
}

#[test]
fn each_faulty_operation_has_a_replacement_with_its_result_and_the_right_backward() -> Result<()> {
    const HEADS: &[usize] = &[2, 4, 4, 4];
    let faulty = replacements! { x:
        Missing, [MATRIX, VECTOR] => nn::ops::rms_norm(&x[0], &x[1], 1e-5), ops::rms_norm(&x[0], &x[1], 1e-5);
        Missing, [MATRIX, VECTOR, VECTOR] =>
            nn::ops::layer_norm(&x[0], &x[1], &x[2], 1e-5), ops::layer_norm(&x[0], &x[1], &x[2], 1e-5);
        Missing, [MATRIX] => nn::ops::softmax_last_dim(&x[0]), ops::softmax_last_dim(&x[0]);
        Missing, [HEADS] => rotate(rotary_emb::rope, &x[0]), rotate(ops::rope, &x[0]);
        Missing, [HEADS] => rotate(rotary_emb::rope_i, &x[0]), rotate(ops::rope_i, &x[0]);
        Missing, [HEADS] => rotate(rotary_emb::rope_thd, &x[0]), rotate(ops::rope_thd, &x[0]);

        Wrong, [SIGNAL, &[3, 4, 3]] => x[0].conv1d(&x[1], 1, 1, 1, 1), ops::conv1d(&x[0], &x[1], 1, 1, 1, 1);
        Wrong, [SIGNAL, &[4, 2, 2]] => x[0].conv1d(&x[1], 1, 4, 2, 2), ops::conv1d(&x[0], &x[1], 1, 4, 2, 2);
        Fails, [ODD_IMAGE, &[3, 2, 3, 3]] => x[0].conv2d(&x[1], 1, 2, 1, 1), ops::conv2d(&x[0], &x[1], 1, 2, 1, 1);
        Fails, [&[1, 4, 7], &[4, 3, 3]] =>
            x[0].conv_transpose1d(&x[1], 0, 0, 1, 1, 1), ops::conv_transpose1d(&x[0], &x[1], 0, 0, 1, 1, 1);
        Fails, [SIGNAL, &[4, 3, 3]] =>
            x[0].conv_transpose1d(&x[1], 1, 2, 3, 2, 2), ops::conv_transpose1d(&x[0], &x[1], 1, 2, 3, 2, 2);

        Wrong, [IMAGE] => x[0].max_pool2d(2), ops::max_pool2d(&x[0], 2);
        Wrong, [ODD_IMAGE] => x[0].max_pool2d((2, 4)), ops::max_pool2d(&x[0], (2, 4));
        Wrong, [ODD_IMAGE] => x[0].avg_pool2d(2), ops::avg_pool2d(&x[0], 2);
        Fails, [ODD_IMAGE] => x[0].max_pool2d_with_stride(3, 2), ops::max_pool2d_with_stride(&x[0], 3, 2);
        Fails, [ODD_IMAGE] =>
            x[0].avg_pool2d_with_stride((3, 2), (1, 3)), ops::avg_pool2d_with_stride(&x[0], (3, 2), (1, 3));

        // The sum stands for a skip connection.
        Wrong, [SIGNAL] =>
            x[0].upsample_nearest1d(14)?.broadcast_add(&x[0].sum_keepdim(2)?),
            ops::upsample_nearest1d(&x[0], 14)?.broadcast_add(&x[0].sum_keepdim(2)?);
        Wrong, [IMAGE] =>
            x[0].upsample_nearest2d(8, 8)?.broadcast_add(&x[0].sum_keepdim((2, 3))?),
            ops::upsample_nearest2d(&x[0], 8, 8)?.broadcast_add(&x[0].sum_keepdim((2, 3))?);
        Fails, [SIGNAL] => x[0].upsample_nearest1d(10), ops::upsample_nearest1d(&x[0], 10);
        Fails, [ODD_IMAGE] => x[0].upsample_nearest2d(7, 4), ops::upsample_nearest2d(&x[0], 7, 4);
        Fails, [ODD_IMAGE] => x[0].upsample_bilinear2d(8, 4, false), ops::upsample_bilinear2d(&x[0], 8, 4, false);
        Fails, [ODD_IMAGE] => x[0].upsample_bilinear2d(5, 9, true), ops::upsample_bilinear2d(&x[0], 5, 9, true);
        Fails, [ODD_IMAGE] =>
            x[0].upsample_bilinear2d_with_scale(1.1, 1.6, false),
            ops::upsample_bilinear2d_with_scale(&x[0], 1.1, 1.6, false);

        Wrong, [MATRIX, &[3, 3]] =>
            x[0].scatter(&indexes::<3>()?, &x[1], 1), ops::scatter(&x[0], &indexes::<3>()?, &x[1], 1);
        Wrong, [MATRIX, MATRIX] =>
            x[0].scatter_add(&indexes::<4>()?, &x[1], 1), ops::scatter_add(&x[0], &indexes::<4>()?, &x[1], 1);
        Fails, [MATRIX, &[3, 5]] =>
            x[0].scatter_add(&indexes::<5>()?, &x[1], 1), ops::scatter_add(&x[0], &indexes::<5>()?, &x[1], 1);
        Wrong, [SIGNAL] => x[0].unfold(1, 2, 2), ops::unfold(&x[0], 1, 2, 2);
        Fails, [SIGNAL] => x[0].unfold(2, 3, 2), ops::unfold(&x[0], 2, 3, 2);

        Wrong, [MATRIX] => tied(&x[0])?.max(1), ops::max(&tied(&x[0])?, 1);
        Wrong, [MATRIX] => tied(&x[0])?.min(1), ops::min(&tied(&x[0])?, 1);
        Wrong, [MATRIX] => tied(&x[0])?.max_keepdim(1), ops::max_keepdim(&tied(&x[0])?, 1);
        Wrong, [MATRIX] => tied(&x[0])?.min_keepdim(1), ops::min_keepdim(&tied(&x[0])?, 1);

        Wrong, [MATRIX] => nn::ops::mish(&(&x[0] * 60.0)?)? / 60.0, ops::mish(&(&x[0] * 60.0)?)? / 60.0;
        Wrong, [MATRIX] =>
            nn::ops::selu(&(&x[0] * 60.0)?, 1.7, 1.1)? / 60.0, ops::selu(&(&x[0] * 60.0)?, 1.7, 1.1)? / 60.0;
    };
    let mut surprises = Vec::new();
    for (name, fault, shapes, [stock, ours]) in faulty {
        let found = [judge(shapes, stock)?, judge(shapes, ours)?];
        if found != [fault, Backward::Right] {
            surprises
                .push(format!("{name}: candle's and ours are {found:?}, not [{fault:?}, Right]"));
        }
        let inputs = shapes.iter().enumerate().map(|(seed, shape)| input(shape, seed, false));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let (expected, found) = (stock(&inputs)?, ours(&inputs)?);
        assert_eq!(found.dims(), expected.dims(), "{name}");
        assert_close(&found.flatten_all()?.to_vec1()?, &expected.flatten_all()?.to_vec1()?, 1e-4);

        // A rank's share of a batch of signals or images may be empty.
        if shapes[0].len() > 2 && fault != Backward::Missing {
            let mut inputs = inputs
                .iter()
                .map(|x| Var::from_tensor(x).map(Var::into_inner))
                .collect::<Result<Vec<_>>>()?;
            inputs[0] = inputs[0].narrow(0, 0, 0)?;
            let empty = ours(&inputs).and_then(|y| y.sum_all()?.backward().map(|_| y));
            let shape = empty.map(|y| y.dims().to_vec()).map_err(|error| error.to_string());
            if shape != Ok([&[0], &expected.dims()[1..]].concat()) {
                surprises.push(format!("{name}: ours gives {shape:?} for an empty batch"));
            }
        }
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
    Ok(())
}

#[test]
fn two_of_candle_s_results_are_wrong_for_a_batch_and_ours_are_not() -> Result<()> {
    type Layer = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let stock_linear: Layer = |x, weight| nn::Linear::new(weight.clone(), None).forward(&x.t()?);
    let cases: [(&[usize], Layer, Layer); 3] = [
        (MATRIX, stock_linear, |x, weight| ops::matmul(&x.t()?, &weight.t()?.broadcast_left(2)?)),
        (MATRIX, stock_linear, |x, weight| {
            let tensors = [("weight".into(), weight.clone())].into();
            Linear::no_bias(4, 3, nn::VarBuilder::from_tensors(tensors, DType::F32, x.device()))?
                .forward(&x.t()?)
        }),
        (
            &[4, 3, 3],
            |x, kernel| x.conv_transpose1d(kernel, 0, 0, 1, 1, 1),
            |x, kernel| ops::conv_transpose1d(x, kernel, 0, 0, 1, 1, 1),
        ),
    ];
    for (shape, stock, ours) in cases {
        let (x, weight) = (input(SIGNAL, 0, false)?, input(shape, 1, false)?);
        let alone = |sample| stock(&x.narrow(0, sample, 1)?, &weight);
        let expected = Tensor::cat(&[alone(0)?, alone(1)?], 0)?;
        let error =
            |layer: Layer| (layer(&x, &weight)? - &expected)?.abs()?.max_all()?.to_scalar::<f32>();
        assert!(
            error(stock)? > 0.1 && error(ours)? < 1e-4,
            "{} and {}",
            error(stock)?,
            error(ours)?
        );
    }
    Ok(())
}

#[test]
fn upsampling_beside_a_skip_connection_keeps_both_gradients() -> Result<()> {
    let x = Var::ones((1, 1, 1, 1), DType::F32, &Device::Cpu)?;
    let loss = (ops::upsample_nearest2d(&x, 2, 2)?.sum_all()? + (x.sum_all()? * 3.0)?)?;
    assert_eq!(loss.backward()?.get(&x).unwrap().sum_all()?.to_scalar::<f32>()?, 7.0);
    Ok(())
}

#[test]
fn replacements_refuse_impossible_arguments() -> Result<()> {
    let (signal, image) = (input(SIGNAL, 0, false)?, input(IMAGE, 0, false)?);
    let refusals = [
        (ops::max_pool2d(&image, 5), "windows of 5"),
        (ops::avg_pool2d_with_stride(&image, 2, 0), "a step of 0"),
        (ops::conv2d(&image, &image, 0, 0, 1, 1), "none may be 0"),
        (ops::conv1d(&signal, &signal, 0, 1, 2, 1), "does not fit"),
        (ops::conv_transpose1d(&signal, &signal, 0, 0, 1, 1, 1), "4 channels does not fit"),
        (ops::upsample_nearest1d(&signal.narrow(2, 0, 0)?, 2), "is empty"),
    ];
    refusals.into_iter().for_each(|(result, words)| super::assert_says(result, words));
    Ok(())
}
