//! Faults that users of other libraries have met, each on the smallest model that shows it.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::model::{GradientSync, Init, ParamId, Pass, Units};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel, DdpConfig, HsdpConfig, Optimizer};

use crate::common::{Outcome, assert_error};
use crate::training::support::{
    Strategy, assert_close, backward, descend, noise, on_mesh, read, under_each_strategy, vectors,
    weights,
};
use crate::training::toy::{Batch, Toy};

fn replicas_start_equal_whatever_their_seeds(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let start = |seed| weights(&strategy.with_seed(seed).build(mesh, Toy::describe().1)?);
        assert_eq!(start(7 + mesh.rank() as u64)?, start(7)?);
        assert_ne!(start(8)?, start(7)?);
        Ok(())
    });
}

fn the_norm_counts_every_shard_and_each_replica_once(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [param]) = vectors([25]);
        let model = strategy.build(mesh, units)?;
        // Its ends lie in the first shard and in the last.
        backward(&model, param, &[&[3.0][..], &[0.0; 23], &[4.0]].concat())?;
        assert_eq!(model.clip_grad_norm(f32::INFINITY)?, 5.0);
        assert_eq!(model.clip_grad_norm(1.0)?, 5.0);
        descend(&model)?;
        assert_close(&read(&model, param)?, &[&[0.4][..], &[1.0; 23], &[0.2]].concat(), 1e-6);
        Ok(())
    });
}

fn ranks_may_use_different_parameters_of_a_unit(strategy: impl Strategy) {
    for (shape, lens) in [([1, 2], [3, 3]), ([1, 2], [2, 21]), ([2, 1], [3, 3]), ([2, 1], [2, 21])]
    {
        on_mesh(&shape, |mesh| {
            let (units, params) = vectors(lens);
            let (model, rank) = (strategy.build(mesh, units)?, mesh.rank());
            // In the second step the ranks swap, and find the first step's values in their buffers.
            for mine in [rank, 1 - rank] {
                backward(&model, params[mine], &vec![[2.0, 8.0][mine]; lens[mine]])?;
                descend(&model)?;
            }
            assert_eq!(weights(&model)?, [vec![-1.0; lens[0]], vec![-7.0; lens[1]]].concat());
            Ok(())
        });
    }
}

fn a_parameter_that_no_rank_uses_does_not_decay(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [used, unused, last]) = vectors([3, 4, 1]);
        let model = strategy.build(mesh, units)?;
        let mut optimizer = AdamW::new(&model, 0.1, AdamWConfig::default().weight_decay(0.5))?;
        match mesh.rank() {
            3 => backward(&model, last, &[0.0])?,
            _ => backward(&model, used, &[0.0; 3])?,
        }
        optimizer.step(&model)?;
        assert_eq!(read(&model, unused)?, [1.0; 4]);
        assert_eq!([read(&model, used)?, read(&model, last)?].concat(), [0.95; 4]);
        Ok(())
    });
}

fn frozen_parameters_stay_and_add_nothing_to_the_norm(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (toy, mut units) = Toy::describe();
        // All of the first unit, and a part of the second.
        let (net1, net2) = (toy.net1.1, toy.net2.1);
        [net1.weight(), net1.bias().unwrap(), net2.weight()]
            .into_iter()
            .for_each(|id| units.freeze(id));
        let model = strategy.build(mesh, units)?;
        let before = weights(&model)?;
        toy.learn(&model, &Batch::random(4, mesh.rank()), 1.0)?;
        let norm = model.clip_grad_norm(f32::INFINITY)?;
        descend(&model)?;

        let moves =
            Vec::from_iter(weights(&model)?.iter().zip(&before).map(|(new, old)| new - old));
        let (frozen, bias) = moves.split_at(moves.len() - 5);
        assert!(frozen.iter().all(|&moved| moved == 0.0) && norm > 0.01);
        assert_close(&[bias.iter().map(|moved| moved * moved).sum::<f32>().sqrt()], &[norm], 1e-6);
        Ok(())
    });
}

fn a_tied_weight_gets_the_sum_of_its_gradients(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (mut units, [tied]) = vectors([3]);
        let (ends, middle) = (units.param(tied)?.unit(), units.add_unit("middle"));
        let between = units.add_param(middle, "between", [1], Init::Constant(1.0));
        let model = strategy.build(mesh, units)?;
        [ends, middle, ends].iter().try_for_each(|unit| model.forward(unit, |_| Ok(())))?;
        backward(&model, tied, &[1.0, 2.0, 3.0])?;
        backward(&model, between, &[4.0])?;
        backward(&model, tied, &[10.0, 20.0, 30.0])?;
        descend(&model)?;
        assert_eq!(weights(&model)?, [-10.0, -21.0, -32.0, -3.0]);
        Ok(())
    });
}

fn parameters_smaller_than_the_shard_count_work(strategy: impl Strategy) {
    for shards in [1, 4, 8] {
        on_mesh(&[shards], |mesh| {
            let mut units = Units::new();
            let [weight, bias] = [("weight", &[5, 10][..]), ("bias", &[1])].map(|(name, shape)| {
                let unit = units.add_unit(name);
                units.add_param(unit, name, shape, Init::Normal { std: 1.0 })
            });
            let model = strategy.build(mesh, units)?;
            let (before, gradient) = (weights(&model)?, noise(51, 0));
            assert!(before.iter().all(|&value| value != 0.0));
            backward(&model, bias, &gradient[50..])?;
            backward(&model, weight, &gradient[..50])?;
            descend(&model)?;
            let expected = Vec::from_iter(before.iter().zip(gradient).map(|(w, g)| w - g));
            assert_close(&weights(&model)?, &expected, 1e-6);
            assert_eq!(model.read(weight)?.shape(), [5, 10]);
            Ok(())
        });
    }
}

fn written_values_come_from_the_first_rank_and_touch_no_neighbour(strategy: impl Strategy) {
    on_mesh(&[2, 3], |mesh| {
        let (units, [_, middle, _]) = vectors([2, 31, 1]);
        let model = strategy.build(mesh, units)?;
        model.write(middle, noise(31, mesh.rank()).as_slice().into())?;
        assert_eq!(weights(&model)?, [vec![1.0; 2], noise(31, 0), vec![1.0]].concat());
        Ok(())
    });
}

fn discarded_gradients_leave_no_trace(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [param]) = vectors([3]);
        let model = strategy.with_divisor(2.0).build(mesh, units)?;
        for sync in [GradientSync::Full, GradientSync::WithinShard, GradientSync::None] {
            model.set_gradient_sync(sync);
            backward(&model, param, &[f32::NAN; 3])?;
            model.zero_grad()?;
            backward(&model, param, &[1.0; 3])?;
            descend(&model)?;
        }
        assert_eq!(read(&model, param)?, [1.0 - 3.0 * 4.0 / 2.0; 3]);
        Ok(())
    });
}

fn finishing_a_backward_reduces_a_unit_that_only_one_rank_wrote(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [param]) = vectors([2]);
        let (unit, model) = (units.param(param)?.unit(), strategy.build(mesh, units)?);
        drop(model.unshard(&[unit], Pass::Backward)?);
        if mesh.rank() == 0 {
            model.gradient(param)?.overwrite()?.0.copy_from(&[4.0f32, 8.0])?;
        }
        model.finish_backward()?;
        descend(&model)?;
        assert_eq!(read(&model, param)?, [0.0, -1.0]);
        Ok(())
    });
}

fn all_ranks_take_the_first_one_s_buffers_at_a_step(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (mut units, [param]) = vectors([1]);
        let [mean, count] = [("mean", 3), ("count", 1)]
            .map(|(name, len)| units.add_buffer(name, [len], Init::Constant(7.0)));
        let model = strategy.build(mesh, units)?;
        model.buffer(mean)?.view_mut().copy_from(&noise(3, mesh.rank()))?;
        backward(&model, param, &[1.0])?;
        let lent = model.buffer(count)?;
        assert_error(descend(&model), Invalid, "buffers is still lent");
        drop(lent);
        descend(&model)?;
        assert_eq!(model.buffer(mean)?.view().to_vec::<f32>()?, noise(3, 0));
        assert_eq!(model.buffer(count)?.view().to_vec::<f32>()?, [7.0]);
        Ok(())
    });
}

fn one_rank_s_infinity_is_everyone_s_norm_and_the_step_can_be_skipped(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [param]) = vectors([4]);
        let model = strategy.with_dtypes(DType::BF16, DType::BF16).build(mesh, units)?;
        backward(
            &model,
            param,
            &[0.0, 0.0, 0.0, if mesh.rank() == 2 { f32::INFINITY } else { 0.0 }],
        )?;
        assert_eq!(model.clip_grad_norm(1.0)?, f32::INFINITY);
        model.zero_grad()?;
        backward(&model, param, &[2.0; 4])?;
        descend(&model)?;
        assert_eq!(read(&model, param)?, [-1.0; 4]);
        Ok(())
    });
}

fn counted_samples_give_the_gradient_of_their_mean(strategy: impl Strategy) {
    for shape in [[1, 2], [2, 1]] {
        on_mesh(&shape, |mesh| {
            let (toy, units) = Toy::describe();
            let (model, even) =
                (strategy.with_count().build(mesh, units.clone())?, strategy.build(mesh, units)?);
            for split in [1, 0] {
                let (all, rows) =
                    (Batch::random(4, split), [0..split, split..4][mesh.rank()].clone());
                let mine = Batch {
                    inputs: all.inputs[10 * rows.start..10 * rows.end].into(),
                    targets: all.targets[5 * rows.start..5 * rows.end].into(),
                };
                toy.learn(&model, &mine, rows.len() as f32)?;
                model.count_samples(rows.len())?;
                toy.learn(&even, &all, 1.0)?;
                assert_close(&[model.clip_grad_norm(9.0)?], &[even.clip_grad_norm(9.0)?], 1e-6);
                descend(&model).and(descend(&even))?;
                assert_close(&weights(&model)?, &weights(&even)?, 1e-6);
            }
            assert_error(even.count_samples(1), Invalid, "unless the config has divide_by_count");
            toy.learn(&model, &Batch::random(1, 0), 1.0)?;
            assert_error(descend(&model), Invalid, "no rank has counted a sample");
            Ok(model.zero_grad()?)
        });
    }
}

#[test]
fn a_replica_whose_weight_was_altered_is_named_on_every_rank() {
    fn alter_rank_3(model: impl DataParallel, param: ParamId, rest: &str) -> Outcome {
        backward(&model, param, &[0.0; 8])?;
        model.check_replicas()?;
        model.update(&mut |shard| {
            let last = shard.weights.len() - 1;
            shard.weights.slice(last..last + 1)?.copy_from(&[if model.mesh().rank() == 3 {
                1.000_000_1_f32
            } else {
                1.0
            }])
        })?;
        assert_error(
            model.check_replicas(),
            Mismatch,
            &format!(r#"parameter "b" on rank 3 is not as on {rest}"#),
        );
        Ok(())
    }
    on_mesh(&[3, 2], |mesh| {
        let (units, [_, param]) = vectors([8, 8]);
        alter_rank_3(HsdpConfig::default().build(mesh, units.clone())?, param, "ranks 1, 5")?;
        alter_rank_3(DdpConfig::default().build(mesh, units)?, param, "ranks 0-2, 4, 5")
    });
}

under_each_strategy!(
    replicas_start_equal_whatever_their_seeds,
    the_norm_counts_every_shard_and_each_replica_once,
    ranks_may_use_different_parameters_of_a_unit,
    a_parameter_that_no_rank_uses_does_not_decay,
    frozen_parameters_stay_and_add_nothing_to_the_norm,
    a_tied_weight_gets_the_sum_of_its_gradients,
    parameters_smaller_than_the_shard_count_work,
    written_values_come_from_the_first_rank_and_touch_no_neighbour,
    discarded_gradients_leave_no_trace,
    finishing_a_backward_reduces_a_unit_that_only_one_rank_wrote,
    all_ranks_take_the_first_one_s_buffers_at_a_step,
    one_rank_s_infinity_is_everyone_s_norm_and_the_step_can_be_skipped,
    counted_samples_give_the_gradient_of_their_mean
);
