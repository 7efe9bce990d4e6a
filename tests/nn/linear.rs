//! Linear layers, their low-rank adapters, and embeddings.

use devicemesh::model::{Init, Units};
use devicemesh::ndarray::{Array2, ArrayView2};
use devicemesh::nn::{
    Dropout, Embedding, Linear, LoraLinear, Matrix, Randomness, Sequences, Tokens,
};
use devicemesh::{DType, DataParallel};

use super::tape::{Number, dot};
use super::{Operands, trials, values};
use crate::training::support::{hsdp, on_mesh, read};

/// `x weightᵀ + bias`, where the rows have `inputs` elements.
pub(super) fn affine(
    x: &[Number],
    weight: &[Number],
    bias: Option<&Vec<Number>>,
    inputs: usize,
) -> Vec<Number> {
    let output = |row, (index, weights)| {
        bias.map_or(Number::new(0.0), |bias| bias[index]) + dot(row, weights)
    };
    x.chunks(inputs)
        .flat_map(|row| weight.chunks(inputs).enumerate().map(move |it| output(row, it)))
        .collect()
}

#[test]
fn a_linear_layer_matches_its_formula() {
    trials(4, |mut trial, _| {
        let [rows, inputs, outputs] = [40, 70, 70].map(|most| trial.size(most));
        let layer = Linear::new(&mut trial.units, trial.unit, "layer", inputs, outputs);
        let ours = |Operands { params, grads, inputs: [x], dy, .. }: Operands<'_, '_, 1>| {
            Ok((values(&layer.forward(params, x)?)?, [layer.backward(params, grads, x, dy)?]))
        };
        trial.compare([[rows, inputs]], [rows, outputs], ours, |[x], weights| {
            affine(x, &weights[0], weights.get(1), inputs)
        })
    });
}

#[test]
fn a_long_inner_dimension_is_summed_whole_in_every_form() {
    const INNER: usize = 40_001;

    on_mesh(&[1], |mesh| {
        // Small whole numbers, so that any order of adding is exact.
        let array = |rows, modulus| {
            Array2::from_shape_fn((rows, INNER), |(row, at)| ((row + at * at) % modulus) as f32)
        };
        let upload = |array: ArrayView2<'_, f32>| {
            Matrix::from_slice(
                mesh.device(),
                array.dim().into(),
                &Vec::from_iter(array.iter().copied()),
            )
        };
        let (left, right) = (array(2, 5), array(3, 7));
        let [a, a_t, b, b_t] =
            [left.view(), left.t(), right.t(), right.view()].map(|it| upload(it).unwrap());
        for product in [Matrix::product(&a, &b)?, Matrix::product(a_t.t(), b_t.t())?] {
            assert_eq!(product.to_array()?, left.dot(&right.t()));
        }
        Ok(())
    });
}

#[test]
fn an_adapter_with_dropout_on_a_base_in_bf16_matches_its_formula() {
    trials(4, |mut trial, seed| {
        let [rows, inputs, outputs, rank] = [20, 30, 30, 5].map(|most| trial.size(most));
        let base = Linear::new(&mut trial.units, trial.unit, "layer", inputs, outputs);
        let dropout = Dropout::new("layer", 0.5)?;
        let layer =
            LoraLinear::new(&mut trial.units, "layer", base, rank, 3.0)?.with_dropout(dropout);
        trial.units.freeze_as(base.weight(), DType::BF16);
        let trained = trial.units.params().iter().filter(|param| param.is_trainable());
        assert!(
            trained.map(|param| param.name()).eq(["layer.lora_A.weight", "layer.lora_B.weight"])
        );

        let factors = std::cell::RefCell::new(vec![1.0; rows * inputs]);
        let ours = |Operands { model, params, grads, inputs: [x], dy }: Operands<'_, '_, 1>| {
            let randomness = Randomness::new(model, &Sequences::new([rows])?, &[5])?;
            let randomness = Some(&randomness).filter(|_| seed > 0);
            if let Some(randomness) = randomness {
                let ones = Matrix::from_slice(x.device(), x.shape(), &factors.borrow())?;
                factors.replace(values(&dropout.forward(&ones, randomness)?)?);
            }
            Ok((
                values(&layer.forward(params, x, randomness)?)?,
                [layer.backward(params, grads, x, dy, randomness)?],
            ))
        };
        trial.compare([[rows, inputs]], [rows, outputs], ours, |[x], weights| {
            let dropped = Vec::from_iter(
                x.iter().zip(factors.take()).map(|(&x, factor)| x * f64::from(factor)),
            );
            let added =
                affine(&affine(&dropped, &weights[2], None, inputs), &weights[3], None, rank);
            let base = affine(x, &weights[0], weights.get(1), inputs);
            base.into_iter()
                .zip(added)
                .map(|(base, added)| base + added * (3.0 / rank as f64))
                .collect()
        })
    });
}

#[test]
fn an_embedding_matches_its_formula_and_gives_its_padding_no_gradient() {
    trials(2, |mut trial, _| {
        let (width, dtype, ids) =
            (trial.size(37), trial.dtype, Vec::from_iter((0..150).map(|_| trial.size(4) - 1)));
        let table =
            Embedding::new(&mut trial.units, trial.unit, "table", [5, width], Init::Constant(0.0));
        let (table, tokens) = (
            table.with_padding(&mut trial.units, 2)?,
            Tokens::new(trial.mesh.device(), ids.clone())?,
        );
        let ours = |Operands { params, grads, dy, .. }: Operands<'_, '_, 0>| {
            let y = table.forward_as(params, &tokens, dtype)?;
            assert_eq!((y.dtype(), table.forward(params, &tokens)?.dtype()), (dtype, DType::F32));
            table.backward(grads, &tokens, dy).and_then(|()| Ok((values(&y)?, [])))
        };
        trial.compare([], [ids.len(), width], ours, |[], weights| {
            let row = |&id: &usize| {
                weights[0][id * width..][..width]
                    .iter()
                    .map(move |&x| if id == 2 { Number::new(x.value) } else { x })
            };
            ids.iter().flat_map(row).collect()
        })
    });
}

#[test]
fn the_padding_and_an_adapters_second_matrix_start_as_zeros_on_any_mesh() {
    on_mesh(&[3], |mesh| {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let table = Embedding::new(&mut units, unit, "table", [3, 20], Init::Constant(1.0))
            .with_padding(&mut units, 1)?;
        let base = Linear::no_bias(&mut units, unit, "layer", 2, 2);
        let [down, up] = LoraLinear::new(&mut units, "layer", base, 1, 1.0)?.adapter();
        let model = hsdp(mesh, units)?;
        assert_eq!(read(&model, table.weight())?, [[1.0; 20], [0.0; 20], [1.0; 20]].concat());
        assert!(model.read(down.weight())?.iter().all(|&value| value != 0.0));
        assert_eq!(read(&model, up.weight())?, [0.0; 2]);
        Ok(())
    });
}
