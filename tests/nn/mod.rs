//! Each operation of `nn` against its formula in `f64`, forward and backward, in both types, on the device under test.

mod attention;
mod elementwise;
mod head;
mod linear;
mod misuse;
mod norm;
mod tape;

use devicemesh::half::bf16;
use devicemesh::model::{Grads, Init, Params, UnitId, Units};
use devicemesh::nn::Matrix;
use devicemesh::{DType, DataParallel, DeviceMesh, Hsdp, HsdpConfig, Result};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use self::tape::Number;
use crate::common::Outcome;
use crate::training::support::on_mesh;

/// One comparison: a type, seeded sizes and values, and a unit for the layer under test.
struct Trial<'a> {
    mesh: &'a DeviceMesh,
    dtype: DType,
    chance: Xoshiro256PlusPlus,
    units: Units,
    unit: UnitId,
}

/// Runs `test` in both types with each of some seeds, which it also gets.
fn trials(seeds: u32, test: impl Fn(Trial<'_>, usize) -> Outcome + Sync) {
    on_mesh(&[1], |mesh| {
        for seed in 0..crate::common::cases(seeds) {
            for dtype in [DType::F32, DType::BF16] {
                let (mut units, chance) =
                    (Units::new(), Xoshiro256PlusPlus::seed_from_u64(seed.into()));
                let unit = units.add_unit("only");
                eprintln!("seed {seed} in {dtype}");
                test(Trial { mesh, dtype, chance, units, unit }, seed as usize)?;
            }
        }
        Ok(())
    });
}

/// What the operation under test gets.
struct Operands<'a, 'g, const N: usize> {
    model: &'a Hsdp,
    params: &'a Params,
    grads: &'a mut Grads<'g>,
    inputs: [&'a Matrix; N],
    dy: &'a Matrix,
}

impl Trial<'_> {
    fn size(&mut self, most: usize) -> usize {
        self.chance.random_range(1..=most)
    }

    /// Values between -2 and 2 that both types hold exactly.
    fn values(&mut self, len: usize) -> Vec<f32> {
        let value = |_| self.chance.random_range(-2.0..2.0);
        let rounded = |value| bf16::from_f32(value).to_f32();
        (0..len).map(value).map(rounded).collect()
    }

    fn matrix(&self, shape: [usize; 2], values: &[f32]) -> Result<Matrix> {
        Matrix::from_slice(self.mesh.device(), shape, values)?.into_dtype(self.dtype)
    }

    /// Gives both sides the same inputs, parameters and gradient of the output. `ours` returns the output and the inputs'
    /// gradients. `formula` gets the inputs and the parameters, row-major, and returns the output.
    fn compare<const N: usize>(
        mut self,
        shapes: [[usize; 2]; N],
        output_shape: [usize; 2],
        ours: impl FnOnce(Operands<'_, '_, N>) -> Result<(Vec<f32>, [Matrix; N])>,
        formula: impl FnOnce([&[Number]; N], &[Vec<Number>]) -> Vec<Number>,
    ) -> Outcome {
        if self.units.params().is_empty() {
            self.units.add_param(self.unit, "unused", [1], Init::Constant(0.0));
        }
        let model = Hsdp::new(
            self.mesh,
            self.units.clone(),
            HsdpConfig::default().param_dtype(self.dtype),
        )?;
        let params = model.units().params();
        let weights = Vec::from_iter(params.iter().map(|param| self.values(param.len())));
        for (param, values) in params.iter().zip(&weights) {
            model.write(param.id(), values.as_slice().into())?;
        }
        let inputs = shapes.map(|[rows, columns]| self.values(rows * columns));
        let dy = self.values(output_shape[0] * output_shape[1]);

        let matrices: [Matrix; N] =
            std::array::from_fn(|at| self.matrix(shapes[at], &inputs[at]).unwrap());
        let (y, gradients) = model.backward(self.unit, |params, grads| {
            let dy = &self.matrix(output_shape, &dy)?;
            ours(Operands { model: &model, params, grads, inputs: matrices.each_ref(), dy })
        })?;
        let mut weight_gradients =
            Vec::from_iter(params.iter().map(|param| vec![0.0; param.len()]));
        model.update(&mut |shard| {
            for piece in shard.pieces {
                let index = params.iter().position(|param| param.id() == piece.param).unwrap();
                weight_gradients[index] = shard.gradient.slice(piece.range.clone())?.to_vec()?;
            }
            Ok(())
        })?;

        let numbers = |values: &Vec<f32>| {
            Vec::from_iter(values.iter().map(|&value| Number::new(value.into())))
        };
        let (inputs, weights) =
            (inputs.each_ref().map(numbers), Vec::from_iter(weights.iter().map(numbers)));
        let expected = formula(inputs.each_ref().map(Vec::as_slice), &weights);
        let derivative = tape::dot(&expected, &numbers(&dy)).derivatives();
        self.assert_near("the output", &y, expected.iter().map(|number| number.value));
        for (index, (found, input)) in gradients.iter().zip(&inputs).enumerate() {
            assert_eq!((found.dtype(), found.shape()), (self.dtype, shapes[index]));
            self.assert_near(
                &format!("the gradient of input {index}"),
                &values(found)?,
                input.iter().map(&derivative),
            );
        }
        for ((param, found), weight) in params.iter().zip(&weight_gradients).zip(&weights) {
            if param.is_trainable() {
                self.assert_near(param.name(), found, weight.iter().map(&derivative));
            }
        }
        Ok(())
    }

    /// The error may be a few roundings of the largest value, or of 1.
    #[track_caller]
    fn assert_near(&self, what: &str, found: &[f32], expected: impl Iterator<Item = f64>) {
        let expected = Vec::from_iter(expected);
        let largest = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
        let tolerance = largest * if self.dtype == DType::BF16 { 1.5e-2 } else { 5e-6 };
        assert_eq!(found.len(), expected.len(), "{what}");
        for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
            assert!(
                (f64::from(found) - expected).abs() <= tolerance,
                "{what} has {found} at {index}, not {expected}"
            );
        }
    }
}

fn values(matrix: &Matrix) -> Result<Vec<f32>> {
    Ok(matrix.to_array()?.into_iter().collect())
}
