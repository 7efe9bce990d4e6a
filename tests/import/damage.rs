//! Input that is damaged, incomplete or too large, and a target that is in the way.

use std::fs::{self, File};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Place, files_in, json};
use crate::common::cases;
use crate::common::command::run;

fn replace(place: &Place, file: &str, old: &[u8], new: &[u8]) {
    let mut bytes = fs::read(place.path(file)).unwrap();
    let at = bytes.windows(old.len()).position(|found| found == old).unwrap();
    bytes.splice(at..at + old.len(), new.iter().copied());
    fs::write(place.path(file), bytes).unwrap();
}

fn resize(place: &Place, file: &str, len: u64) {
    File::options().write(true).open(place.path(file)).unwrap().set_len(len).unwrap();
}

#[test]
fn a_file_that_is_missing_short_or_too_large_is_named() {
    let place = Place::with("toy");
    resize(&place, "dcp/__3_0.distcp", 100);
    place.assert_refused("dcp", "", "\"dcp/__3_0.distcp\" is truncated");
    fs::remove_file(place.path("dcp/__3_0.distcp")).unwrap();
    place.assert_refused("dcp", "", "\"dcp/__3_0.distcp\" is missing");
    replace(&place, "dcp/.metadata", b"__3_0.distcp", b"../_0.distcp");
    place.assert_refused("dcp", "", "\"../_0.distcp\", which is outside its folder");
    resize(&place, "dcp/.metadata", 500);
    place.assert_refused("dcp", "", "\"dcp/.metadata\" cannot be imported: at byte");
    resize(&place, "dcp/.metadata", 1 << 40);
    place.assert_refused("dcp", "", "\"dcp/.metadata\" has 1099511627776 bytes, and the limit");
    place.assert_refused(".", "", "give one checkpoint, such as \"./dcp\"");
    fs::remove_file(place.path("dcp/.metadata")).unwrap();
    place.assert_refused("dcp", "", "\"dcp/.metadata\" is missing");
    place.assert_refused("nowhere", "", "cannot list \"nowhere\"");
    place.assert_refused("tensors.json", "", "is a file");

    fs::remove_file(place.path("by-rank/__1.metadata")).unwrap();
    place.assert_refused("by-rank", "", "\"by-rank/__1.metadata\" is missing");
    let [second, last] =
        [2, 4].map(|rank| format!("shards/shard-0000{rank}-model-00001-of-00001.safetensors"));
    for shard in [&second, &last] {
        fs::rename(place.path(shard), place.path("aside")).unwrap();
        place.assert_refused("shards", "--lr 1", "\"shards\" is incomplete");
        fs::rename(place.path("aside"), place.path(shard)).unwrap();
    }
    resize(&place, &second, fs::metadata(place.path(&second)).unwrap().len() - 1);
    place.assert_refused("shards", "--lr 1", &format!("{second:?} is truncated"));
}

#[test]
fn chunks_must_have_each_element_once_and_fit_the_limit() {
    let place = Place::with_tensors([("b", &[0.0][..])]);
    let write = |name: &str, offset: usize| {
        let sharding = json!({"a": {"saved_offsets": [0, offset]}});
        place.write_shard(name, [("a", vec![2, 2], &[0.0; 4][..])], Some(sharding));
    };
    write("1.safetensors", 0);
    for (offset, words) in [
        (3, "no chunk of \"a\" has the element [0, 2]"),
        (1, "has the element [0, 1] of \"a\" twice"),
        (1 << 33, "a tensor has at most 64 GiB"),
        (usize::MAX, "a tensor has at most 64 GiB"),
    ] {
        write("2.safetensors", offset);
        place.assert_refused("dcp", "", words);
    }
    fs::remove_file(place.path("dcp/2.safetensors")).unwrap();
    write("model-00002-of-00002.safetensors", 2);
    place.assert_refused("dcp", "", "*-00001-of-00002.safetensors\" is missing");
}

#[test]
fn a_wrong_value_is_found_and_nothing_stays() {
    let place = Place::with("types");
    let half = |value: f32| half::f16::from_f32(value).to_le_bytes();
    replace(&place, "dcp/__0_0.distcp", [half(-2.0), half(-1.75)].as_flattened(), &[0; 4]);
    let words = "\"dcp/__0_0.distcp\" has a bad chunk of \"model.module.block.as_float16\" at [0, 0, 0]: the checksum";
    place.assert_refused("dcp", "", words);
}

/// Much of a file is padding, or what an import does not read. The `.metadata` has no checksum, so its names may change.
#[test]
fn a_changed_byte_is_an_error_that_names_the_file_or_changes_nothing() {
    let (place, mut chance, mut refused) =
        (Place::with("toy"), Xoshiro256PlusPlus::seed_from_u64(1), 0);
    for _ in 0..cases(60) {
        let name = format!("dcp/__{}_0.distcp", chance.random_range(0..4));
        let sound = fs::read(place.path(&name)).unwrap();
        let (mut bytes, at) = (sound.clone(), chance.random_range(0..sound.len()));
        bytes[at] ^= chance.random_range(1..=255);
        fs::write(place.path(&name), bytes).unwrap();
        let ended = place.import("dcp", "");
        if ended.status == Some(0) {
            assert_eq!(json!(place.tensors()), json(&place.path("tensors.json")), "{name} at {at}");
            assert_eq!(place.manifest()["optimizers"][0]["lr"], 0.25);
        } else {
            ended.assert_error(&name);
            assert!(!place.path("out").exists());
            refused += 1;
        }
        fs::write(place.path(&name), sound).unwrap();
    }
    assert!(refused > 0);
}

#[test]
fn the_target_is_never_overwritten_and_an_interrupted_import_is_cleared() {
    let place = Place::with("toy");
    place.assert_exact("dcp", "");
    let import = |words: &str| run(&mut place.command(words));
    import("dcp out --step 9").assert_error("already has \"step-00000002\"");
    import("dcp dcp").assert_error("give a new or empty folder");
    import("dcp tensors.json").assert_error("cannot list \"tensors.json\"");
    import("out/step-00000002 other").assert_error("is a checkpoint of devicemesh already");

    let partial = place.path("out/step-00000002.being-written");
    fs::rename(place.result(), &partial).unwrap();
    import("dcp out").assert_error("already has \"step-00000002.being-written\"");
    // With a list of its files, it is what a kill just before the rename would leave.
    fs::write(partial.join("being-written.json"), "[]").unwrap();
    import("dcp out --step 9").lines();
    assert_eq!(files_in(&place.path("out")), [place.path("out/step-00000009")]);
}
