//! Ranks that differ in what they must do alike get an error, and never different weights.

use std::thread;
use std::time::Duration;

use devicemesh::ErrorKind::Mismatch;
use devicemesh::checkpoint::{Checkpoints, State};
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::ddp::{Bucket, CommHook, Reduction};
use devicemesh::model::{Init, Units};
use devicemesh::optim::{AdamW, AdamWConfig, Muon, MuonConfig, Sgd, SgdConfig};
use devicemesh::{Buffer, DataParallel, Ddp, DeviceMesh, Group, Optimizer, ReduceOp, Result};

use crate::common::{assert_error, device, on_processes};
use crate::training::support::{
    Strategy, backward, descend, fine, hsdp, layers, mesh, on_mesh, read, under_each_strategy,
    vectors,
};

/// Runs `main` on 2 ranks, which must end in a mismatch with all of these words.
#[track_caller]
fn assert_told(shape: [usize; 2], words: &[&str], main: impl FnOnce(&DeviceMesh) -> Result<()>) {
    let result = on_processes(2, |world| {
        let mesh = mesh(world, &shape)?;
        main(&mesh)?;
        // A GPU shows a difference once the host has waited for it.
        Ok(mesh.device().synchronize()?)
    });
    words.iter().for_each(|words| assert_error(result.clone(), Mismatch, words));
}

#[test]
fn two_models_that_look_alike_are_not_mixed() {
    assert_told([1, 2], &["of model 1", "of model 2"], |mesh| {
        let mut models = Vec::new();
        for _ in 0..2 {
            let (units, [(unit, _)]) = layers([16]);
            models.push((hsdp(mesh, units)?, unit));
        }
        models.rotate_left(mesh.rank());
        models.iter().try_for_each(|(model, unit)| model.evaluate(unit, |_| Ok(())))
    });
}

#[test]
fn models_whose_groups_wait_for_each_other_are_named() {
    if device() != "cpu" {
        return;
    }
    let words = ["in a circle", "rank 0 waits for rank 1", "for model 1", "for model 2"];
    assert_told([2, 1], &words, |mesh| {
        let mut models = Vec::new();
        for mesh in [mesh.clone(), crate::training::support::mesh(mesh.world(), &[2, 1])?] {
            let (units, [param]) = vectors([16]);
            models.push((hsdp(&mesh, units)?, param));
        }
        models.rotate_left(mesh.rank());
        models.iter().try_for_each(|(model, param)| {
            backward(model, *param, &[1.0; 16]).and_then(|()| descend(model))
        })
    });
}

#[test]
fn models_in_two_threads_may_wait_for_each_other() {
    if device() != "cpu" {
        return;
    }
    on_processes(2, |world| {
        let mut models = Vec::new();
        for _ in 0..2 {
            let (units, [param]) = vectors([1]);
            models.push((hsdp(&mesh(world, &[2, 1])?, units)?, param));
        }
        models.rotate_left(world.rank());
        // Each rank's first thread waits for the other rank's second, which is late.
        let train = |late: usize| {
            let (model, param) = &models[late];
            thread::sleep(Duration::from_millis(700 * late as u64));
            backward(model, *param, &[1.0]).and_then(|()| descend(model))
        };
        Ok(thread::scope(|scope| {
            let threads = [0, 1].map(|late| scope.spawn(move || train(late)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?)
    })
    .unwrap();
}

fn a_sum_that_one_rank_alone_has_discarded_is_never_applied(strategy: impl Strategy) {
    for shape in [[2, 1], [1, 2]] {
        assert_told(
            shape,
            &["with 1 earlier reduction", "rank 1 called", "with 0 earlier"],
            |mesh| {
                let (units, [param]) = vectors([16]);
                let model = strategy.build(mesh, units)?;
                backward(&model, param, &[100.0; 16])?;
                if mesh.rank() == 1 {
                    model.zero_grad()?;
                }
                backward(&model, param, &[1.0; 16])?;
                descend(&model)
            },
        );
    }
}

fn a_step_that_one_rank_alone_has_skipped_is_never_saved(strategy: impl Strategy) {
    let folder = tempfile::tempdir().unwrap();
    assert_told([2, 1], &["after 1 step", "rank 1 called", "after 0 steps"], |mesh| {
        let (units, [param]) = vectors([2]);
        let model = strategy.build(mesh, units)?;
        backward(&model, param, &[3.0, 4.0])?;
        model.clip_grad_norm(1.0)?;
        if mesh.rank() == 1 { model.zero_grad() } else { descend(&model) }?;
        Checkpoints::new(&folder).save(1, State::of(&model)).map(drop)
    });
}

fn rates_are_compared_before_any_weight_moves(strategy: impl Strategy) {
    assert_told([1, 2], &["learning rate 1,", "learning rate 0.5"], |mesh| {
        let (units, [param]) = vectors([16]);
        let model = strategy.build(mesh, units)?;
        backward(&model, param, &[1.0; 16])?;
        Sgd::new(&model, [1.0, 0.5][mesh.rank()], SgdConfig::default())?.step(&model)
    });
}

fn rates_that_differ_after_a_clip_are_named_by_the_next_step(strategy: impl Strategy) {
    assert_told([1, 2], &["learning rate 1,", "learning rate 0.5"], |mesh| {
        let (units, [param]) = vectors([16]);
        let model = strategy.build(mesh, units)?;
        let mut optimizer = Sgd::new(&model, 1.0, SgdConfig::default())?;
        for lr in [[1.0, 0.5][mesh.rank()], 1.0] {
            backward(&model, param, &[1.0; 16])?;
            model.clip_grad_norm(1.0)?;
            optimizer.set_lr(lr)?;
            optimizer.step(&model)?;
        }
        read(&model, param).map(drop)
    });
}

fn rates_of_an_optimizer_inside_a_closure_are_compared(strategy: impl Strategy) {
    assert_told([2, 1], &["learning rate 1,", "learning rate 0.5"], |mesh| {
        let (units, [param]) = vectors([16]);
        let model = strategy.build(mesh, units)?;
        let mut optimizer = Sgd::new(&model, [1.0, 0.5][mesh.rank()], SgdConfig::default())?;
        backward(&model, param, &[1.0; 16])?;
        model.update(&mut |shard| optimizer.update(shard))?;
        model.check_replicas()
    });
}

#[test]
fn an_update_that_fails_on_one_rank_alone_is_named() {
    assert_told([2, 1], &["after a failed update"], |mesh| {
        let (units, [param]) = vectors([16]);
        let model = Ddp::new(mesh, units, fine())?;
        backward(&model, param, &[1.0; 16])?;
        // The wrong type fails the update, and leaves the job running.
        let updated = model.update(&mut |shard| match mesh.rank() {
            0 => Ok(()),
            _ => shard.weights.into_slice::<f64>().map(drop),
        });
        updated.or_else(|_| model.zero_grad())?;
        backward(&model, param, &[1.0; 16])?;
        descend(&model)
    });
}

#[test]
fn whole_matrices_of_two_models_are_not_mixed() {
    assert_told([1, 2], &["of model 1", "of model 2"], |mesh| {
        let mut models = Vec::new();
        for _ in 0..2 {
            let mut units = Units::new();
            let unit = units.add_unit("only");
            let matrix = units.add_param(unit, "matrix", [4, 4], Init::Constant(1.0));
            let model = hsdp(mesh, units)?;
            backward(&model, matrix, &[1.0; 16])?;
            model.clip_grad_norm(1.0)?;
            models.push((Muon::new(&model, [matrix], 0.1, MuonConfig::default())?, model));
        }
        models.rotate_left(mesh.rank());
        models.iter_mut().try_for_each(|(muon, model)| muon.step(model))
    });
}

fn clipping_limits_are_compared(strategy: impl Strategy) {
    assert_told([1, 2], &["clipping at 1,", "clipping at 2"], |mesh| {
        let (units, [param]) = vectors([2]);
        let model = strategy.build(mesh, units)?;
        backward(&model, param, &[3.0, 4.0])?;
        model.clip_grad_norm([1.0, 2.0][mesh.rank()]).map(drop)
    });
}

#[test]
fn configs_of_single_parameters_are_compared() {
    assert_told([1, 2], &["other optimizer settings"], |mesh| {
        let (units, params) = vectors([8, 8]);
        let model = hsdp(mesh, units)?;
        let mut optimizer = AdamW::new(&model, 1.0, AdamWConfig::default())?;
        optimizer.set_config(params[mesh.rank()], AdamWConfig::default().weight_decay(0.0))?;
        backward(&model, params[0], &[1.0; 8])?;
        optimizer.step(&model)
    });
}

struct Sum<const TYPE: usize>;

impl<const TYPE: usize> CommHook for Sum<TYPE> {
    fn start(&mut self, group: &Group, _: &Bucket, gradients: Buffer) -> Result<Reduction> {
        Ok(group.start_all_reduce(gradients, ReduceOp::Sum).into())
    }
}

#[test]
fn hooks_are_compared() {
    assert_told([2, 1], &["hook"], |mesh| {
        let (units, [param]) = vectors([8]);
        let model = Ddp::new(mesh, units, fine())?;
        if mesh.rank() == 0 { model.set_hook(Sum::<0>) } else { model.set_hook(Sum::<1>) }?;
        backward(&model, param, &[1.0; 8])?;
        descend(&model)
    });
}

#[test]
fn a_save_compares_what_only_the_first_rank_writes() {
    let folder = tempfile::tempdir().unwrap();
    let cases =
        [(true, "rank 0 has SGD at the learning rate 1, rank 1"), (false, "has a sampler at")];
    for (rates_differ, words) in cases {
        on_mesh(&[1, 2], |mesh| {
            let model = hsdp(mesh, vectors([2]).0)?;
            let mut optimizer = Sgd::new(&model, 1.0, SgdConfig::default())?;
            let mut sampler = Sampler::new(mesh, 10, 2, SamplerConfig::default())?;
            match (mesh.rank(), rates_differ) {
                (1, true) => optimizer.set_lr(0.5)?,
                (1, false) => drop(sampler.next_batch()),
                _ => {}
            }
            let state = State::of(&model).optimizer(&mut optimizer).sampler(&mut sampler);
            assert_error(Checkpoints::new(&folder).save(1, state), Mismatch, words);
            Ok(())
        });
    }
}

fn a_rank_that_saves_alone_is_told_at_once(strategy: impl Strategy) {
    let folder = tempfile::tempdir().unwrap();
    assert_told([1, 2], &["(save)"], |mesh| {
        let (units, [param]) = vectors([2]);
        let model = strategy.build(mesh, units)?;
        if mesh.rank() == 0 {
            Checkpoints::new(&folder).save(1, State::of(&model))?;
        }
        backward(&model, param, &[1.0; 2])?;
        descend(&model)
    });
}

under_each_strategy!(
    a_sum_that_one_rank_alone_has_discarded_is_never_applied,
    a_step_that_one_rank_alone_has_skipped_is_never_saved,
    rates_are_compared_before_any_weight_moves,
    rates_that_differ_after_a_clip_are_named_by_the_next_step,
    rates_of_an_optimizer_inside_a_closure_are_compared,
    clipping_limits_are_compared,
    a_rank_that_saves_alone_is_told_at_once,
);
