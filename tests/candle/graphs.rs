//! Graphs that are more than a chain of blocks, or that differ between ranks.

use devicemesh::candle::candle_core::{DType, Result, Tensor, Var};
use devicemesh::candle::candle_nn::{self, Init};
use devicemesh::candle::{Activations, Block, Blueprint, Linear, Trainer, ops};

use crate::candle::model::{Layers, batch};
use crate::candle::{assert_says, under_both};
use crate::common::Outcome;
use crate::training::support::{assert_close, descend, noise, weights};

/// Adds a block that multiplies a column by one weight.
fn scale(blueprint: &mut Blueprint, name: &'static str, weight: f64) -> Result<Block<Linear>> {
    blueprint.block(name, move |vb| Linear::with_init(1, 1, Init::Const(weight), None, vb.pp(name)))
}

fn column(trainer: &Trainer, values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(values, (values.len(), 1), trainer.device())
}

#[test]
fn a_rank_with_an_empty_share_trains_with_residuals_outside_the_blocks() {
    for shape in [&[1, 2], &[2, 2]] {
        under_both(shape, |mesh, strategy| {
            let mut blueprint = Blueprint::new();
            let a = scale(&mut blueprint, "a", 2.0)?;
            let frozen = scale(&mut blueprint, "frozen", 3.0)?;
            let b = scale(&mut blueprint, "b", 1.0)?;
            blueprint.freeze(|name| name == "frozen.weight");
            for activations in [Activations::Keep, Activations::Recompute] {
                let (model, trainer) = strategy.build(mesh, &blueprint)?;
                let trainer = trainer.with_activations(activations);
                // The strategy divides by the number of ranks. Two microbatches add up to x = 1.
                let share = [mesh.size() as f32 / 2.0];
                for _ in 0..2 {
                    let mut h = column(&trainer, if mesh.rank() == 1 { &share } else { &[] })?;
                    for block in [&a, &frozen, &b] {
                        h = (&h + trainer.forward(block, &h)?)?;
                    }
                    trainer.backward(&h.sum_all()?)?;
                }
                descend(&*model)?;
                // The loss is (1 + a) (1 + frozen) (1 + b).
                assert_eq!(weights(&*model)?, [2.0 - 8.0, 3.0, 1.0 - 12.0]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_rank_that_adds_nothing_trains_alike_with_an_empty_batch_and_with_a_weight_of_zero() {
    under_both(&[1, 2], |mesh, strategy| {
        for layers in [Layers::Stock, Layers::Ours] {
            let mut blueprint = Blueprint::new();
            let blocks = layers.blocks(&mut blueprint)?;
            let train = |samples, weigh: &dyn Fn(Tensor) -> Result<Tensor>| {
                let (model, trainer) = strategy.build(mesh, &blueprint)?;
                let is_idle = mesh.rank() == 0;
                let batch = batch(0..if is_idle { samples } else { 3 }, trainer.device())?;
                let loss = blocks.loss(&trainer, &batch)?;
                trainer.backward(&if is_idle { weigh(loss)? } else { loss })?;
                descend(&*model)?;
                Outcome::Ok(weights(&*model)?)
            };
            let by_zero_tensor = train(1, &|loss| &loss * loss.zeros_like()?)?;
            assert_eq!(train(1, &|loss| loss * 0.0)?, by_zero_tensor);
            assert_eq!(train(0, &Ok)?, by_zero_tensor);
        }
        Ok(())
    });
}

#[test]
fn ranks_may_combine_the_results_of_blocks_differently() {
    under_both(&[1, 3], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let blocks = [scale(&mut blueprint, "a", 0.0)?, scale(&mut blueprint, "b", 0.0)?];
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let x = column(&trainer, &[3.0])?;
        let (a, b) = (trainer.forward(&blocks[0], &x)?, trainer.forward(&blocks[1], &x)?);
        trainer.backward(&[(&a + &b)?, (&b + &a)?, a][mesh.rank()])?;
        descend(&*model)?;
        assert_close(&weights(&*model)?, &[-3.0, -2.0], 1e-6);
        Ok(())
    });
}

#[test]
fn two_forwards_may_have_their_backwards_in_either_order() {
    under_both(&[1, 2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let block = scale(&mut blueprint, "a", 0.0)?;
        for order in [[0, 1], [1, 0]] {
            let (model, trainer) = strategy.build(mesh, &blueprint)?;
            let forward = |x| trainer.forward(&block, &column(&trainer, &[x])?);
            let losses = [forward(1.0)?, forward(2.0)?];
            order.into_iter().try_for_each(|at| trainer.backward(&losses[at]))?;
            descend(&*model)?;
            assert_eq!(weights(&*model)?, [-3.0]);
        }
        Ok(())
    });
}

#[test]
fn a_loss_through_two_models_gives_both_their_gradients() {
    under_both(&[1, 2], |mesh, strategy| {
        let [mut first, mut second] = [Blueprint::new(), Blueprint::new()];
        let (encode, decode) = (scale(&mut first, "e", 2.0)?, scale(&mut second, "d", 3.0)?);
        let ((encoder, encoding), (decoder, decoding)) =
            (strategy.build(mesh, &first)?, strategy.build(mesh, &second)?);
        let x = column(&encoding, if mesh.rank() == 0 { &[10.0] } else { &[] })?;
        encoding.backward(&decoding.forward(&decode, &encoding.forward(&encode, &x)?)?)?;
        descend(&*encoder)?;
        descend(&*decoder)?;
        assert_eq!([weights(&*encoder)?, weights(&*decoder)?], [[2.0 - 15.0], [3.0 - 10.0]]);
        Ok(())
    });
}

#[test]
fn a_generator_learns_through_a_discriminator_and_leaves_it_no_gradient() {
    under_both(&[1, 2], |mesh, strategy| {
        let [mut first, mut second] = [Blueprint::new(), Blueprint::new()];
        let (generate, judge) = (scale(&mut first, "g", 2.0)?, scale(&mut second, "d", 3.0)?);
        let ((generator, generating), (discriminator, judging)) =
            (strategy.build(mesh, &first)?, strategy.build(mesh, &second)?);
        let (mut g, mut d) = (2.0, 3.0);
        for activations in [Activations::Keep, Activations::Recompute] {
            let judging = judging.with_activations(activations);
            let fake = generating.forward(&generate, &column(&generating, &[1.0])?)?;
            judging.backward(&judging.forward(&judge, &fake.detach())?)?;
            descend(&*discriminator)?;
            generating
                .backward(&judging.without_weight_gradients().forward(&judge, &fake)?.neg()?)?;
            descend(&*generator)?;
            d -= g;
            g += d;
            assert_eq!([weights(&*generator)?, weights(&*discriminator)?], [[g], [d]]);
        }
        assert_says(descend(&*discriminator), "no gradients");
        Ok(())
    });
}

#[test]
fn variables_of_the_user_s_get_their_gradients() {
    under_both(&[1, 2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let block = scale(&mut blueprint, "a", 3.0)?;
        let (model, trainer) = strategy.build(mesh, &blueprint)?;
        let x = Var::from_tensor(&column(&trainer, &[2.0])?)?;
        let factor = Var::from_tensor(&column(&trainer, &[5.0])?)?;
        for trainer in [trainer.evaluating().without_weight_gradients(), trainer] {
            let loss = (trainer.forward(&block, &x)? * factor.as_tensor())?;
            let gradients = trainer.backward_with_vars(&loss)?;
            let of =
                |variable: &Var| gradients.get(variable).unwrap().sum_all()?.to_scalar::<f32>();
            assert_eq!([of(&x)?, of(&factor)?], [15.0, 6.0]);
        }
        // Only the second pass has added to the weight's gradient.
        assert_eq!(model.clip_grad_norm(1.0)?, 10.0);
        Ok(())
    });
}

#[test]
fn a_block_returns_several_results_of_which_the_loss_may_use_any() {
    under_both(&[1, 2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let (first, router) =
            (scale(&mut blueprint, "first", 2.0)?, scale(&mut blueprint, "router", 3.0)?);
        // With p = first and r = router, the output is p r, and the balancing loss is p r² + p.
        for (used, gradients) in
            [(&[0, 1][..], [13.0, 14.0]), (&[0], [3.0, 2.0]), (&[1], [10.0, 12.0])]
        {
            for activations in [Activations::Keep, Activations::Recompute] {
                let (model, trainer) = strategy.build(mesh, &blueprint)?;
                let trainer = trainer.with_activations(activations);
                let h = trainer.forward(&first, &column(&trainer, &[1.0])?)?;
                let results =
                    trainer.run_many(&router, [&h, &h], |router, [h, only_for_balance], _| {
                        let output = h.apply(router)?;
                        let (balance, choice) =
                            ((output.apply(router)? + only_for_balance)?, output.argmax(1)?);
                        Ok([output, balance, choice])
                    })?;
                assert_eq!(results[2].dtype(), DType::U32);
                let terms = Vec::from_iter(used.iter().map(|&at| &results[at]));
                trainer.backward(&Tensor::cat(&terms, 0)?.sum_all()?)?;
                descend(&*model)?;
                assert_eq!(weights(&*model)?, [2.0 - gradients[0], 3.0 - gradients[1]]);
            }
        }
        Ok(())
    });
}

#[test]
fn an_unchanged_convolutional_model_trains_beside_an_empty_share() {
    under_both(&[1, 2], |mesh, strategy| {
        let mut blueprint = Blueprint::new();
        let net = blueprint.whole(|vb| {
            let conv = candle_nn::conv2d(1, 2, 3, Default::default(), vb.pp("conv"))?;
            let norm = candle_nn::batch_norm(2, 1e-5, vb.pp("norm"))?;
            Ok(candle_nn::func_t(move |x, train| {
                ops::max_pool2d(&x.apply(&conv)?.apply_t(&norm, train)?, 2)
            }))
        })?;
        // Returns the weights and the evaluated output, which also depends on the buffers.
        let train = |is_empty: bool, weight: f64| {
            let (model, trainer) = strategy.build(mesh, &blueprint)?;
            let x = Tensor::from_vec(noise(32, 0), (2, 1, 4, 4), trainer.device())?;
            let share = if is_empty { x.narrow(0, 0, 0)? } else { x.clone() };
            trainer.backward(&(trainer.forward_t(&net, &share)?.sum_all()? * weight)?)?;
            descend(&*model)?;
            let evaluated = trainer.evaluating().forward_t(&net, &x)?.flatten_all()?.to_vec1()?;
            Outcome::Ok([weights(&*model)?, evaluated].concat())
        };
        assert_close(&train(mesh.rank() == 0, 0.2)?, &train(false, 0.1)?, 1e-5);
        Ok(())
    });
}
