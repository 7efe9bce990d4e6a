//! A checkpoint that is damaged or does not fit is an error on every rank, and changes nothing.

use std::fs;
use std::path::Path;

use devicemesh::ErrorKind::{BadFile, Invalid, Mismatch};
use devicemesh::HsdpConfig;
use devicemesh::checkpoint::{Checkpoints, State, load};
use devicemesh::model::{Optimizer, Shard};
use devicemesh::optim::{Sgd, SgdConfig};

use super::{contents, in_folder, run};
use crate::common::assert_error;
use crate::training::support::{Strategy, under_each_strategy, vectors, weights};

const WEIGHTS: &str = "model-00001-of-00003.safetensors";
const SLOT: &str = "optimizer-exp_avg_sq-00002-of-00002.state";
const INDEX: &str = "model.safetensors.index.json";
const MANIFEST: &str = "manifest.json";

type Harm = fn(&mut Vec<u8>);

fn replace(bytes: &mut Vec<u8>, old: &str, new: &str) {
    *bytes = String::from_utf8_lossy(bytes).replacen(old, new, 1).into();
}

fn damage_is_named_and_leaves_all_as_it_was(strategy: impl Strategy) {
    let flip_last: Harm = |bytes| *bytes.last_mut().unwrap() ^= 1;
    let harms: [(_, Option<Harm>, _); 14] = [
        (WEIGHTS, Some(flip_last), r#"the checksum of tensor "net1.bias" is wrong"#),
        (SLOT, Some(flip_last), r#"the checksum of tensor "net2.bias" is wrong"#),
        ("model-00003-of-00003.safetensors", Some(flip_last), r#"tensor "running" is wrong"#),
        (WEIGHTS, Some(|bytes| bytes[20] ^= 1), "the checksum of its header is wrong"),
        (WEIGHTS, Some(|bytes| bytes.truncate(bytes.len() - 100)), r#"in tensor "net1.weight""#),
        (WEIGHTS, Some(Vec::clear), "is truncated: it has 0 bytes"),
        (WEIGHTS, Some(|bytes| bytes.push(0)), "1 bytes after its last tensor"),
        (WEIGHTS, Some(|bytes| bytes[..8].fill(0xff)), "claims a header of 18446744073709551615"),
        (SLOT, None, r#"is missing; it should hold "net2.bias""#),
        (MANIFEST, None, "is missing"),
        (
            MANIFEST,
            Some(|bytes| replace(bytes, r#""step": 2"#, r#""step": 3"#)),
            "its checksum is wrong",
        ),
        (
            MANIFEST,
            Some(|bytes| *bytes = br#"{"format_version": 3}"#.into()),
            "has format version 3, but this release reads versions 1 to 2",
        ),
        (
            INDEX,
            Some(|bytes| replace(bytes, "model-0", "../model-0")),
            r#"in "../model-00001-of-00003.safetensors", which is outside"#,
        ),
        (INDEX, Some(|bytes| replace(bytes, "net1", "net3")), "its checksum is wrong"),
    ];
    in_folder(&[2, 2], |mesh, shared| {
        let (checkpoints, mut run) =
            (Checkpoints::new(shared.path.join("run")), run(mesh, strategy)?);
        run.train(2)?;
        let folder = checkpoints.save(2, run.state())?;
        run.train(1)?;
        let witness = Checkpoints::new(shared.path.join("witness"));
        let before = contents(&witness.save(0, run.state())?);
        for (file, harm, words) in harms {
            let (path, sound) = (folder.join(file), fs::read(folder.join(file))?);
            let mut harmed = sound.clone();
            harm.inspect(|harm| harm(&mut harmed));
            shared.first(|| {
                Ok(if harm.is_some() { fs::write(&path, harmed) } else { fs::remove_file(&path) }?)
            })?;
            let result = checkpoints.resume(run.state());
            [words, file].iter().for_each(|words| assert_error(result.clone(), BadFile, words));
            shared.first(|| Ok(fs::write(&path, sound)?))?;
        }
        assert!(contents(&witness.save(0, run.state())?) == before);
        Ok(checkpoints.resume(run.state()).map(drop)?)
    });
}

under_each_strategy!(damage_is_named_and_leaves_all_as_it_was);

#[test]
fn no_flipped_bit_of_any_file_goes_unnoticed() {
    in_folder(&[1], |mesh, shared| {
        let mut run = run(mesh, HsdpConfig::default())?;
        run.train(1)?;
        let folder = Checkpoints::new(&shared.path).save(1, run.state())?;
        for (name, mut bytes) in contents(&folder) {
            for at in (0..bytes.len()).step_by(7) {
                bytes[at] ^= 1 << (at % 8);
                fs::write(folder.join(&name), &bytes)?;
                assert_error(load(&folder, run.state()), BadFile, &name);
                bytes[at] ^= 1 << (at % 8);
            }
            // Git may give the text files other line endings, and an editor a byte-order mark.
            if name.ends_with(".json") {
                bytes =
                    format!("\u{feff}{}", String::from_utf8(bytes)?.replace('\n', "\r\n")).into();
            }
            fs::write(folder.join(&name), bytes)?;
        }
        Ok(load(&folder, run.state()).map(drop)?)
    });
}

struct Stateless;

impl Optimizer for Stateless {
    fn update(&mut self, _: Shard<'_>) -> devicemesh::Result<()> {
        Ok(())
    }
}

#[test]
fn a_state_that_does_not_fit_is_refused() {
    in_folder(&[2], |mesh, shared| {
        let (checkpoints, mut run) =
            (Checkpoints::new(&shared.path), run(mesh, HsdpConfig::default())?);
        let bare = checkpoints.save(0, State::of(&run.model))?;
        let full = checkpoints.save(1, run.state())?;
        let mut sgd = Sgd::new(&run.model, 1.0, SgdConfig::default())?;
        assert_error(
            load(&bare, State::of(&run.model).optimizer(&mut sgd)),
            BadFile,
            "has no optimizer state",
        );
        assert_error(load(&bare, run.state()), BadFile, "has no sampler");
        assert_error(
            load(&full, State::of(&run.model).optimizer(&mut sgd)),
            BadFile,
            r#"has the state of "AdamW""#,
        );
        assert_error(
            load([&bare, &full][mesh.rank()], State::of(&run.model)),
            Mismatch,
            "different files",
        );
        assert_error(load(Path::new("/none"), State::of(&run.model)), BadFile, "is missing");
        assert_error(
            Checkpoints::new(&full).resume(run.state()),
            Invalid,
            "give the folder above it",
        );

        let other = HsdpConfig::default().build(mesh, vectors([1]).0)?;
        assert_error(
            load(&full, State::of(&other)),
            BadFile,
            r#"missing: "a"; extra: "net1.bias""#,
        );
        assert_eq!(weights(&other)?, [1.0]);
        let save =
            |state: State<'_>, words| assert_error(checkpoints.save(2, state), Invalid, words);
        save(State::of(&other).optimizer(&mut sgd), "belongs to another model");
        save(State::of(&other).optimizer(&mut Stateless), "does not implement `Optimizer::state`");
        save(
            State::of(&other).value("best", &Some(f64::INFINITY)),
            r#"value "best" would not come back"#,
        );
        save(State::of(&other).file("../notes", b""), "is not the name of a file");
        save(State::of(&other).file(MANIFEST, b""), "of its own");
        save(State::of(&other).file("/notes", b""), "is not the name of a file");
        save(State::of(&other).file("a", b"").file("a/b", b""), r#"because "a" is a file"#);
        Ok(())
    });
}
