//! Parameters and shards start at multiples of 16 bytes, and the padding that takes changes no result.

use devicemesh::checkpoint::{self, Checkpoints, State};
use devicemesh::ddp::{Bucket, CommHook, Compress, Reduction};
use devicemesh::device::{Element, View};
use devicemesh::model::{Init, ParamId, Shard, UnitId, Units};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{
    Buffer, DType, DataParallel, Ddp, DdpConfig, Group, HsdpConfig, Optimizer, ReduceOp, Result,
};

use super::support::{
    Strategy, assert_close, backward, descend, noise, on_mesh, read, under_each_strategy, vectors,
    weights,
};

under_each_strategy!(
    addresses_are_aligned,
    padding_stays_zero,
    an_optimizer_changes_only_its_pieces
);

/// Two units with parameters of odd sizes, of which the second is frozen. They start as ones.
fn odd_model() -> (Units, [UnitId; 2]) {
    let mut units = Units::new();
    let both =
        [("first", [3, 5, 1, 0, 45, 7]), ("second", [13, 2, 8, 1, 1, 27])].map(|(name, lens)| {
            let unit = units.add_unit(name);
            for (at, len) in lens.into_iter().enumerate() {
                let param =
                    units.add_param(unit, format!("{name}.{at}"), [len], Init::Constant(1.0));
                if at == 1 {
                    units.freeze(param);
                }
            }
            unit
        });
    (units, both)
}

fn trainable(model: &impl DataParallel, unit: UnitId) -> Vec<(ParamId, usize)> {
    let params = model.units().params().iter();
    let params = params.filter(|param| param.unit() == unit && param.is_trainable());
    params.map(|param| (param.id(), param.len())).collect()
}

/// Gives each trainable parameter the same gradient on all ranks. Returns them in the model's order.
fn backward_all(model: &impl DataParallel, units: [UnitId; 2]) -> Result<Vec<f32>> {
    let mut all = Vec::new();
    for unit in units.into_iter().rev() {
        let params = trainable(model, unit);
        model.backward(unit, |_, grads| {
            params
                .iter()
                .try_for_each(|&(id, len)| grads.overwrite(id)?.0.copy_from(&noise(len, len)))
        })?;
        all.splice(0..0, params.iter().flat_map(|&(_, len)| noise(len, len)));
    }
    Ok(all)
}

fn address<T: Element>(view: View<'_>) -> Result<u64> {
    #[cfg(feature = "cuda")]
    if let Ok(stream) = view.device().cuda_stream() {
        use devicemesh::cudarc::driver::DevicePtr;
        return Ok(view.as_cuda::<T>()?.device_ptr(stream).0);
    }
    Ok(view.as_slice::<T>()?.as_ptr().addr() as u64)
}

#[track_caller]
fn assert_aligned(view: View<'_>) -> Result<()> {
    let address = match view.dtype() {
        DType::BF16 => address::<half::bf16>(view)?,
        _ => address::<f32>(view)?,
    };
    assert!(view.is_empty() || address % 16 == 0, "{view} at {address:#x}");
    Ok(())
}

fn addresses_are_aligned(strategy: impl Strategy) {
    on_mesh(&[2, 3], |mesh| {
        for dtype in [DType::F32, DType::BF16] {
            let (units, both) = odd_model();
            let model = strategy.with_dtypes(dtype, dtype).build(mesh, units)?;
            check_addresses(&model, both)?;
        }
        Ok(())
    });
}

fn check_addresses(model: &impl DataParallel, units: [UnitId; 2]) -> Result<()> {
    model.backward(units, |params, grads| {
        for param in model.units().params() {
            assert_aligned(params.get(param.id())?)?;
            if param.is_trainable() {
                assert_aligned(grads.add_to(param.id())?.view())?;
            }
        }
        Ok(())
    })?;
    let mut shards = 0;
    model.update(&mut |shard| {
        shards += 1;
        for range in
            shard.pieces.iter().map(|piece| piece.range.clone()).chain(Some(0..shard.weights.len()))
        {
            assert_aligned(shard.weights.view().slice(range.clone())?)?;
            assert_aligned(shard.gradient.slice(range)?)?;
        }
        Ok(())
    })?;
    assert_eq!(shards, 2);
    Ok(())
}

#[test]
fn units_that_share_a_bucket_are_aligned_and_the_plan_counts_no_padding() {
    on_mesh(&[2], |mesh| {
        let (units, both) = odd_model();
        let model = Ddp::new(mesh, units, DdpConfig::default())?;
        let bytes = Vec::from_iter(model.plan().buckets().iter().map(Bucket::bytes));
        assert_eq!(bytes, [4 * (56 + 50)]);
        Ok(check_addresses(&model, both)?)
    });
}

/// A rank's place in the whole unit, which a collective reads or writes, is a multiple of this size.
#[test]
fn the_shards_of_a_unit_have_a_multiple_of_eight_elements() {
    on_mesh(&[2, 3], |mesh| {
        for (over_replicas, expected) in [(false, 24), (true, 16)] {
            let (units, [param]) = vectors([49]);
            let config = HsdpConfig::default().shard_optimizer_over_replicas(over_replicas);
            let (model, mut lens) = (config.build(mesh, units)?, Vec::new());
            backward(&model, param, &noise(49, 0))?;
            model.update(&mut |shard| {
                lens.push(shard.weights.len());
                Ok(())
            })?;
            assert_eq!(lens, [expected]);
        }
        Ok(())
    });
}

/// What lies outside the pieces is padding, or a frozen parameter, which is all ones.
fn assert_rest_untouched(shard: &Shard<'_>) -> Result<()> {
    let (weights, gradient) =
        (shard.weights.view().to_vec::<f32>()?, shard.gradient.to_vec::<f32>()?);
    for at in (0..weights.len()).filter(|at| !shard.pieces.iter().any(|it| it.range.contains(at))) {
        assert!(
            [0.0, 1.0].contains(&weights[at]) && gradient[at] == 0.0,
            "{weights:?} {gradient:?}"
        );
    }
    Ok(())
}

fn padding_stays_zero(strategy: impl Strategy) {
    on_mesh(&[2, 2], |mesh| {
        // With no eps, AdamW would make NaN of zeros.
        for eps in [1e-8, 0.0] {
            let (units, both) = odd_model();
            let model = strategy.build(mesh, units)?;
            let mut optimizer = AdamW::new(&model, 0.1, AdamWConfig::default().eps(eps))?;
            // Later steps reuse buffers that another unit's gradient has been in.
            for _ in 0..3 {
                let squares: f32 = backward_all(&model, both)?.iter().map(|it| it * it).sum();
                assert_close(&[model.clip_grad_norm(1.0)?], &[squares.sqrt()], 1e-5);
                model.update(&mut |shard| {
                    assert_rest_untouched(&shard).and_then(|()| optimizer.update(shard))
                })?;
            }
            model.check_replicas()?;
        }
        Ok(())
    });
}

fn an_optimizer_changes_only_its_pieces(strategy: impl Strategy) {
    on_mesh(&[1], |mesh| {
        let (units, [a, unused, b, cut, c]) = vectors([1, 1, 1, 8, 1]);
        let model = strategy.build(mesh, units)?;
        model.backward(model.units().param(a)?.unit(), |_, grads| {
            [a, b, cut, c].into_iter().try_for_each(|param| grads.add_to(param).map(drop))
        })?;
        let mut optimizer = Sgd::new(&model, 1.0, SgdConfig::default().weight_decay(0.5))?;
        model.update(&mut |shard| {
            // The gap that this leaves is as small as padding.
            shard.pieces[2].range.end -= 2;
            optimizer.update(shard)
        })?;
        assert_eq!(read(&model, unused)?, [1.0]);
        assert_eq!(read(&model, cut)?, [0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 1.0, 1.0]);
        assert_eq!([read(&model, a)?, read(&model, b)?, read(&model, c)?], [[0.5]; 3]);
        Ok(())
    });
}

#[test]
fn a_checkpoint_with_padding_moves_between_strategies() {
    on_mesh(&[1], |mesh| {
        let (series, (units, both)) = (tempfile::tempdir()?, odd_model());
        let (from, to) = (
            HsdpConfig::default().build(mesh, units.clone())?,
            Ddp::new(mesh, units, DdpConfig::default())?,
        );
        let adamw = |model| AdamW::new(model, 0.1, AdamWConfig::default());
        let (mut saved, mut loaded) = (adamw(&from)?, adamw(&to)?);
        backward_all(&from, both).and_then(|_| saved.step(&from))?;
        let folder = Checkpoints::new(&series).save(1, State::of(&from).optimizer(&mut saved))?;
        checkpoint::load(folder, State::of(&to).optimizer(&mut loaded))?;
        backward_all(&from, both).and_then(|_| saved.step(&from))?;
        backward_all(&to, both).and_then(|_| loaded.step(&to))?;
        assert_eq!(weights(&to)?, weights(&from)?);
        Ok(())
    });
}

/// Expects the gradients one after the other, and adds one to each.
struct Offset(Vec<f32>);

impl CommHook for Offset {
    fn start(
        &mut self,
        group: &Group,
        bucket: &Bucket,
        mut gradients: Buffer,
    ) -> Result<Reduction> {
        assert_eq!(
            (gradients.to_vec::<f32>()?, bucket.bytes()),
            (self.0.clone(), 4 * self.0.len())
        );
        gradients.copy_from(&Vec::from_iter(self.0.iter().map(|it| it + 1.0)))?;
        Ok(group.start_all_reduce(gradients, ReduceOp::Sum).into())
    }
}

#[test]
fn a_hook_of_one_s_own_sees_no_padding() {
    on_mesh(&[2], |mesh| {
        let (units, both) = odd_model();
        let model = Ddp::new(mesh, units, DdpConfig::default())?;
        let mut in_bucket =
            backward_all(&model, both).and_then(|all| model.zero_grad().map(|()| all))?;
        let expected = Vec::from_iter(in_bucket.iter().map(|it| it + 1.0));
        // The second unit is ready first.
        in_bucket.rotate_left(56);
        model.set_hook(Offset(in_bucket))?;
        for _ in 0..2 {
            backward_all(&model, both)?;
            let squares: f32 = expected.iter().map(|it| it * it).sum();
            assert_close(&[model.clip_grad_norm(f32::INFINITY)?], &[squares.sqrt()], 1e-5);
            descend(&model)?;
        }
        let params = both.into_iter().flat_map(|unit| trainable(&model, unit));
        let found = params.map(|(param, _)| read(&model, param)).collect::<Result<Vec<_>>>()?;
        assert_close(
            &found.concat(),
            &Vec::from_iter(expected.iter().map(|it| 1.0 - 2.0 * it)),
            1e-5,
        );

        // One of the library's takes the bucket as it lies.
        model.set_hook(Compress::bf16())?;
        backward_all(&model, both)?;
        Ok(model.update(&mut |shard| assert_rest_untouched(&shard))?)
    });
}
