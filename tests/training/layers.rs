//! The layers: known values forward, and finite differences backward.

use devicemesh::ErrorKind::Invalid;
use devicemesh::model::{Init, Units};
use devicemesh::nn::Activation::{Relu, Silu};
use devicemesh::nn::{Embedding, Linear, Loss, Matrix, Tokens};
use devicemesh::{DataParallel, Device, DeviceMesh, Hsdp, Result};

use crate::common::assert_error;
use crate::training::support::{assert_close, descend, hsdp, noise, on_mesh, read, weights};

const ROWS: usize = 5;

fn values(matrix: &Matrix) -> Result<Vec<f32>> {
    Ok(matrix.to_array()?.into_iter().collect())
}

fn random(device: &Device, shape: [usize; 2], seed: usize) -> Result<Matrix> {
    Matrix::from_slice(device, shape, &noise(shape[0] * shape[1], seed))
}

/// Checks `gradient` against central differences of `loss` around `point`.
#[track_caller]
fn assert_slope(gradient: &[f32], point: &[f32], loss: impl Fn(&[f32]) -> Result<f64>) {
    const STEP: f32 = 5e-3;
    let slope = |index: usize| {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = point.to_vec();
            moved[index] += step;
            loss(&moved).unwrap()
        });
        (above - below) as f32 / (2.0 * STEP)
    };
    assert!(gradient.iter().any(|slope| slope.abs() > 0.02), "too flat to tell: {gradient:?}");
    assert_close(gradient, &Vec::from_iter((0..point.len()).map(slope)), 2e-4);
}

/// Checks the gradient of a function of one matrix, which returns its value and that gradient.
#[track_caller]
fn assert_input_slope(
    x: &Matrix,
    function: impl Fn(&Matrix) -> Result<(f64, Matrix)>,
) -> Result<()> {
    let loss = |moved: &[f32]| Ok(function(&Matrix::from_slice(x.device(), x.shape(), moved)?)?.0);
    assert_slope(&values(&function(x)?.1)?, &values(x)?, loss);
    Ok(())
}

/// Checks the gradients that one call of `learn` gives the parameters. It returns the loss.
#[track_caller]
fn assert_param_slopes(model: &Hsdp, learn: impl Fn() -> Result<f64>) -> Result<()> {
    for param in model.units().params().iter().map(|param| param.id()) {
        let point = read(model, param)?;
        let mut gradient = Vec::new();
        model.zero_grad()?;
        learn()?;
        model.update(&mut |shard| {
            let pieces = shard.pieces.iter().filter(|piece| piece.param == param);
            for piece in pieces {
                gradient = shard.gradient.slice(piece.range.clone())?.to_vec()?;
            }
            Ok(())
        })?;
        assert_slope(&gradient, &point, |moved| {
            model.write(param, moved.into()).and_then(|()| learn())
        });
        model.write(param, point.as_slice().into())?;
    }
    Ok(())
}

fn with_gradient(loss: Loss) -> Result<(f64, Matrix)> {
    Ok((loss.value()?, loss.into_gradient()))
}

#[test]
fn losses_and_activations_have_the_right_slopes() {
    on_mesh(&[1], |mesh| {
        let (x, target) =
            (random(mesh.device(), [ROWS, 7], 1)?, random(mesh.device(), [ROWS, 7], 2)?);
        let labels = Tokens::new(mesh.device(), [6u8, 0, 3, 3, 1])?;
        assert_input_slope(&x, |x| with_gradient(Loss::mean_squared_error(x, &target)?))?;
        assert_input_slope(&x, |x| with_gradient(Loss::cross_entropy(x, &labels)?))?;
        for function in [Relu, Silu] {
            assert_input_slope(&x, |x| {
                let loss = Loss::mean_squared_error(&function.forward(x)?, &target)?;
                Ok((loss.value()?, function.backward(x, loss.gradient())?))
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_linear_layer_has_the_right_slopes() {
    on_mesh(&[1], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("layer");
        let layer = Linear::new(&mut units, unit, "layer", 4, 3);
        let model = hsdp(mesh, units)?;
        let (x, target) =
            (random(mesh.device(), [ROWS, 4], 1)?, random(mesh.device(), [ROWS, 3], 2)?);
        let learn = |x: &Matrix| {
            model.backward(unit, |params, grads| {
                let loss = Loss::mean_squared_error(&layer.forward(params, x)?, &target)?;
                Ok((loss.value()?, layer.backward(params, grads, x, loss.gradient())?))
            })
        };
        assert_input_slope(&x, learn)?;
        Ok(assert_param_slopes(&model, || Ok(learn(&x)?.0))?)
    });
}

#[test]
fn an_embedding_and_its_tied_head_have_the_right_slopes() {
    on_mesh(&[1], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("table");
        let table = Embedding::new(&mut units, unit, "table", [6, 3], Init::Uniform { bound: 1.0 });
        let model = hsdp(mesh, units)?;
        let tokens = Tokens::new(mesh.device(), [5u8, 2, 0, 2, 2])?;
        let labels = Tokens::new(mesh.device(), [1u8, 4, 0, 3, 5])?;
        let learn = || {
            model.backward(unit, |params, grads| {
                let x = table.forward(params, &tokens)?;
                let loss = Loss::cross_entropy(&table.head().forward(params, &x)?, &labels)?;
                let dx = table.head().backward(params, grads, &x, loss.gradient())?;
                table.backward(grads, &tokens, &dx).and(loss.value())
            })
        };
        Ok(assert_param_slopes(&model, learn)?)
    });
}

#[test]
fn known_values() {
    on_mesh(&[1], |mesh| {
        let mut x = Matrix::from_slice(mesh.device(), [1, 3], &[-1000.0, 1.0, 1000.0])?;
        assert_eq!(values(&Relu.forward(&x)?)?, [0.0, 1.0, 1000.0]);
        assert_close(&values(&Silu.forward(&x)?)?, &[0.0, 0.731_058_6, 1000.0], 1e-6);
        assert_eq!(Loss::cross_entropy(&x, &Tokens::new(mesh.device(), [1u8])?)?.value()?, 999.0);
        x.add(&Relu.forward(&x)?)?;
        x.scale(0.5)?;
        assert_eq!(values(&x)?, [-500.0, 1.0, 1000.0]);
        Ok(())
    });
}

#[test]
fn a_rank_with_no_rows_gives_a_zero_gradient() {
    on_mesh(&[1], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("layer");
        let layer = Linear::new(&mut units, unit, "layer", 4, 4);
        let model = hsdp(mesh, units)?;
        // The first step leaves values in the gradient's buffer.
        for rows in [3, 0] {
            let (x, before) = (random(mesh.device(), [rows, 4], 1)?, weights(&model)?);
            model.backward(unit, |params, grads| {
                layer.backward(params, grads, &x, &layer.forward(params, &x)?)
            })?;
            descend(&model)?;
            assert_eq!(weights(&model)? == before, rows == 0);
        }
        Ok(())
    });
}

#[test]
fn wrong_shapes_and_tokens_are_refused() {
    on_mesh(&[1], |mesh| {
        let (device, mut units) = (mesh.device(), Units::new());
        let unit = units.add_unit("table");
        let table = Embedding::new(&mut units, unit, "table", [6, 3], Init::Constant(0.0));
        let (model, x, six) =
            (hsdp(mesh, units)?, random(device, [1, 4], 0)?, Tokens::new(device, [6u8])?);
        let head = model.evaluate(unit, |params| table.head().forward(params, &x));
        assert_error(head, Invalid, "must have shape [1, 3], not [1, 4]");
        let rows = model.evaluate(unit, |params| table.forward(params, &six));
        assert_error(rows, Invalid, "no token 6 among 6");
        assert_error(Loss::cross_entropy(&x, &six), Invalid, "no token 6 among 4");
        assert_error(
            Loss::mean_squared_error(&x, &random(device, [4, 1], 0)?),
            Invalid,
            "the target",
        );
        assert_error(Matrix::from_slice(device, [2, 2], &[0.0]), Invalid, "1 values");
        assert_error(x.reshape([usize::MAX, 2]), Invalid, "overflows");
        Ok(())
    });
}

#[test]
fn products_of_matrices_and_their_transposes() {
    on_mesh(&[1], |mesh| {
        let device = mesh.device();
        let a = Matrix::from_slice(device, [2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?;
        let b = Matrix::from_slice(device, [3, 1], &[1.0, 0.0, -2.0])?;
        assert_eq!(values(&Matrix::product(&a, &b)?)?, [-5.0, -8.0]);
        assert_eq!(Matrix::product(b.t(), a.t())?.to_array()?, ndarray::array![[-5.0, -8.0]]);
        assert_eq!(a.norm()?, 91f64.sqrt());

        let gram = Matrix::product(&a, a.t())?;
        let mut twice = gram.try_clone()?;
        twice.add_product(&a, a.t())?;
        assert_eq!(values(&gram)?, [14.0, 32.0, 32.0, 77.0]);
        assert_eq!(values(&twice)?, [28.0, 64.0, 64.0, 154.0]);
        // The next two matrices reuse this memory.
        drop((gram, twice));
        let (mut zeros, empty) = (Matrix::zeros(device, [1, 4])?, Matrix::zeros(device, [0, 2])?);
        assert_eq!(values(&Matrix::product(empty.t(), &empty)?)?, [0.0; 4]);
        assert_eq!((zeros.norm()?, empty.norm()?), (0.0, 0.0));

        assert_error(Matrix::product(&a, &a), Invalid, "cannot multiply [2, 3] by [2, 3]");
        assert_error(zeros.add_product(&a, a.t()), Invalid, "to Matrix([1, 4]");
        Ok(())
    });
}

/// The gradients of an embedding with these tokens and of a bias, after two backwards.
pub fn sums_of_rows(
    mesh: &DeviceMesh,
    tokens: &[usize],
    width: usize,
    dy: &[f32],
) -> Result<Vec<f32>> {
    let mut units = Units::new();
    let unit = units.add_unit("only");
    let table = Embedding::new(&mut units, unit, "table", [50, width], Init::Constant(0.0));
    let linear = Linear::new(&mut units, unit, "linear", 1, width);
    units.freeze(linear.weight());
    let (model, rows) = (hsdp(mesh, units)?, tokens.len());
    let x = Matrix::from_slice(mesh.device(), [rows, 1], &vec![0.0; rows])?;
    let dy = Matrix::from_slice(mesh.device(), [rows, width], dy)?;
    let tokens = Tokens::new(mesh.device(), tokens.iter().copied())?;
    for _ in 0..2 {
        model.backward(unit, |_, grads| {
            table.backward(grads, &tokens, &dy)?;
            linear.backward_params(grads, &x, &dy)
        })?;
    }
    let mut sums = Vec::new();
    model.update(&mut |shard| {
        for piece in &*shard.pieces {
            sums.extend(shard.gradient.slice(piece.range.clone())?.to_vec::<f32>()?);
        }
        Ok(())
    })?;
    Ok(sums)
}

#[track_caller]
fn assert_relatively_close(found: impl Into<f64>, exact: f64) {
    let found = found.into();
    assert!((found / exact - 1.0).abs() < 5e-6, "{found:e} is not {exact:e}");
}

#[test]
fn many_low_scores_add_up_to_a_loss_and_a_gradient() {
    const LOW: usize = 49_152;
    on_mesh(&[1], |mesh| {
        // The target's score is the highest, at either end; or another score is, and the target's is low.
        for (low, highest, target) in
            [(-17.0, 0, 0), (-17.0, LOW, LOW), (-50.0, 0, 0), (-17.0, 0, 9)]
        {
            let mut scores = vec![low; LOW + 1];
            scores[highest] = 0.0;
            let matrix = Matrix::from_slice(mesh.device(), [1, LOW + 1], &scores)?;
            let loss = Loss::cross_entropy(&matrix, &Tokens::new(mesh.device(), [target])?)?;
            let (each, gradient) = (f64::from(low).exp(), values(loss.gradient())?);
            let rest = LOW as f64 * each;
            assert_relatively_close(loss.value()?, rest.ln_1p() - f64::from(scores[target]));
            assert_relatively_close(gradient[1], each / (1.0 + rest));
            let at_highest = if target == highest { -rest } else { 1.0 };
            assert_relatively_close(gradient[highest], at_highest / (1.0 + rest));
            if (low, target) == (-17.0, 0) {
                assert_eq!(format!("{:.3e}", loss.value()?), "2.033e-3");
            }
        }
        Ok(())
    });
}

#[test]
fn a_short_row_s_loss_is_right_however_sure_the_target_is() {
    on_mesh(&[1], |mesh| {
        for low in (1..=30).map(|gap| -(gap as f32)) {
            let scores =
                Matrix::from_slice(mesh.device(), [1, 256], &[&[0.0][..], &[low; 255]].concat())?;
            let loss = Loss::cross_entropy(&scores, &Tokens::new(mesh.device(), [0])?)?;
            let (rest, slope) = (255.0 * f64::from(low).exp(), values(loss.gradient())?[0]);
            let ratios = [loss.value()? / rest.ln_1p(), f64::from(slope) / (-rest / (1.0 + rest))];
            assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() < 1.1e-4), "{ratios:?} at {low}");
        }
        Ok(())
    });
}

#[test]
fn other_long_sums_keep_their_small_terms() {
    const TERMS: usize = 20_000;
    // Its square, added to 1 in f32, gives 1.
    const SMALL: f32 = 2e-4;
    let after_a_one = |small| [vec![1.0], vec![small; TERMS - 1]].concat();
    let exact = 1.0 + (TERMS - 1) as f64 * f64::from(SMALL * SMALL);
    on_mesh(&[1], |mesh| {
        let y = Matrix::from_slice(mesh.device(), [1, TERMS], &after_a_one(SMALL))?;
        let loss = Loss::mean_squared_error(&y, &Matrix::zeros(mesh.device(), y.shape())?)?;
        assert_relatively_close(loss.value()?, exact / TERMS as f64);

        let sums = sums_of_rows(mesh, &[7; TERMS], 1, &after_a_one(SMALL * SMALL))?;
        let (of_token, of_bias) = (sums[7], sums[50]);
        assert_relatively_close(of_token, 2.0 * exact);
        assert_relatively_close(of_bias, 2.0 * exact);
        Ok(())
    });
}
