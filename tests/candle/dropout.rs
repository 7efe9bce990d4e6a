//! Seeded dropout.

use std::ops::Range;

use devicemesh::candle::candle_core::{DType, Device, ModuleT, Result, Tensor};
use devicemesh::candle::candle_nn::{self, VarBuilder};
use devicemesh::candle::{Activations, Block, Blueprint, Dropout, Trainer};
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::{DataParallel, DeviceMesh};

use crate::candle::{Strategy, assert_says, under_both};
use crate::common::{Outcome, on_threads};
use crate::training::support::{assert_close, descend, mesh, noise, weights};

const WIDTH: usize = 6;
const BATCH: usize = 7;

/// A stock layer, and dropout before and after it.
struct Layer(candle_nn::Linear, Dropout);

impl ModuleT for Layer {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        x.apply_t(&self.1, train)?.apply(&self.0)?.tanh()?.apply_t(&self.1, train)
    }
}

fn describe() -> Result<(Blueprint, Block<Layer>)> {
    let mut blueprint = Blueprint::new();
    let layer = blueprint.block("layer", |vb| {
        Ok(Layer(candle_nn::linear(WIDTH, WIDTH, vb.clone())?, Dropout::new(0.3, vb.pp("drop"))?))
    })?;
    Ok((blueprint, layer))
}

/// Runs the block twice.
fn loss(trainer: &Trainer, layer: &Block<Layer>, samples: &[usize]) -> Result<Tensor> {
    let trainer = trainer.with_samples(samples);
    let values = samples.iter().flat_map(|&sample| noise(WIDTH, sample));
    let x = Tensor::from_iter(values, trainer.device())?.reshape((samples.len(), WIDTH))?;
    trainer.forward_t(layer, &trainer.forward_t(layer, &x)?)?.sqr()?.sum_all()
}

/// Takes `steps`, each on the same batch. Ranks and microbatches have uneven parts of it, or empty ones.
fn train(
    mesh: &DeviceMesh,
    trainer: &Trainer,
    model: &dyn DataParallel,
    layer: &Block<Layer>,
    steps: Range<usize>,
    microbatches: usize,
) -> Outcome<Vec<f32>> {
    let parts = mesh.size() * microbatches;
    for _ in steps {
        for part in (0..microbatches).map(|micro| mesh.rank() * microbatches + micro) {
            let samples = Vec::from_iter(part * BATCH / parts..(part + 1) * BATCH / parts);
            trainer.backward(&(loss(trainer, layer, &samples)? * (0.02 * mesh.size() as f64))?)?;
        }
        descend(model)?;
    }
    Ok(weights(model)?)
}

/// The weights after three steps on CPU ranks.
fn trained(
    shape: [usize; 2],
    strategy: Strategy,
    activations: Activations,
    microbatches: usize,
) -> Vec<f32> {
    let each_rank = on_threads(shape[0] * shape[1], |world| {
        let (mesh, (blueprint, layer)) = (mesh(world, &shape)?, describe()?);
        let (model, trainer) = strategy.build(&mesh, &blueprint)?;
        train(&mesh, &trainer.with_activations(activations), &*model, &layer, 0..3, microbatches)
    });
    each_rank[0].clone()
}

#[test]
fn training_is_the_same_on_every_mesh_with_any_microbatches_and_when_recomputed() {
    let expected = trained([1, 1], Strategy::Ddp, Activations::Keep, 1);
    let ways = [
        ([1, 1], Strategy::Hsdp, Activations::Recompute, 2),
        ([1, 2], Strategy::Hsdp, Activations::Auto, 1),
        ([2, 2], Strategy::Hsdp, Activations::Auto, 3),
        ([3, 1], Strategy::Ddp, Activations::Auto, 1),
        ([2, 1], Strategy::Ddp, Activations::Recompute, 2),
    ];
    for (shape, strategy, activations, microbatches) in ways {
        assert_close(&trained(shape, strategy, activations, microbatches), &expected, 1e-5);
    }
}

#[test]
fn training_is_the_same_after_a_resume_on_another_mesh() -> Outcome {
    let folder = tempfile::tempdir()?;
    let undisturbed = on_threads(1, |world| {
        let (mesh, (blueprint, layer)) = (mesh(world, &[1, 1])?, describe()?);
        let (model, trainer) = Strategy::Ddp.build(&mesh, &blueprint)?;
        train(&mesh, &trainer, &*model, &layer, 0..2, 1)?;
        Checkpoints::new(folder.path()).save(2, State::of(&*model))?;
        train(&mesh, &trainer, &*model, &layer, 2..4, 1)
    });
    let resumed = on_threads(2, |world| {
        let (mesh, (blueprint, layer)) = (mesh(world, &[1, 2])?, describe()?);
        let (model, trainer) = Strategy::Hsdp.build(&mesh, &blueprint)?;
        Checkpoints::new(folder.path()).resume(State::of(&*model))?;
        train(&mesh, &trainer, &*model, &layer, 2..4, 1)
    });
    assert_close(&resumed[0], &undisturbed[0], 1e-5);
    Ok(())
}

#[test]
fn masks_are_independent_between_seeds_steps_names_samples_and_uses() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let [a, b] =
            ["a", "b"].map(|name| blueprint.block(name, move |vb| Dropout::new(0.25, vb.pp(name))));
        let (a, b, weight) = (a?, b?, blueprint.block("weight", |vb| vb.get(1, "weight"))?);
        let mask = |trainer: &Trainer, block, shape: [usize; 3]| {
            trainer.forward_t(block, &Tensor::ones(&shape, DType::F32, trainer.device())?)
        };
        let shape = [1, 50, 80];
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let (_, reseeded) = strategy.build_with_seed(mesh, &blueprint, 1)?;
        let kept = trainer.with_samples(&[5]);
        let mut masks = vec![
            mask(&kept, &a, shape)?,
            mask(&kept, &a, shape)?,
            mask(&kept, &b, shape)?,
            mask(&trainer.with_samples(&[6]), &a, shape)?,
            mask(&reseeded.with_samples(&[5]), &a, shape)?,
        ];

        // Neither padding nor other samples in the batch change a sample's mask.
        let padded = mask(&trainer.with_samples(&[9, 5]), &a, [2, 53, 81])?;
        let cropped = padded.narrow(0, 1, 1)?.narrow(1, 0, 50)?.narrow(2, 0, 80)?;
        assert_eq!(cropped.to_vec3::<f32>()?, masks[0].to_vec3::<f32>()?);

        trainer.backward(&trainer.run(&weight, [], |weight, []| Ok(weight.clone()))?)?;
        descend(&*model)?;
        masks.push(mask(&kept, &a, shape)?);
        // A trainer that is kept over a step counts its uses from the start, as a new one does.
        assert_eq!(
            mask(&trainer.with_samples(&[5]), &a, shape)?.to_vec3::<f32>()?,
            masks[5].to_vec3::<f32>()?
        );

        // Each mask has a mean of 1. So has the product of two, if they are independent.
        for (at, mask) in masks.iter().enumerate() {
            assert_close(
                &[mask.max_all()?.to_scalar()?, mask.mean_all()?.to_scalar()?],
                &[4.0 / 3.0, 1.0],
                0.04,
            );
            for other in &masks[..at] {
                assert_close(&[(mask * other)?.mean_all()?.to_scalar()?], &[1.0], 0.06);
            }
        }
        assert_eq!(mask(&trainer.evaluating(), &a, shape)?.min_all()?.to_scalar::<f32>()?, 1.0);
        Ok(())
    });
}

#[test]
fn gradients_with_dropout_pass_the_numeric_check() {
    under_both(&[1], |mesh, strategy| {
        let (blueprint, layer) = describe()?;
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        trainer.check_gradients(|trainer| loss(trainer, &layer, &[0, 1, 2]))?;
        let x = Tensor::ones((2, WIDTH), DType::F32, trainer.device())?;
        let outside = trainer.with_samples(&[0, 1]);
        Ok(outside.check_gradients(|trainer| trainer.forward_t(&layer, &x))?)
    });
}

#[test]
fn rows_with_no_known_place_are_an_error() {
    under_both(&[1], |mesh, strategy| {
        let (blueprint, layer) = describe()?;
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        let x = Tensor::ones((4, WIDTH), DType::F32, trainer.device())?;
        assert_says(trainer.forward_t(&layer, &x), r#"dropout "drop" must know which samples"#);
        assert_says(
            trainer.with_samples(&[0, 1, 2]).forward_t(&layer, &x),
            "not a multiple of the 3 samples",
        );
        assert_says(
            trainer.with_samples(&[]).forward_t(&layer, &x),
            "not a multiple of the 0 samples",
        );
        trainer.with_samples(&[0, 1]).forward_t(&layer, &x)?;
        Ok(())
    });
}

#[test]
fn with_another_builder_it_is_the_stock_layer() -> Result<()> {
    let builder = VarBuilder::zeros(DType::F32, &Device::Cpu);
    assert_says(Dropout::new(1.0, builder.clone()), "below 1, not 1");
    let x = Tensor::ones(200, DType::F32, &Device::Cpu)?;
    let y = Dropout::new(0.5, builder)?.forward(&x, true)?;
    assert_eq!([y.min_all()?.to_scalar::<f32>()?, y.max_all()?.to_scalar()?], [0.0, 2.0]);
    Ok(())
}
