//! Gradients and buffers that are not fit to be applied change nothing.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use devicemesh::ErrorKind::Invalid;
use devicemesh::checkpoint::{self, Checkpoints, State};
use devicemesh::data::{Sampler, SamplerConfig, Tail};
use devicemesh::model::{GradientSync, Init};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DataParallel, Ddp, Optimizer};

use crate::common::assert_error;
use crate::training::checkpoint::in_folder;
use crate::training::support::{
    Strategy, backward, descend, fine, on_mesh, read, under_each_strategy, vectors, weights,
};

fn a_step_whose_norm_is_not_finite_is_refused(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [a, b]) = vectors([9, 9]);
        let model = strategy.build(mesh, units)?;
        let mut optimizer = AdamW::new(&model, 0.5, AdamWConfig::default().weight_decay(0.0))?;
        let mut bad = [1.0; 9];
        bad[8] = f32::NAN;

        backward(&model, a, &[1.0; 9])?;
        backward(&model, b, if mesh.rank() == 3 { &bad } else { &[1.0; 9] })?;
        assert!(model.clip_grad_norm(1.0)?.is_nan());
        assert_error(optimizer.step(&model), Invalid, r#"the gradient of "b" is not finite."#);
        model.zero_grad()?;

        backward(
            &model,
            if mesh.rank() == 3 { b } else { a },
            &[[1.0, f32::INFINITY][mesh.rank() / 3]; 9],
        )?;
        assert!(model.clip_grad_norm(f32::INFINITY)?.is_infinite());
        let refusal = optimizer.step(&model);
        assert_eq!(refusal.as_ref().map_err(|error| error.rank()), Err(Some(3)));
        assert_error(refusal, Invalid, r#""b", which rank 3 alone wrote, is not finite"#);
        model.zero_grad()?;
        assert_eq!(weights(&model)?, [1.0; 18]);

        // Adam's first step moves each weight by the rate, so nothing was counted or kept.
        backward(&model, a, &[1.0; 9])?;
        optimizer.step(&model)?;
        assert_eq!(read(&model, a)?, [0.5; 9]);
        Ok(())
    });
}

fn a_step_that_a_gpu_skips_is_named_before_a_save_and_is_not_counted(strategy: impl Strategy) {
    in_folder(&[2], |mesh, shared| {
        let (units, [a]) = vectors([9]);
        let model = strategy.build(mesh, units)?;
        let mut optimizer = AdamW::new(&model, 0.5, AdamWConfig::default().weight_decay(0.0))?;
        backward(&model, a, &[f32::NAN; 9])?;
        model.clip_grad_norm_deferred(1.0)?;
        let stepped = optimizer.step(&model);
        let saved =
            stepped.and_then(|()| Checkpoints::new(&shared.path).save(1, State::of(&model)));
        assert_error(saved, Invalid, r#"the gradient of "a" is not finite"#);
        model.zero_grad()?;
        backward(&model, a, &[1.0; 9])?;
        optimizer.step(&model)?;
        assert_eq!(read(&model, a)?, [0.5; 9]);
        Ok(())
    });
}

fn weights_that_an_unclipped_step_has_spoiled_push_no_checkpoint_out(strategy: impl Strategy) {
    in_folder(&[2], |mesh, shared| {
        let (units, [a]) = vectors([2]);
        let (model, checkpoints) =
            (strategy.build(mesh, units)?, Checkpoints::new(&shared.path).keep(1));
        checkpoints.save(1, State::of(&model))?;
        backward(&model, a, &[0.0, f32::NAN])?;
        descend(&model)?;
        assert_error(checkpoints.save(2, State::of(&model)), Invalid, r#""a" holds a NaN"#);
        assert_eq!(checkpoints.resume(State::of(&model))?.map(|it| it.step()), Some(1));
        assert_eq!(read(&model, a)?, [1.0; 2]);
        Ok(())
    });
}

fn a_panic_that_the_caller_catches_leaves_no_gradient_to_apply(strategy: impl Strategy) {
    on_mesh(&[1], |mesh| {
        let (units, [a]) = vectors([2]);
        let (unit, model) = (units.param(a)?.unit(), strategy.build(mesh, units)?);
        // Unlike `panic!`, this prints nothing.
        let give_up = || resume_unwind(Box::new(()));
        let in_closure = || model.backward(unit, |_, grads| grads.overwrite(a).map(|_| give_up()));
        let with_primitives = || model.gradient(a)?.overwrite().map(|_| give_up());
        for fail in [&in_closure as &dyn Fn() -> devicemesh::Result<()>, &with_primitives] {
            assert!(catch_unwind(AssertUnwindSafe(|| model.no_sync(fail))).is_err());
            assert_error(descend(&model), Invalid, "failed halfway");
            assert_eq!(model.set_gradient_sync(GradientSync::Full), GradientSync::Full);
            model.zero_grad()?;
        }
        assert_eq!(read(&model, a)?, [1.0; 2]);
        Ok(())
    });
}

fn a_backward_is_refused_once_its_weights_have_changed(strategy: impl Strategy) {
    in_folder(&[2], |mesh, shared| {
        let (units, [a]) = vectors([2]);
        let (unit, model) = (units.param(a)?.unit(), strategy.build(mesh, units)?);
        let write = |values: [f32; 2]| model.write(a, values.as_slice().into());
        write([7.0, 5.0])?;
        let folder = Checkpoints::new(&shared.path).save(1, State::of(&model))?;
        let load = || checkpoint::load(&folder, State::of(&model)).map(drop);
        for change in [&load as &dyn Fn() -> _, &|| write([7.0, 5.0])] {
            write([2.0, 3.0])?;
            model.forward(unit, |_| Ok(()))?;
            change()?;
            assert_error(
                backward(&model, a, &[2.0, 3.0]),
                Invalid,
                "have changed since its forward",
            );
            model.forward(unit, |_| Ok(()))?;
            backward(&model, a, &[7.0, 5.0])?;
            descend(&model)?;
            assert_eq!(read(&model, a)?, [0.0; 2]);
        }
        Ok(())
    });
}

fn a_call_from_within_an_update_fails_at_once(strategy: impl Strategy) {
    on_mesh(&[1], |mesh| {
        let (units, [a]) = vectors([2]);
        let model = strategy.build(mesh, units)?;
        backward(&model, a, &[1.0; 2])?;
        assert_error(
            model.update(&mut |_| model.read(a).map(drop)),
            Invalid,
            "from within its own",
        );
        Ok(())
    });
}

fn buffers_come_from_a_rank_that_had_data(strategy: impl Strategy) {
    on_mesh(&[2], |mesh| {
        let (mut units, [a]) = vectors([1]);
        let mean = units.add_buffer("running_mean", [1], Init::Constant(0.0));
        let mask = units.add_buffer("mask", [1], Init::Constant(0.0));
        let model = strategy.build(mesh, units)?;
        model.buffer(mask)?.view_mut().copy_from(&[f32::NEG_INFINITY])?;
        let step = |mean_of_batch: f32| {
            model.buffer(mean)?.view_mut().copy_from(&[mean_of_batch])?;
            backward(&model, a, &[1.0])?;
            descend(&model)
        };
        let config = SamplerConfig::default().in_order().tail(Tail::Short);
        for batch in Sampler::new(mesh, 5, 4, config)?.take(2) {
            step(batch.indices.iter().sum::<usize>() as f32 / batch.indices.len() as f32)?;
        }
        assert_eq!(model.buffer(mean)?.view().to_vec::<f32>()?, [4.0]);

        assert_error(step(f32::NAN), Invalid, r#"a NaN in its buffers, as in "running_mean""#);
        assert_eq!(read(&model, a)?, [-1.0]);
        Ok(())
    });
}

#[test]
fn buffers_come_from_a_rank_that_has_not_joined() {
    on_mesh(&[2], |mesh| {
        let (mut units, [a]) = vectors([1]);
        let mean = units.add_buffer("running_mean", [1], Init::Constant(0.0));
        let model = Ddp::new(mesh, units, fine())?;
        let value = || Ok::<_, devicemesh::Error>(model.buffer(mean)?.view().to_vec::<f32>()?[0]);
        for _ in 0..[1, 4][mesh.rank()] {
            let moved = value()?.midpoint(8.0);
            model.buffer(mean)?.view_mut().copy_from(&[moved])?;
            backward(&model, a, &[1.0])?;
            descend(&model)?;
        }
        model.join(|| descend(&model))?;
        assert_eq!(value()?, 7.5);
        Ok(())
    });
}

under_each_strategy!(
    a_step_whose_norm_is_not_finite_is_refused,
    a_step_that_a_gpu_skips_is_named_before_a_save_and_is_not_counted,
    weights_that_an_unclipped_step_has_spoiled_push_no_checkpoint_out,
    a_panic_that_the_caller_catches_leaves_no_gradient_to_apply,
    a_backward_is_refused_once_its_weights_have_changed,
    a_call_from_within_an_update_fails_at_once,
    buffers_come_from_a_rank_that_had_data,
);
