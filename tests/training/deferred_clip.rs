//! Clipping whose norm is read later, against the clip that returns it at once.

use devicemesh::ErrorKind::Invalid;
use devicemesh::model::{GradNorm, Shard};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{DataParallel, Ddp, Optimizer, Result};

use crate::common::assert_error;
use crate::training::support::{
    Strategy, assert_close, backward, descend, fine, hsdp, noise, on_mesh, read,
    under_each_strategy, vectors, weights,
};

under_each_strategy!(it_gives_the_bits_of_the_eager_clip, bad_gradients_and_calls_show);

/// A user's optimizer, which reads the scale and hands the shard on.
struct Wrapper(Box<dyn Optimizer>);

impl Optimizer for Wrapper {
    fn update(&mut self, shard: Shard<'_>) -> Result<()> {
        assert!(shard.gradient_scale > 0.0 && shard.gradient_scale < 1.0, "{shard:?}");
        self.0.update(shard)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Eager,
    Deferred,
    /// Deferred, for a [`Wrapper`].
    Wrapped,
    /// Ranks differ, and each changes its mind from one clip to the next.
    Mixed,
}

fn values(norms: &[GradNorm]) -> Result<Vec<f32>> {
    norms.iter().map(GradNorm::value).collect()
}

fn it_gives_the_bits_of_the_eager_clip(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        let rank = mesh.rank();
        for counts in [false, true] {
            let train = |way: Way| -> Result<[Vec<f32>; 2]> {
                let (units, [always, sometimes]) = vectors([301, 5]);
                let model =
                    if counts { strategy.with_count() } else { strategy }.build(mesh, units)?;
                let mut optimizer: Box<dyn Optimizer> = match counts {
                    true => Box::new(Sgd::new(&model, 0.1, SgdConfig::default().momentum(0.9))?),
                    false => Box::new(AdamW::new(&model, 0.1, AdamWConfig::default())?),
                };
                if way == Way::Wrapped {
                    optimizer = Box::new(Wrapper(optimizer));
                }
                let mut norms = Vec::<Box<dyn Fn() -> Result<f32>>>::new();
                // Limits that bite, twice too, one that does not, one that only measures, and none.
                for (step, limits) in
                    [&[0.7, 0.3][..], &[900.0], &[f32::INFINITY, 0.1], &[]].iter().enumerate()
                {
                    model.backward(model.units().param(always)?.unit(), |_, grads| {
                        grads.add_to(always)?.copy_from(&noise(301, 4 * step + rank))?;
                        match step == 2 && rank == 1 {
                            true => Ok(()),
                            false => grads.add_to(sometimes)?.copy_from(&noise(5, rank)),
                        }
                    })?;
                    if counts {
                        // The first rank has none.
                        model.count_samples(rank * (step + 1))?;
                    }
                    for &limit in *limits {
                        if way == Way::Eager || (way == Way::Mixed && (rank + norms.len()) % 2 == 1)
                        {
                            let norm = model.clip_grad_norm(limit)?;
                            norms.push(Box::new(move || Ok(norm)));
                        } else {
                            let norm = model.clip_grad_norm_deferred(limit)?;
                            norms.push(Box::new(move || norm.value()));
                        }
                    }
                    optimizer.step(&model)?;
                }
                Ok([norms.iter().map(|norm| norm()).collect::<Result<_>>()?, weights(&model)?])
            };
            let eager = train(Way::Eager)?;
            assert!(eager[0][0] > 0.7 && (eager[0][1] - 0.7).abs() < 1e-5, "{:?}", eager[0]);
            for way in [Way::Deferred, Way::Wrapped, Way::Mixed] {
                assert_eq!(train(way)?, eager);
            }
        }
        Ok(())
    });
}

fn bad_gradients_and_calls_show(strategy: impl Strategy) {
    on_mesh(&[2, 1], |mesh| {
        let (units, [a]) = vectors([2]);
        let model = strategy.with_count().build(mesh, units)?;
        assert_error(model.clip_grad_norm_deferred(1.0), Invalid, "there are no gradients");
        backward(&model, a, &[3.0, 4.0])?;
        assert_error(model.clip_grad_norm_deferred(f32::NAN), Invalid, "cannot clip");
        assert_error(model.clip_grad_norm_deferred(1.0), Invalid, "no rank has counted a sample");

        let mut norms = Vec::new();
        for gradient in [3.0, f32::INFINITY, f32::NAN] {
            model.zero_grad()?;
            backward(&model, a, &[if mesh.rank() == 1 { gradient } else { 3.0 }, 4.0])?;
            model.count_samples(1)?;
            norms.push(model.clip_grad_norm_deferred(1.0)?);
        }
        assert_error(backward(&model, a, &[0.0; 2]), Invalid, "have been clipped");
        // A GPU skips the update, and the error comes with the next clip.
        let refusal = descend(&model).and_then(|()| {
            backward(&model, a, &[3.0, 4.0])?;
            model.clip_grad_norm_deferred(1.0)
        });
        assert_error(refusal, Invalid, r#"the gradient of "a" is not finite"#);
        assert_eq!(read(&model, a)?, [1.0; 2]);
        drop(model);
        assert_eq!(format!("{:?}", values(&norms)?), "[5.0, inf, NaN]");
        Ok(())
    });
}

#[test]
fn a_rank_that_has_joined_clips_alike() {
    on_mesh(&[2], |mesh| {
        let (units, [a]) = vectors([2]);
        let (model, mut norms) = (Ddp::new(mesh, units, fine())?, Vec::new());
        let mut step = || {
            norms.push(model.clip_grad_norm_deferred(5.0)?);
            descend(&model)
        };
        for _ in 0..=mesh.rank() {
            backward(&model, a, &[12.0, 16.0]).and_then(|()| step())?;
        }
        model.join(&mut step)?;
        assert_eq!(values(&norms)?, [20.0, 10.0]);
        assert_close(&read(&model, a)?, &[-5.0, -7.0], 1e-5);
        Ok(())
    });
}

#[test]
fn split_parameters_count_each_part_and_whole_ones_once() {
    on_mesh(&[1, 2], |mesh| {
        let (data, tp) = (mesh.slice([0])?, mesh.group(1)?);
        let (mut units, [part, whole]) = vectors([1, 1]);
        units.split(part, tp);
        let (model, mine) = (hsdp(&data, units)?, [3.0_f32, 4.0][tp.rank()]);
        model.backward(model.units().param(part)?.unit(), |_, grads| {
            grads.add_to(part)?.copy_from(&[mine])?;
            grads.add_to(whole)?.copy_from(&[12.0_f32])
        })?;
        let norm = model.clip_grad_norm_deferred(6.5)?;
        descend(&model)?;
        assert_eq!(norm.value()?, 13.0);
        assert_close(&weights(&model)?, &[1.0 - mine / 2.0, -5.0], 1e-5);
        Ok(())
    });
}
