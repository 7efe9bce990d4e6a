//! Buffers and frozen weights beside `bf16`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use devicemesh::candle::candle_core::{DType, Tensor, Var};
use devicemesh::candle::candle_nn::{self, Init};
use devicemesh::candle::{Blueprint, Linear};

use crate::candle::model::{Layers, batch};
use crate::candle::{assert_says, under_both};
use crate::training::support::{assert_close, descend, read, weights};

/// A trainer on the CPU refuses bf16 weights, so here and in the next test the constructor asks for bf16.
#[test]
fn buffers_stay_f32_in_a_bf16_module() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        blueprint.treat_as_buffer("buffer");
        let block = blueprint.block("block", |vb| {
            let vb = vb.to_dtype(DType::BF16);
            let count = vb.get_with_hints(1, "count_buffer", Init::Const(256.0))?;
            Ok((
                Var::from_tensor(&count)?,
                vb.get_with_hints(1, "fixed_buffer", Init::Const(1.001))?,
            ))
        })?;
        blueprint.block("weight", |vb| vb.get(1, "weight"))?;
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        for expected in [257.0, 258.0, 259.0] {
            let both = trainer.run(&block, [], |(count, fixed), []| {
                count.set(&(count.detach() + 1.0)?)?;
                Tensor::cat(&[count.as_tensor(), fixed], 0)?.to_dtype(DType::F32)
            })?;
            assert_eq!(both.to_vec1::<f32>()?, [expected, 1.001]);
        }
        Ok(())
    });
}

#[test]
fn stock_batch_norm_trains_and_evaluates_in_bf16() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let norm = blueprint
            .block("norm", |vb| candle_nn::batch_norm(1, 0.0, vb.to_dtype(DType::BF16)))?;
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        let x = Tensor::new(&[[1.0_f32], [2.0]], trainer.device())?.to_dtype(DType::BF16)?;
        trainer.backward(&trainer.forward_t(&norm, &x)?)?;
        assert_eq!(trainer.evaluating().forward_t(&norm, &x)?.dtype(), DType::BF16);
        let mean = trainer.run(&norm, [], |norm, []| Ok(norm.running_mean().clone()))?;
        assert_close(&mean.to_vec1()?, &[0.15], 1e-7);
        Ok(())
    });
}

#[test]
fn weights_frozen_in_bf16_train_the_rest_as_their_values_do_in_f32() {
    let is_frozen = |name: &str| name.starts_with("table") || name.starts_with("b.");
    under_both(&[2], |mesh, strategy| {
        for layers in [Layers::Stock, Layers::Ours] {
            let [mut narrow, mut wide] = [Blueprint::new(), Blueprint::new()];
            let blocks = [layers.blocks(&mut narrow)?, layers.blocks(&mut wide)?];
            narrow.freeze_as(is_frozen, devicemesh::DType::BF16);
            wide.freeze(is_frozen);
            let models = [strategy.build(mesh, &narrow)?, strategy.build(mesh, &wide)?];
            let [(narrow, _), (wide, _)] = &models;
            assert_ne!(weights(&**narrow)?, weights(&**wide)?);
            for param in narrow.units().params() {
                let rounded = read(&**narrow, param.id())?;
                wide.write(wide.units().find(param.name())?, rounded.as_slice().into())?;
            }

            let before = weights(&**wide)?;
            for (blocks, (model, trainer)) in blocks.iter().zip(&models) {
                let batch = batch(3 * mesh.rank()..3 * mesh.rank() + 3, trainer.device())?;
                trainer.backward(&blocks.loss(trainer, &batch)?)?;
                descend(&**model)?;
            }
            assert_ne!(weights(&**wide)?, before);
            assert_eq!(weights(&**narrow)?, weights(&**wide)?);

            let (trainer, mut batch) = (&models[0].1, batch(0..1, models[0].1.device())?);
            batch[0] = Tensor::new(&[7_u32], trainer.device())?;
            if matches!(layers, Layers::Ours) {
                assert_says(blocks[0].loss(&trainer.evaluating(), &batch), "no token 7 among 7");
            }
        }
        Ok(())
    });
}

#[test]
fn a_stock_layer_s_widened_matrix_does_not_outlive_its_block() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let block = blueprint
            .block("block", |vb| Ok((Linear::new(2, 2, vb.pp("ours"))?, vb.get(2, "scale")?)))?;
        let stock = blueprint.block("stock", |vb| candle_nn::linear(2, 2, vb.pp("stock")))?;
        blueprint.freeze_as(|name| name.ends_with("weight"), devicemesh::DType::BF16);
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        let runs = Arc::new([0, 0].map(AtomicUsize::new));
        let (first, second) = (Arc::clone(&runs), Arc::clone(&runs));

        let x = Tensor::ones((1, 2), DType::F32, trainer.device())?;
        let x = trainer.run(&block, [&x], move |(layer, scale), [x]| {
            first[0].fetch_add(1, Ordering::Relaxed);
            x.broadcast_mul(scale)?.apply(layer)
        })?;
        let y = trainer.run(&stock, [&x], move |layer, [x]| {
            second[1].fetch_add(1, Ordering::Relaxed);
            x.apply(layer)
        })?;
        trainer.backward(&y)?;
        // Only the stock layer's graph holds a copy, so only that is dropped and built again.
        assert_eq!(runs.each_ref().map(|count| count.load(Ordering::Relaxed)), [1, 2]);
        Ok(())
    });
}
