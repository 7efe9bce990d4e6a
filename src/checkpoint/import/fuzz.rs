//! The parsers under mutated input, and the check of chunks against counting each element.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::archive::Archive;
use super::pickle::Pickle;
use super::source::{Chunk, Entry, Extent, Layout};
use super::tensor::Tensor;
use super::tiling::{self, Fault};
use super::{distcp, shards};
use crate::hash::random;
use crate::net::fuzz;

/// The checkpoint in `tests/reference/dcp` that has tensors of every type, and an object.
fn unpacked() -> (TempDir, PathBuf) {
    let place = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    tar.args(["-xzf", "tests/reference/dcp/types.tar.gz", "-C"]).arg(place.path());
    assert!(tar.status().unwrap().success());
    let folder = place.path().join("dcp");
    (place, folder)
}

#[test]
fn mutated_pickles_cause_no_panic_and_take_little_memory() {
    // Python's pickles of `x = [-2, 2**40, 2**70, 1.5, "é", b"b", {1}, frozenset(), {None: (True,)}]; x.append(x)`.
    let fourth = b"\x80\x04\x95\x43\0\0\0\0\0\0\0]\x94(J\xfe\xff\xff\xff\x8a\x06\0\0\0\0\0\x01\x8a\x09\0\0\0\0\0\0\0\0\x40G?\xf8\0\0\0\0\0\0\x8c\x02\xc3\xa9\x94C\x01b\x94\x8f\x94(K\x01\x90(\x91\x94}\x94N\x88\x85\x94sh\0e.";
    let pickle = Pickle::parse(fourth).unwrap();
    let item = |index| pickle.root().item(index).unwrap();
    assert_eq!(
        [0, 1, 2, 3].map(|at| item(at).number()),
        [Some(-2.0), Some(2_f64.powi(40)), None, Some(1.5)]
    );
    assert_eq!(
        (item(4).text(), item(9).item(9).unwrap().item(4).unwrap().text()),
        (Some("é"), Some("é"))
    );
    let second = b"\x80\x02cos\nsystem\nq\0X\x04\0\0\0trueq\x01\x85q\x02Rq\x03}bQ.";
    fuzz::parser(vec![fourth.to_vec(), second.to_vec()], |bytes| Pickle::parse(bytes).is_ok());
}

#[test]
fn mutated_metadata_causes_no_panic_and_takes_little_memory() {
    let (_place, folder) = &unpacked();
    fuzz::parser(vec![fs::read(folder.join(distcp::METADATA)).unwrap()], |bytes| {
        let is_sound = |(key, entry): (String, Entry)| match entry {
            Entry::Tensor(listed) => Tensor::new(&key, listed, Layout::Distcp, folder).is_ok(),
            Entry::Object(extent) => extent.open(&key).is_ok(),
        };
        distcp::parse(bytes, folder).is_ok_and(|entries| entries.into_iter().all(is_sound))
    });
}

#[test]
fn mutated_archives_cause_no_panic_and_take_little_memory() {
    let (_place, folder) = unpacked();
    let entries = distcp::read(&[folder.join(distcp::METADATA)]).unwrap();
    let strided = entries.iter().find(|(key, _)| key.ends_with("strided"));
    let Some((_, Entry::Tensor(tensor))) = strided else { panic!("it is not listed") };
    let (element, Chunk { sizes, extent, .. }) =
        (tensor.element.as_ref().unwrap(), &tensor.chunks[0]);
    let bytes =
        fs::read(&extent.path).unwrap()[extent.start as usize..][..extent.len as usize].to_vec();
    // With no checksums, mutations reach the pickle inside.
    let mut unchecked = bytes.clone();
    for at in (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"PK\x01\x02")) {
        unchecked[at + 16..at + 20].fill(0);
    }
    fuzz::parser(vec![bytes.clone(), unchecked], |bytes| {
        Archive::open(Cursor::new(bytes))
            .and_then(|mut archive| archive.storage(*element, sizes))
            .is_ok()
    });
}

#[test]
fn mutated_shard_headers_cause_no_panic_and_take_little_memory() {
    let header = br#"{"__metadata__":{"DCP_SHARDING_INFO":"{\"a\":{\"saved_offsets\":[0,0]},\"b\":{\"saved_offsets\":[]}}"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"b":{"dtype":"I64","shape":[],"data_offsets":[12,20]}}"#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 20]].concat();
    let after_an_archive = [&b"PK\x03\x04{}PK\x05\x06"[..], &[0; 18], &file].concat();
    fuzz::parser(vec![file, after_an_archive], |bytes| {
        let mut tensors = shards::Tensors::new();
        shards::add(&mut tensors, Path::new("shard"), bytes, bytes.len() as u64).is_ok()
            && tensors.values().all(|tensor| tiling::check(&tensor.shape, &tensor.chunks).is_ok())
    });
}

#[test]
fn chunks_pass_just_if_they_have_each_element_once() {
    let (shape, mut verdicts) = ([3, 4, 2], [0; 3]);
    let chunk = |offsets: [usize; 3], sizes: [usize; 3]| {
        let extent = Extent { path: Path::new("").into(), start: 0, len: 0 };
        Chunk { offsets: offsets.into(), sizes: sizes.into(), extent }
    };
    for seed in 0..3000 {
        let mut draws = 0..;
        let mut below = |end: usize| random(seed, draws.next().unwrap()) as usize % end;
        // Cutting boxes in two gives a tiling. Moving one may spoil it, and keeps the sum of their sizes.
        let mut boxes = vec![([0; 3], shape)];
        for _ in 0..below(8) {
            let (which, dim) = (below(boxes.len()), below(3));
            let (mut offsets, mut sizes) = boxes[which];
            if let cut @ 1.. = below(sizes[dim]) {
                boxes[which].1[dim] = cut;
                (offsets[dim], sizes[dim]) = (offsets[dim] + cut, sizes[dim] - cut);
                boxes.push((offsets, sizes));
            }
        }
        let (which, dim) = (below(boxes.len()), below(3));
        boxes[which].0[dim] = below(shape[dim] - boxes[which].1[dim] + 1);
        let count = |at: &[usize]| {
            let has = |(offsets, sizes): &&([usize; 3], [usize; 3])| {
                (0..3).all(|dim| (offsets[dim]..offsets[dim] + sizes[dim]).contains(&at[dim]))
            };
            boxes.iter().filter(has).count()
        };
        let chunks = Vec::from_iter(boxes.iter().map(|&(offsets, sizes)| chunk(offsets, sizes)));
        let (verdict, is_right) = match tiling::check(&shape, &chunks) {
            Ok(()) => (0, (0..24).all(|index| count(&[index / 8, index / 2 % 4, index % 2]) == 1)),
            Err(Fault::Gap(at)) => (1, count(&at) == 0),
            Err(Fault::Overlap(at)) => (2, count(&at) > 1),
            Err(other) => panic!("{other:?} for {boxes:?}"),
        };
        assert!(is_right, "{boxes:?}");
        verdicts[verdict] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 100), "{verdicts:?}");
    assert_eq!(tiling::check(&shape, &[]), Err(Fault::Gap(vec![0; 3])));
    assert_eq!(tiling::check(&shape, &[chunk([usize::MAX, 0, 0], shape)]), Err(Fault::Outside(0)));
}
