//! A batch of transfers, the uneven all-to-all, and the group of a whole mesh.

use devicemesh::ErrorKind::{Invalid, Mismatch};
use devicemesh::{Buffer, Group, Result, World};
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::on_sizes;
use crate::common::{Outcome, assert_error, device, job_with, on_threads, transports};

/// The elements of a transfer, which tell it from all others.
fn message(from: usize, to: usize, number: usize, len: usize) -> Vec<i64> {
    (0..len).map(|index| (((index * 100 + number) * 10 + from) * 10 + to) as i64).collect()
}

/// Every rank draws the same transfers, and takes part in its own.
pub fn random_transfers(world: &World, device: &str) -> Outcome {
    let group = Group::new(world, device, (0..world.size()).rev())?;
    let (me, size, upload) =
        (group.rank(), group.size(), |values: &[i64]| Buffer::from_slice(group.device(), values));
    for seed in 0..6 {
        let rng = &mut Rng::seed_from_u64(seed);
        let len = |rng: &mut Rng| [0, 1, 7, 300, 70_000][rng.random_range(0..5)];
        let mut pairs =
            Vec::from_iter((0..2 * size * size).map(|at| (at % size, at / size % size, len(rng))));
        let lens = pairs.clone();
        pairs.shuffle(rng);
        pairs.truncate(rng.random_range(0..pairs.len()));
        let all = pairs
            .iter()
            .enumerate()
            .map(|(number, &(from, to, len))| (from, to, message(from, to, number, len)));
        let sends =
            all.clone().filter(|it| it.0 == me).map(|(_, to, data)| Ok((upload(&data)?, to)));
        let expected = Vec::from_iter(all.filter(|it| it.1 == me));
        let receives =
            expected.iter().map(|(from, _, data)| Ok((upload(&vec![-1; data.len()])?, *from)));
        let (sends, mut receives) =
            (sends.collect::<Result<Vec<_>>>()?, receives.collect::<Result<Vec<_>>>()?);
        if seed % 2 == 0 {
            group.exchange(&sends, &mut receives)?;
        } else {
            receives = group.start_exchange(sends, receives).wait()?.1;
        }
        for ((found, _), (.., expected)) in receives.iter().zip(&expected) {
            assert_eq!(found.to_vec::<i64>()?, *expected);
        }

        let part = |from: usize, to: usize| message(from, to, 0, lens[to * size + from].2);
        let [sent, received] = [true, false].map(|out| {
            Vec::from_iter((0..size).map(|peer| if out { part(me, peer) } else { part(peer, me) }))
        });
        let [sent_lens, received_lens] =
            [&sent, &received].map(|parts| Vec::from_iter(parts.iter().map(Vec::len)));
        let (input, mut output) =
            (upload(&sent.concat())?, upload(&vec![-1; received.concat().len()])?);
        if seed % 2 == 0 {
            group.all_to_all_uneven(&input, &sent_lens, &mut output, &received_lens)?;
        } else {
            output =
                group.start_all_to_all_uneven(input, &sent_lens, output, &received_lens).wait()?.1;
        }
        assert_eq!(output.to_vec::<i64>()?, received.concat());
    }
    Ok(())
}

#[test]
fn transfers_in_any_order_arrive_on_every_transport() -> Result<()> {
    on_threads(1, |world| random_transfers(world, "cpu"));
    transports().iter().try_for_each(|transport| {
        job_with(&[transport], 4, |world| random_transfers(world, &device())).result
    })
}

#[test]
fn wrong_peers_and_lengths_are_refused_before_anything_is_sent() {
    on_threads(2, |world| {
        let group = Group::new(world, "cpu", [0, 1])?;
        let (me, none) = (group.rank(), &mut [([0], 0); 0]);
        assert_error(group.exchange(&[([1], 1 - me), ([1], 2)], none), Invalid, "names member 2");
        assert_error(
            group.exchange(&[([1], 1 - me), ([1], me)], none),
            Invalid,
            "would wait for ever",
        );
        for lens in [&[2][..], &[1, 2], &[usize::MAX, 3]] {
            assert_error(
                group.all_to_all_uneven(&[1, 2], lens, &mut [0, 0], &[1, 1]),
                Invalid,
                "needs 2 lengths",
            );
        }
        Ok(group.barrier()?)
    });
}

#[test]
fn a_part_that_its_receiver_does_not_expect_is_an_error_on_both() -> Outcome {
    let results = World::on_threads(2, |world| {
        let sent = [0, usize::from(world.rank() == 0)];
        Group::new(&world, "cpu", [0, 1])?.all_to_all_uneven(
            &vec![7; sent[1]],
            &sent,
            &mut [0; 0],
            &[0, 0],
        )
    })?;
    results.into_iter().for_each(|result| assert_error(result, Mismatch, "1 x i32"));
    Ok(())
}

#[test]
fn a_whole_mesh_is_one_group_and_its_data_ranks_leave_out_the_other_dimensions() {
    on_sizes("pp=2,shard=2,tp=2", |mesh| {
        assert_eq!(mesh.whole_group()?.ranks(), Vec::from_iter(0..8));
        assert_eq!(&mesh.slice(["replicate", "tp"])?.whole_group()?, mesh.group("tp")?);
        assert_eq!(mesh.data_rank(), (mesh.rank() / 2 % 2, 2));
        Ok(())
    });
}
