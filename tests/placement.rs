//! The parts of a tensor, checked against plain array indexing.

use devicemesh::ErrorKind::Invalid;
use devicemesh::mesh::Placement;
use ndarray::{ArrayD, Slice};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::common::{assert_error, cases};

proptest! {
    #![proptest_config(ProptestConfig {
        cases: cases(300),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_runs_of_all_shards_of_all_parts_cover_a_tensor_exactly_once(
        shape in prop::collection::vec(0..=7_usize, 1..=4),
        axis: Index,
        block in 1..=3_usize,
        parts in 1..=5_usize,
        shard_len in 1..=11_usize,
    ) {
        let (axis, len) = (axis.index(shape.len()), shape.iter().product());
        let indices = ArrayD::from_shape_vec(&shape[..], (0..len).collect())?;
        let (mut covered, mut sizes) = (Vec::new(), Vec::new());
        for index in 0..parts {
            let part = Placement::split_in_blocks(axis, block).part(&shape, index, parts)?;
            let mut found = Vec::new();
            for start in (0..part.len()).step_by(shard_len) {
                for run in part.runs(start..start + shard_len) {
                    prop_assert_eq!(run.local.clone(), found.len()..found.len() + run.global.len());
                    prop_assert!(!run.local.is_empty() && run.local.end <= start + shard_len);
                    found.extend(run.global);
                }
            }
            let range = part.axis_range(axis).unwrap();
            prop_assert!(range.start % block == 0 || range.is_empty());
            sizes.push(range.len().div_ceil(block));
            let expected = indices.slice_axis(ndarray::Axis(axis), Slice::from(range));
            prop_assert_eq!(part.shape(), expected.shape());
            prop_assert_eq!(&found, &Vec::from_iter(expected.iter().copied()));
            covered.extend(found);
        }
        covered.sort_unstable();
        prop_assert_eq!(covered, Vec::from_iter(0..len));
        prop_assert!(sizes.is_sorted_by(|a, b| a >= b) && sizes[0] - sizes[parts - 1] <= 1);
    }

    #[test]
    fn a_whole_tensor_is_one_run(shape in prop::collection::vec(1..=7_usize, 0..=4), parts in 1..=5_usize) {
        let part = Placement::Whole.part(&shape, parts - 1, parts)?;
        let runs = Vec::from_iter(part.runs(0..usize::MAX).map(|run| (run.local, run.global)));
        let all = 0..shape.iter().product();
        prop_assert_eq!(runs, [(all.clone(), all)]);
    }
}

#[test]
fn bad_placements_are_refused() {
    assert_error(Placement::split(2).part([3, 4], 0, 2), Invalid, "has no axis 2");
    assert_error(Placement::split_in_blocks(0, 0).part([3], 0, 2), Invalid, "blocks of 0");
    assert_error(Placement::split(0).part([3], 2, 2), Invalid, "no part 2 among 2");
    assert_error(Placement::Whole.part([usize::MAX, 2], 0, 1), Invalid, "overflows");
    let last = Placement::split_in_blocks(0, usize::MAX).part([5], 1, 2).unwrap();
    assert!(last.is_empty());
}
