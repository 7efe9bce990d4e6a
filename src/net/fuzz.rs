//! Feeding a parser with damaged messages. `DEVICEMESH_TEST_SCALE` makes the run longer.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame;

/// Asserts that `parse` accepts the `seeds`. Then damages them, and asserts that `parse` does not
/// panic and takes memory only in proportion to its input. `parse` returns whether it accepts its
/// input.
pub fn parser(seeds: Vec<Vec<u8>>, parse: impl Fn(&[u8]) -> bool) {
    assert!(seeds.iter().all(|seed| parse(seed)));
    // Runs of 0xff are the largest lengths in every encoding.
    let patch = prop_oneof![vec(any::<u8>(), 0..4), vec(Just(0xff), 1..11), select(seeds.clone())];
    let inputs = (select(seeds), vec((any::<Index>(), 0..10_usize, patch), 1..4));
    let scale = std::env::var("DEVICEMESH_TEST_SCALE").map_or(1.0, |text| text.parse().unwrap());
    let (cases, rng_seed) = ((5000.0 * scale) as u32, RngSeed::Fixed(1));
    let config =
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() };
    let outcome = TestRunner::new(config).run(&inputs, |(mut bytes, edits)| {
        for (at, removed, patch) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), patch);
        }
        let memory = allocation_counter::measure(|| _ = parse(&bytes)).bytes_max;
        prop_assert!(memory <= 1024 + 256 * bytes.len() as u64, "{memory} bytes for {bytes:?}");
        Ok(())
    });
    outcome.unwrap();
}

/// As [`parser`], for framed messages. Each damaged message is parsed as it is, and again without
/// its length.
pub fn messages<T: Serialize + DeserializeOwned>(seeds: &[T]) {
    let framed = |message| {
        let mut bytes = Vec::new();
        frame::send(&mut bytes, message).map(|()| bytes).unwrap()
    };
    parser(seeds.iter().map(framed).collect(), |bytes| {
        let _ = bytes.get(4..).map(postcard::from_bytes::<T>);
        frame::receive::<T>(bytes).is_ok()
    });
}
