//! Which samples each rank gets.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::data::{Batch, Sampler, SamplerConfig, Tail};
use devicemesh::mesh::Layout;
use devicemesh::{DeviceMesh, World};

use crate::common::{assert_error, on_threads};

fn line(world: &World) -> devicemesh::Result<DeviceMesh> {
    DeviceMesh::from_layout(world, "cpu", Layout::new([world.size()])?)
}

/// The first few global batches.
fn dealt(
    ranks: usize,
    [samples, batch, count]: [usize; 3],
    config: SamplerConfig,
) -> Vec<Vec<usize>> {
    let each = on_threads(ranks, |world| {
        Ok(Vec::from_iter(Sampler::new(&line(world)?, samples, batch, config)?.take(count)))
    });
    let global = |at: usize| {
        let indices = Vec::from_iter(
            each.iter().flat_map(|batches: &Vec<Batch>| batches[at].indices.clone()),
        );
        assert!(each.iter().all(|batches| batches[at].total == indices.len()
            && batches[at].indices.len() <= indices.len().div_ceil(ranks)));
        indices
    };
    (0..count).map(global).collect()
}

#[test]
fn global_batches_are_the_same_on_any_mesh_and_each_epoch_is_a_new_permutation() {
    let config = SamplerConfig::default().seed(3);
    for samples in [1, 2, 17, 256, 1000] {
        let batches = dealt(1, [samples, 7, samples], config);
        assert_eq!(dealt(3, [samples, 7, samples], config), batches);
        let stream = batches.concat();
        for epoch in stream.chunks(samples) {
            let mut sorted = epoch.to_vec();
            sorted.sort_unstable();
            assert!(sorted.into_iter().eq(0..samples));
        }
        assert!(samples < 17 || stream[..samples] != stream[samples..2 * samples]);
        assert!(samples < 17 || batches != dealt(1, [samples, 7, samples], config.seed(4)));
    }
}

#[test]
fn every_sample_is_about_as_likely_to_come_first() {
    let mut firsts = [0; 10];
    dealt(1, [10, 10, 10_000], SamplerConfig::default())
        .iter()
        .for_each(|epoch| firsts[epoch[0]] += 1);
    assert!(firsts.iter().all(|count| (880..1120).contains(count)), "{firsts:?}");
}

#[test]
fn an_epoch_s_tail_is_filled_short_or_dropped() {
    let with = |tail| dealt(2, [5, 3, 3], SamplerConfig::default().in_order().tail(tail));
    assert_eq!(with(Tail::Fill), [[0, 1, 2], [3, 4, 0], [1, 2, 3]]);
    assert_eq!(with(Tail::Short), [&[0, 1, 2][..], &[3, 4], &[0, 1, 2]]);
    assert_eq!(with(Tail::Drop), [[0, 1, 2]; 3]);
}

#[test]
fn evaluation_counts_each_of_five_samples_once() {
    let each = on_threads(2, |world| {
        Ok(Vec::from_iter(Sampler::evaluation(&line(world)?, 5, 2)?.map(|batch| batch.indices)))
    });
    assert_eq!(each, [[vec![0], vec![2], vec![]], [vec![1], vec![3], vec![4]]]);
}

#[test]
fn ranks_that_differ_in_another_dimension_get_the_same_samples() {
    let each = on_threads(4, |world| {
        let data = line(world)?.unflatten(0, [2, 2], ["dp", "tp"])?.slice(["dp"])?;
        Ok(Sampler::new(&data, 1 << 48, 4, SamplerConfig::default())?.next_batch().indices)
    });
    assert!(each[0] == each[1] && each[2] == each[3] && each[0] != each[2]);
}

#[test]
fn impossible_or_unequal_arguments_are_refused() {
    on_threads(2, |world| {
        let (mesh, config) = (line(world)?, SamplerConfig::default());
        assert_error(Sampler::new(&mesh, 0, 1, config), Invalid, "from 1 to 2^48 samples, not 0");
        assert_error(
            Sampler::new(&mesh, 1, usize::MAX, config),
            Invalid,
            "a batch has from 1 to 2^24",
        );
        assert_error(
            Sampler::new(&mesh, 1, 2, config.tail(Tail::Drop)),
            Invalid,
            "would be dropped",
        );
        assert_error(
            Sampler::new(&mesh, 9 + world.rank(), 2, config),
            Mismatch,
            "rank 1 tried to deal 10 samples",
        );
        Ok(())
    });
}

#[test]
fn passing_over_batches_ends_where_taking_them_would() {
    on_threads(1, |world| {
        for tail in [Tail::Fill, Tail::Short, Tail::Drop] {
            let sampler = Sampler::new(&line(world)?, 17, 5, SamplerConfig::default().tail(tail))?;
            for (skipped, batch) in sampler.clone().take(12).enumerate() {
                assert_eq!(sampler.clone().nth(skipped), Some(batch));
            }
        }
        let mut sampler = Sampler::new(&line(world)?, 10, 5, SamplerConfig::default())?;
        assert_eq!(sampler.nth(1 << 40).unwrap().epoch, 1 << 39);
        Ok(())
    });
}
