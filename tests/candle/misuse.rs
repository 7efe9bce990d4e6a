//! What would lose a gradient, or reach weights that are gone.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use devicemesh::candle::candle_core::{Module, Tensor, Var};
use devicemesh::candle::{Activations, Blueprint, Linear, Trainer, candle_nn};
use devicemesh::checkpoint::{self, Checkpoints, Pretrained, State};
use devicemesh::{DType, DataParallel, Ddp, Hsdp, HsdpConfig};

use crate::candle::{assert_says, under_both};
use crate::common::Outcome;
use crate::training::support::{descend, fine, hsdp, noise, on_mesh, weights};

fn input(trainer: &Trainer) -> Outcome<Tensor> {
    Ok(Tensor::from_vec(noise(300, 0), (100, 3), trainer.device())?)
}

#[test]
fn a_stock_norm_in_an_unchanged_model_is_an_error_that_names_the_weights() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let net = blueprint.whole(|vb| {
            Ok(candle_nn::seq()
                .add(candle_nn::linear_no_bias(3, 3, vb.pp("first"))?)
                .add(candle_nn::rms_norm(3, 1e-5, vb.pp("norm"))?)
                .add(candle_nn::linear(3, 1, vb.pp("last"))?))
        })?;
        let model = Ddp::new(mesh, blueprint.units(), fine())?;
        let (trainer, before) = (Trainer::new(&model)?, weights(&model)?);
        trainer.backward(&trainer.forward(&net, &input(&trainer)?)?.sum_all()?)?;
        for words in [r#""first.weight", "norm.weight""#, "no backward for RmsNorm"] {
            assert_says(descend(&model), words);
        }
        assert_eq!(weights(&model)?, before);
        Ok(())
    });
}

#[test]
fn a_stock_norm_in_a_block_is_an_error_with_or_without_a_residual() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let first = blueprint.block("first", |vb| Linear::new(3, 3, vb.pp("first")))?;
        let norm = blueprint.block("norm", |vb| candle_nn::rms_norm(3, 1e-5, vb.pp("norm")))?;
        let model = hsdp(mesh, blueprint.units())?;
        let trainer = Trainer::new(&model)?;
        let x = || Outcome::Ok(trainer.forward(&first, &input(&trainer)?)?);
        let plain = trainer.backward(&trainer.forward(&norm, &x()?)?.sum_all()?);
        assert_says(
            plain,
            r#"block "norm" gives no gradient to its input 0, nor to its weights ["norm.weight"]"#,
        );
        assert_says(descend(&model), "failed halfway");
        model.zero_grad()?;
        trainer
            .backward(&trainer.run(&norm, [&x()?], |norm, [x]| x + x.apply(norm)?)?.sum_all()?)?;
        assert_says(model.clip_grad_norm(1.0), r#""norm.weight""#);
        Ok(())
    });
}

#[test]
fn a_weight_may_be_unused_on_some_ranks_and_on_all_if_that_is_allowed() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let experts = blueprint.block("experts", |vb| {
            (0..3).map(|at| Linear::no_bias(3, 1, vb.pp(at))).collect::<Result<Vec<_>, _>>()
        })?;
        let step = |blueprint: &Blueprint| {
            let model = hsdp(mesh, blueprint.units())?;
            let (trainer, before, rank) = (Trainer::new(&model)?, weights(&model)?, mesh.rank());
            let y =
                trainer.run(&experts, [&input(&trainer)?], move |all, [x]| all[rank].forward(x))?;
            trainer.backward(&y.sum_all()?)?;
            descend(&model)?;
            Outcome::Ok(
                weights(&model)?.iter().zip(before).filter(|(new, old)| *new != old).count(),
            )
        };
        assert_says(step(&blueprint), r#""2.weight""#);
        blueprint.allow_unused(|name| name == "2.weight");
        assert_eq!(step(&blueprint)?, 6);
        Ok(())
    });
}

#[test]
fn what_is_kept_of_a_block_is_a_copy_or_an_error() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let block = blueprint
            .block("block", |vb| Ok((vb.get((3, 3), "weight")?, Linear::no_bias(3, 3, vb)?)))?;
        let model = hsdp(mesh, blueprint.units())?;
        let (trainer, kept) = (Trainer::new(&model)?, Arc::new(Mutex::new(None)));
        let (x, before, keep) = (input(&trainer)?, weights(&model)?, Arc::clone(&kept));
        let y = trainer.run(&block, [&x], move |both, [x]| {
            *keep.lock().unwrap() = Some(both.clone());
            x.apply(&both.1)
        })?;
        trainer.backward(&y.sum_all()?)?;
        descend(&model)?;
        assert_ne!(weights(&model)?, before);

        let (weight, layer) = kept.lock().unwrap().take().unwrap();
        assert_says(trainer.backward(&weight.sum_all()?), "by another way than the block's result");
        drop((y, trainer, model));
        assert_eq!(weight.flatten_all()?.to_vec1::<f32>()?, before);
        assert_says(layer.forward(&x), "its weights are gone");
        Ok(())
    });
}

#[test]
fn graphs_that_would_go_wrong_are_refused() {
    on_mesh(&[2], |mesh| {
        let mut blueprint = Blueprint::new();
        let block = blueprint.block("block", |vb| Linear::new(3, 3, vb))?;
        assert_says(blueprint.block("block", |_| Ok(())), "two blocks are named");
        assert_says(
            blueprint.block("other", |vb| vb.get(4, "bias")),
            "with shape [3], and with [4]",
        );
        let model = hsdp(mesh, blueprint.units())?;
        let trainer = Trainer::new(&model)?;
        let x = input(&trainer)?;
        let refused = |y: Tensor, words| {
            assert_says(trainer.backward(&y.sum_all()?), words);
            Outcome::Ok(model.zero_grad()?)
        };

        let y = trainer.forward(&block, &x)?;
        assert_says(y.sum_all()?.backward(), "in place of `loss.backward()`");
        trainer.backward(&y.sum_all()?)?;
        refused(y, "has had its backward")?;
        let captured = trainer.forward(&block, &x)?;
        refused(
            trainer.run(&block, [&x], move |layer, [x]| x.apply(layer)? + &captured)?,
            "is captured",
        )?;
        let recomputing = trainer.with_activations(Activations::Recompute);
        let mask = Tensor::new(&[0.0, -1e9, f32::NEG_INFINITY], trainer.device())?;
        let dropout = |layer: &Linear, [x, mask]: &[Tensor; 2]| {
            candle_nn::ops::dropout(&x.apply(layer)?, 0.5)?.broadcast_add(mask)
        };
        refused(recomputing.run(&block, [&x, &mask], dropout)?, "as it does with dropout")?;

        let own = Var::from_tensor(&x)?.into_inner();
        refused(
            (trainer.forward(&block, &x)? * &own)?,
            "the loss depends on a variable of shape [100, 3]",
        )?;
        let captures = trainer.run(&block, [&x], move |layer, [x]| x.apply(layer)? * &own);
        assert_says(captures, "a `Var` of your own");
        assert_says(trainer.forward(&block, &x.t()?), "cannot take F32 of shape [3, 100]");
        assert_says(trainer.check_gradients(|_| x.sum_all()), "on a mesh of one rank");

        let narrow =
            Hsdp::new(mesh, blueprint.units(), HsdpConfig::default().param_dtype(DType::BF16))?;
        assert_eq!(Trainer::new(&narrow).is_err(), trainer.device().is_cpu());
        Ok(())
    });
}

#[test]
fn a_backward_after_a_step_is_refused() {
    on_mesh(&[1], |mesh| {
        let mut blueprint = Blueprint::new();
        let block = blueprint.block("block", |vb| Linear::new(3, 3, vb))?;
        let model = hsdp(mesh, blueprint.units())?;
        let trainer = Trainer::new(&model)?;
        let x = input(&trainer)?;
        let [first, second] = [(); 2].map(|()| trainer.forward(&block, &x)?.sum_all());
        trainer.backward(&first?)?;
        descend(&model)?;
        assert_says(trainer.backward(&second?), "a step has changed the weights");
        Ok(())
    });
}

#[test]
fn the_library_s_errors_come_back_out_of_candle_s() {
    let ours = devicemesh::World::on_threads(1, |world| world.abort("a cause")).unwrap().remove(0);
    let theirs = devicemesh::candle::candle_core::Error::from(ours.clone());
    assert_eq!((theirs.to_string(), theirs.into()), (ours.to_string(), ours));
}

#[test]
fn a_pattern_that_matches_nothing_is_an_error() {
    type Mistake = fn(&mut Blueprint);
    let mistakes: [(Mistake, &str); 4] = [
        (
            |it| it.freeze(|name| name == "weights"),
            r#"freeze` matched none of the 2 parameters added so far, which have names like ["weight", "bias"]"#,
        ),
        (|it| it.freeze_as(|name| name == "weights", DType::BF16), "freeze_as` matched none"),
        (|it| it.allow_unused(|name| name == "weights"), "allow_unused` matched none"),
        (|it| it.treat_as_buffer("bias"), r#"treat_as_buffer("bias")` matched no tensor"#),
    ];
    under_both(&[1], |mesh, strategy| {
        for (mistake, words) in mistakes {
            let mut blueprint = Blueprint::new();
            blueprint.block("block", |vb| Linear::new(3, 3, vb))?;
            mistake(&mut blueprint);
            assert_says(strategy.build(mesh, &blueprint).map(drop), words);
        }
        Ok(())
    });
}

#[test]
fn a_caught_panic_in_backward_leaves_the_step_refused() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let first = blueprint.block("first", |vb| Linear::new(3, 3, vb.pp("first")))?;
        let last = blueprint.block("last", |vb| Linear::new(3, 3, vb.pp("last")))?;
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let (trainer, before) =
            (trainer.with_activations(Activations::Recompute), weights(&*model)?);
        let loss = |panics_in_backward: bool| {
            let has_run = AtomicBool::new(false);
            let x = trainer.run(&first, [&input(&trainer)?], move |layer, [x]| {
                assert!(
                    !(has_run.swap(true, Ordering::Relaxed) && panics_in_backward),
                    "on purpose"
                );
                x.apply(layer)
            })?;
            Outcome::Ok(trainer.forward(&last, &x)?.sum_all()?)
        };

        let failing = loss(true)?;
        assert!(catch_unwind(AssertUnwindSafe(|| trainer.backward(&failing))).is_err());
        // A good microbatch after it must not make the half-written gradients look complete.
        assert_says(trainer.backward(&loss(false)?), "failed halfway");
        assert_says(descend(&*model), "failed halfway");
        assert_eq!(weights(&*model)?, before);

        model.zero_grad()?;
        assert_says(loss(false)?.backward(), "in place of `loss.backward()`");
        trainer.backward(&loss(false)?)?;
        descend(&*model)?;
        assert_ne!(weights(&*model)?, before);
        Ok(())
    });
}

#[test]
fn a_backward_after_the_weights_were_replaced_is_refused() {
    under_both(&[1], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let block = blueprint.block("block", |vb| Linear::new(3, 3, vb))?;
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let (model, folder) = (&*model, tempfile::tempdir()?);
        let saved = Checkpoints::new(folder.path()).save(0, State::of(model))?;
        let replacements: [&dyn Fn() -> devicemesh::Result<()>; 3] = [
            &|| model.write(model.units().find("bias")?, [1.0_f32; 3].as_slice().into()),
            &|| checkpoint::load(&saved, State::of(model)).map(drop),
            &|| Pretrained::new(&saved).load(model).map(drop),
        ];
        let loss = || Outcome::Ok(trainer.forward(&block, &input(&trainer)?)?.sum_all()?);
        for replace in replacements {
            let outdated = loss()?;
            replace()?;
            assert_says(trainer.backward(&outdated), "`write` or `Pretrained` has");
            model.zero_grad()?;

            // An outdated forward that is never differentiated does not stand in the way of a new one.
            loss()?;
            replace()?;
            trainer.backward(&loss()?)?;
            descend(model)?;
        }
        Ok(())
    });
}
