//! Gradients through the adapter, against those of candle alone and against finite differences.

use std::collections::HashMap;

use devicemesh::candle::candle_core::{DType, ModuleT, Result, Tensor, Var};
use devicemesh::candle::candle_nn::{self, Init, VarBuilder};
use devicemesh::candle::{Activations, Blueprint, Linear, RmsNorm, Trainer, ops};
use devicemesh::{DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig};

use crate::candle::model::{Layers, batch};
use crate::candle::{assert_says, under_both};
use crate::common::Outcome;
use crate::training::support::{assert_close, descend, fine, noise, on_mesh, read, weights};

/// Takes two steps of two microbatches, and compares each with what candle finds on all samples at once.
fn assert_as_candle_alone(
    model: &(impl DataParallel + Clone + 'static),
    loss: impl Fn(&Trainer, &[Tensor; 3]) -> Result<Tensor>,
) -> Outcome {
    let (trainer, mesh, params) = (Trainer::new(model)?, model.mesh(), model.units().params());
    let device = trainer.device();
    for _ in 0..2 {
        let mut variables = HashMap::new();
        for param in params {
            let variable = Var::from_vec(read(model, param.id())?, param.shape(), device)?;
            variables.insert(param.name().to_owned(), variable.into_inner());
        }
        let alone =
            Layers::Stock.whole(VarBuilder::from_tensors(variables.clone(), DType::F32, device))?;
        let gradients = alone.loss(&batch(0..6 * mesh.size(), device)?)?.backward()?;
        let mut expected = Vec::new();
        for param in params {
            let (before, rate) = (&variables[param.name()], f64::from(param.is_trainable()));
            let after = (before - (gradients.get(before).unwrap() * rate)?)?;
            expected.extend(after.flatten_all()?.to_vec1::<f32>()?);
        }

        for first in [0, 3].map(|offset| 6 * mesh.rank() + offset) {
            trainer.backward(&(loss(&trainer, &batch(first..first + 3, device)?)? / 2.0)?)?;
        }
        descend(model)?;
        assert_close(&weights(model)?, &expected, 2e-4);
    }
    Ok(())
}

/// Each kind of layer, with each choice of frozen weights.
fn each_variant(main: impl Fn(&DeviceMesh, Layers, Option<&str>) -> Outcome + Sync) {
    on_mesh(&[2, 2], |mesh| {
        for layers in [Layers::Stock, Layers::Ours] {
            [None, Some("table"), Some("a."), Some("b.weight")]
                .into_iter()
                .try_for_each(|frozen| main(mesh, layers, frozen))?;
        }
        Ok(())
    });
}

#[test]
fn an_unchanged_model_trains_as_under_candle_alone() {
    each_variant(|mesh, layers, frozen| {
        let mut blueprint = Blueprint::new();
        let whole = blueprint.whole(move |vb| layers.whole(vb))?;
        if let Some(prefix) = frozen {
            blueprint.freeze(|name| name.starts_with(prefix));
        }
        let loss = |trainer: &Trainer, batch: &[Tensor; 3]| {
            trainer.run(&whole, batch.each_ref(), |whole, batch| whole.loss(batch))
        };
        for config in [DdpConfig::default(), fine(), fine().optimize_ddp(false)] {
            assert_as_candle_alone(&Ddp::new(mesh, blueprint.units(), config)?, loss)?;
        }
        assert_as_candle_alone(&Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?, loss)
    });
}

#[test]
fn blocks_train_as_under_candle_alone() {
    each_variant(|mesh, layers, frozen| {
        let mut blueprint = Blueprint::new();
        let blocks = layers.blocks(&mut blueprint)?;
        if let Some(prefix) = frozen {
            blueprint.freeze(|name| name.starts_with(prefix));
        }
        for activations in [Activations::Auto, Activations::Keep, Activations::Recompute] {
            let loss = |trainer: &Trainer, batch: &_| {
                blocks.loss(&trainer.with_activations(activations), batch)
            };
            assert_as_candle_alone(
                &Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?,
                loss,
            )?;
            for config in [fine(), fine().optimize_ddp(false)] {
                assert_as_candle_alone(&Ddp::new(mesh, blueprint.units(), config)?, loss)?;
            }
        }
        Ok(())
    });
}

type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Checks attention whose three projections are one weight.
fn check_fused_attention(mesh: &DeviceMesh, rope: Rope) -> Result<()> {
    let mut blueprint = Blueprint::new();
    let block = blueprint.whole(|vb| {
        Ok((RmsNorm::new(4, 1e-5, vb.pp("norm"))?, Linear::new(4, 12, vb.pp("qkv"))?))
    })?;
    let model = Ddp::new(mesh, blueprint.units(), DdpConfig::default())?;
    let before = weights(&model)?;
    let result = Trainer::new(&model)?.check_gradients(|trainer| {
        let of = |len, seed| Tensor::new(noise(len, seed), trainer.device());
        let (x, angles) = (of(36, 0)?.reshape((1, 3, 3, 4))?, of(6, 1)?.reshape((3, 2))?);
        let y = trainer.run(
            &block,
            [&x, &angles.cos()?, &angles.sin()?],
            move |(norm, qkv), [x, cos, sin]| {
                let qkv = x.apply(norm)?.apply(qkv)?.chunk(3, 3)?;
                let [q, k] = [0, 1].map(|at| rope(&qkv[at].contiguous()?, cos, sin));
                ops::softmax_last_dim(&q?.matmul(&k?.t()?)?)?.matmul(&qkv[2].contiguous()?)
            },
        )?;
        (y.flatten_all()? * of(36, 2)?)?.sum_all()
    });
    assert_eq!(weights(&model)?, before);
    result
}

#[test]
fn the_numeric_check_passes_our_operations_and_finds_a_gradient_that_is_partly_lost() {
    on_mesh(&[1], |mesh| {
        for rope in [ops::rope, ops::rope_i, ops::rope_thd] {
            check_fused_attention(mesh, rope)?;
        }
        assert_says(check_fused_attention(mesh, candle_nn::rotary_emb::rope), r#""qkv.weight" by"#);
        Ok(())
    });
}

#[test]
fn running_statistics_move_once_a_forward_and_not_in_evaluation() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let norm = blueprint.block("norm", |vb| candle_nn::batch_norm(1, 1e-5, vb))?;
        let model = Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?;
        assert_eq!(model.units().params().len(), 2);
        let trainer = Trainer::new(&model)?.with_activations(Activations::Recompute);
        let x = Tensor::new(&[[8.0_f32], [12.0]], trainer.device())?;
        let learn =
            |trainer: &Trainer| trainer.run(&norm, [&x], |norm, [x]| norm.forward_t(x, true));
        trainer.backward(&learn(&trainer)?.sum_all()?)?;
        learn(&trainer.evaluating())?;
        let mean =
            trainer.evaluating().run(&norm, [], |norm, []| Ok(norm.running_mean().clone()))?;
        assert_close(&mean.to_vec1()?, &[1.0], 1e-6);
        Ok(())
    });
}

#[test]
fn weights_start_as_their_constructor_asks() {
    on_mesh(&[3], |mesh| {
        let cases = [
            (Init::Const(2.0), [2.0, 0.0]),
            (Init::Randn { mean: -1.0, stdev: 0.5 }, [-1.0, 0.5]),
            (Init::Uniform { lo: 1.0, up: 2.0 }, [1.5, 0.289]),
            (candle_nn::init::DEFAULT_KAIMING_NORMAL, [0.0, 0.5]),
            (candle_nn::init::DEFAULT_KAIMING_UNIFORM, [0.0, 0.5]),
        ];
        for (init, moments) in cases {
            let mut blueprint = Blueprint::new();
            blueprint.whole(move |vb| vb.get_with_hints((1000, 8), "weight", init))?;
            let model = Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?;
            let values = ndarray::Array::from(weights(&model)?);
            assert_close(&[values.mean().unwrap(), values.std(0.0)], &moments, 0.02);
        }
        Ok(())
    });
}

#[test]
fn our_layers_serve_for_inference_with_any_builder() -> Result<()> {
    let (map, device) = (candle_nn::VarMap::new(), devicemesh::candle::candle_core::Device::Cpu);
    let vb = VarBuilder::from_varmap(&map, DType::F32, &device);
    let loss =
        |layers: Layers| layers.whole(vb.clone())?.loss(&batch(0..5, &device)?)?.to_scalar::<f32>();
    assert_eq!(loss(Layers::Ours)?, loss(Layers::Stock)?);
    Ok(())
}

#[test]
fn frozen_blocks_before_all_others_need_no_backward() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let norm = blueprint.block("norm", |vb| candle_nn::rms_norm(3, 1e-5, vb.pp("norm")))?;
        blueprint.freeze(|_| true);
        let head = blueprint.block("head", |vb| Linear::new(3, 1, vb))?;
        let model = Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?;
        let trainer = Trainer::new(&model)?;
        let x = trainer.forward(&norm, &Tensor::new(&[[2.0_f32; 3]], trainer.device())?)?;
        trainer.backward(&trainer.forward(&head, &trainer.forward(&norm, &x)?)?.sum_all()?)?;
        assert_close(&[model.clip_grad_norm(1.0)?], &[2.0], 1e-4);
        Ok(())
    });
}

#[test]
fn ranks_may_use_different_experts_of_an_unchanged_model_under_hsdp() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let experts = blueprint.whole(|vb| {
            (0..2).map(|at| Linear::no_bias(1, 1, vb.pp(at))).collect::<Result<Vec<_>>>()
        })?;
        let model = Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?;
        let (trainer, rank) = (Trainer::new(&model)?, mesh.rank());
        let x = Tensor::new(&[[[6.0_f32, 8.0][rank]]], trainer.device())?;
        trainer.backward(&trainer.run(&experts, [&x], move |all, [x]| x.apply(&all[rank]))?)?;
        assert_close(&[model.clip_grad_norm(1.0)?], &[5.0], 1e-6);
        Ok(())
    });
}

#[test]
fn a_block_that_runs_again_finds_its_buffers_as_it_did_at_first() {
    on_mesh(&[1], |mesh| {
        let mut blueprint = Blueprint::new();
        blueprint.treat_as_buffer("count");
        let block = blueprint.block("block", |vb| {
            Ok((vb.get(1, "weight")?, Var::from_tensor(&vb.get(1, "count")?)?))
        })?;
        let model = Hsdp::new(mesh, blueprint.units(), HsdpConfig::default())?;
        let trainer = Trainer::new(&model)?.with_activations(Activations::Recompute);
        for expected in [1.0, 2.0] {
            trainer.backward(&trainer.run(&block, [], |(weight, count), []| {
                count.set(&(count.detach() + 1.0)?)?;
                (weight + 1.0)? * count.detach()
            })?)?;
            assert_eq!(model.clip_grad_norm(1.0)?, expected);
            model.zero_grad()?;
        }
        Ok(())
    });
}

#[test]
fn the_numeric_check_blames_no_operation_that_it_has_not_seen() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let scale = blueprint.block("scale", |vb| vb.get_with_hints((), "w", Init::Const(1.0)))?;
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let x = Tensor::new(&[[[[1.0_f32, 2.0], [3.0, 4.0]]]], trainer.device())?;
        let scaled = |trainer: &Trainer| trainer.run(&scale, [&x], |w, [x]| x.broadcast_mul(w));

        let stock = trainer.check_gradients(|trainer| scaled(trainer)?.max_pool2d(2));
        let said = stock.unwrap_err().to_string();
        assert!(said.contains(r#""w" by 75%"#) && said.contains("candle::ops"), "{said}");
        assert!(!said.contains("Norm"), "{said}");

        let pooled = |trainer: &Trainer| ops::max_pool2d(&scaled(trainer)?, 2);
        trainer.check_gradients(pooled)?;
        trainer.backward(&pooled(&trainer)?)?;
        assert_eq!(model.clip_grad_norm(1.0)?, 4.0);
        Ok(())
    });
}

#[test]
fn the_train_flag_reaches_modules_and_closures() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let norm = blueprint.block("norm", |vb| candle_nn::batch_norm(1, 0.0, vb))?;
        let (_, trainer) = strategy.build(mesh, &blueprint)?;
        let x = Tensor::new(&[[8.0_f32], [12.0]], trainer.device())?;
        let by_module =
            |trainer: &Trainer| trainer.forward_t(&norm, &x)?.flatten_all()?.to_vec1::<f32>();
        let by_closure = |trainer: &Trainer| {
            let y = trainer.run_t(&norm, [&x], |norm, [x], train| norm.forward_t(x, train))?;
            y.flatten_all()?.to_vec1::<f32>()
        };
        // Evaluation uses the running statistics, which start as a mean of 0 and a variance of 1.
        assert_eq!(
            [by_module(&trainer.evaluating())?, by_closure(&trainer.evaluating())?],
            [[8.0, 12.0]; 2]
        );
        assert_eq!([by_module(&trainer)?, by_closure(&trainer)?], [[-1.0, 1.0]; 2]);

        // The finite differences are taken in training mode too.
        trainer.check_gradients(|trainer| trainer.forward_t(&norm, &x)?.exp()?.sum_all())?;
        Ok(())
    });
}

#[test]
fn a_linear_layer_starts_as_it_is_told() {
    under_both(&[2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        blueprint.whole(|vb| {
            Linear::with_init(2, 1, Init::Const(0.0), None, vb.pp("a"))?;
            Linear::with_init(1, 2, Init::Const(2.0), Some(Init::Const(3.0)), vb.pp("b"))
        })?;
        let (model, _) = strategy.build(mesh, &blueprint)?;
        assert_eq!(weights(&*model)?, [0.0, 0.0, 2.0, 2.0, 3.0, 3.0]);
        Ok(())
    });
}
