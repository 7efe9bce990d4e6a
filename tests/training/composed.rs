//! Several optimizers on one model, and an average of its weights.

use devicemesh::ErrorKind::{BadFile, Invalid};
use devicemesh::checkpoint::{Checkpoints, Export, Pretrained, State};
use devicemesh::model::{OptimizerState, ParamId, Shard};
use devicemesh::optim::{AdamW, AdamWConfig, Ema, Sgd, SgdConfig};
use devicemesh::{DType, DataParallel, Optimizer, Result};

use crate::common::assert_error;
use crate::training::checkpoint::{in_folder, names};
use crate::training::support::{
    Strategy, backward, descend, hsdp, noise, on_mesh, read, under_each_strategy, vectors, weights,
};

fn backward_all(model: &impl DataParallel, seed: usize) -> Result<()> {
    let mut params = model.units().params().iter();
    params.try_for_each(|param| backward(model, param.id(), &noise(param.len(), seed)))
}

fn momentum() -> SgdConfig {
    SgdConfig::default().momentum(0.5)
}

fn each_parameter_follows_and_pays_for_its_own_rule(strategy: impl Strategy) {
    in_folder(&[2, 2], |mesh, shared| {
        let (units, [a, b, c, d]) = vectors([16, 24, 8, 16]);
        let build = || strategy.build(mesh, units.clone());
        let split = |model: &dyn DataParallel| {
            let adamw = AdamW::for_params(model, [a, c], 0.1, AdamWConfig::default())?;
            Ok::<_, devicemesh::Error>((
                Sgd::for_params(model, adamw.other_params(), 0.2, momentum())?,
                adamw,
            ))
        };
        let (model, only_adamw, only_sgd) = (build()?, build()?, build()?);
        let mut all_adamw = AdamW::new(&only_adamw, 0.1, AdamWConfig::default())?;
        let mut all_sgd = Sgd::new(&only_sgd, 0.2, momentum())?;
        let checkpoints = Checkpoints::new(&shared.path);
        for step in 0..3 {
            // New optimizers each time, which are listed in another order than they were saved in.
            let (mut sgd, mut adamw) = split(&model)?;
            checkpoints.resume(State::of(&model).optimizer(&mut sgd).optimizer(&mut adamw))?;
            [&model, &only_adamw, &only_sgd]
                .into_iter()
                .try_for_each(|it| backward_all(it, step))?;
            sgd.step(&model).and_then(|()| adamw.step(&model))?;
            all_adamw.step(&only_adamw).and_then(|()| all_sgd.step(&only_sgd))?;
            checkpoints
                .save(step as u64, State::of(&model).optimizer(&mut adamw).optimizer(&mut sgd))?;

            let bytes = |optimizer: &mut dyn Optimizer| optimizer.state().unwrap().bytes();
            assert_eq!(bytes(&mut adamw) / 2 + bytes(&mut sgd), bytes(&mut all_sgd));
        }
        for (param, expected) in
            [(a, &only_adamw), (b, &only_sgd), (c, &only_adamw), (d, &only_sgd)]
        {
            assert_eq!(read(&model, param)?, read(expected, param)?);
        }
        let slots = ["optimizer-exp_avg", "optimizer-exp_avg_sq", "optimizer2-momentum_buffer"];
        let files = names(&checkpoints.latest()?.unwrap());
        assert_eq!(files[3..], slots.map(|slot| format!("{slot}-00001-of-00001.state")));
        Ok(())
    });
}

fn a_step_that_leaves_out_or_repeats_a_parameter_is_named(strategy: impl Strategy) {
    in_folder(&[2], |mesh, shared| {
        let (units, [a, b]) = vectors([1, 1]);
        let model = strategy.build(mesh, units)?;
        let only = |param: ParamId| Sgd::for_params(&model, [param], 1.0, SgdConfig::default());
        [a, b].into_iter().try_for_each(|param| backward(&model, param, &[1.0]))?;
        only(a)?.step(&model)?;
        let words = r#"no optimizer has stepped parameter "b""#;
        assert_error(backward(&model, a, &[1.0]), Invalid, words);
        assert_error(model.clip_grad_norm(1.0), Invalid, words);
        assert_error(Checkpoints::new(&shared.path).save(1, State::of(&model)), Invalid, words);
        assert_error(descend(&model), Invalid, r#"parameter "a" has been stepped already"#);
        only(b)?.step(&model)?;
        assert_eq!(weights(&model)?, [0.0; 2]);
        assert_error(
            Sgd::for_params(&model, [], 1.0, SgdConfig::default()),
            Invalid,
            "at least one",
        );
        Ok(())
    });
}

/// Sets each weight to its index.
struct Number(OptimizerState);

impl Optimizer for Number {
    fn update(&mut self, mut shard: Shard<'_>) -> Result<()> {
        shard.pieces.iter().try_for_each(|piece| {
            let indices =
                Vec::from_iter((piece.offset..).take(piece.range.len()).map(|it| it as f32));
            shard.weights.view_mut().slice(piece.range.clone())?.copy_from(&indices)
        })
    }

    fn state(&mut self) -> Option<&mut OptimizerState> {
        Some(&mut self.0)
    }
}

#[test]
fn an_optimizer_takes_no_other_parameter_and_loses_no_saved_state() {
    in_folder(&[2], |mesh, shared| {
        let (units, [a, b]) = vectors([8, 8]);
        let (model, checkpoints) = (hsdp(mesh, units)?, Checkpoints::new(&shared.path));
        let [first, second] = [a, b].map(|it| Sgd::for_params(&model, [it], 0.1, momentum()));
        let (mut first, mut second) = (first?, second?);
        backward_all(&model, 0)?;
        let updated = model.update(&mut |shard| first.update(shard));
        assert_error(updated, Invalid, "\"b\", which is not one of its parameters");
        model.zero_grad()?;

        backward_all(&model, 0)?;
        first.step(&model).and_then(|()| second.step(&model))?;
        checkpoints.save(1, State::of(&model).optimizer(&mut first).optimizer(&mut second))?;
        let mut of_both = Sgd::new(&model, 0.1, momentum())?;
        let resumed = checkpoints.resume(State::of(&model).optimizer(&mut of_both));
        assert_error(resumed, BadFile, "the state of \"b\" in another SGD");
        Ok(())
    });
}

fn a_user_s_rule_learns_where_its_pieces_lie(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let (units, [a, b, c]) = vectors([5, 37, 3]);
        let model = strategy.build(mesh, units)?;
        backward_all(&model, 0)?;
        Number(OptimizerState::for_params(&model, [b, c], "number", &[], 0.0)?).step(&model)?;
        model.zero_grad()?;
        assert_eq!(read(&model, a)?, [1.0; 5]);
        assert_eq!(read(&model, b)?, Vec::from_iter((0..37).map(|index| index as f32)));
        assert_eq!(read(&model, c)?, [0.0, 1.0, 2.0]);
        Ok(())
    });
}

fn an_average_is_evaluated_saved_and_exported(strategy: impl Strategy) {
    in_folder(&[2, 2], |mesh, shared| {
        let (units, [a]) = vectors([33]);
        let (unit, model) = (units.param(a)?.unit(), strategy.build(mesh, units.clone())?);
        let (checkpoints, out) =
            (Checkpoints::new(shared.path.join("run")), shared.path.join("out"));
        // The weights go from 1 to -3, -7 and -11, and their average to -3, -4 and -5.75.
        let mut ema = Ema::new(&model, 0.75)?;
        for step in 0..3 {
            ema = Ema::new(&model, 0.75)?;
            checkpoints.resume(State::of(&model).average(&mut ema))?;
            backward(&model, a, &[4.0; 33])?;
            descend(&model)?;
            ema.update(&model)?;
            checkpoints.save(step, State::of(&model).average(&mut ema))?;
        }
        ema.with_average(&model, || {
            assert_eq!(model.evaluate(unit, |params| params.get(a)?.to_vec::<f32>())?, [-5.75; 33]);
            assert_error(backward(&model, a, &[0.0; 33]), Invalid, "an average stands in");
            assert_error(
                model.write(a, [0.0_f32; 33].as_slice().into()),
                Invalid,
                "an average stands in",
            );
            assert_error(checkpoints.save(3, State::of(&model)), Invalid, "not their average");
            Export::new(&out, DType::F32).save(&model)
        })?;
        assert_eq!(read(&model, a)?, [-11.0; 33]);
        Pretrained::new(&out).load(&model)?;
        assert_eq!(read(&model, a)?, [-5.75; 33]);
        assert_error(Ema::new(&model, 1.5), Invalid, "from 0 to 1");
        Ok(())
    });
}

under_each_strategy!(
    each_parameter_follows_and_pays_for_its_own_rule,
    a_step_that_leaves_out_or_repeats_a_parameter_is_named,
    a_user_s_rule_learns_where_its_pieces_lie,
    an_average_is_evaluated_saved_and_exported,
);
