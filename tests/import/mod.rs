//! `devicemesh import`, on checkpoints that `scripts/peers/dcp.py` has recorded, and on some made here.

mod damage;
#[cfg(feature = "train")]
mod going_on;
mod names;
mod torchtitan;
mod values;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::common::command::{Ended, run};

/// A folder in which a user works. Imports go to `out` there.
struct Place(TempDir);

impl Place {
    /// With the contents of an archive of `tests/reference/dcp`.
    fn with(recorded: &str) -> Self {
        let (place, archive) =
            (tempdir().unwrap(), format!("tests/reference/dcp/{recorded}.tar.gz"));
        run(Command::new("tar").args(["-xzf", &archive, "-C"]).arg(place.path())).lines();
        Self(place)
    }

    /// With a safetensors checkpoint `dcp`, whose tensors have these keys and values. One value is a scalar.
    fn with_tensors<'a>(tensors: impl IntoIterator<Item = (&'a str, &'a [f32])>) -> Self {
        let place = Self(tempdir().unwrap());
        let shaped = |(key, values): (_, &'a [f32])| {
            (key, Vec::from_iter(Some(values.len()).filter(|&len| len != 1)), values)
        };
        place.write_shard("model.safetensors", tensors.into_iter().map(shaped), None);
        place
    }

    fn write_shard<'a>(
        &self,
        name: &str,
        tensors: impl IntoIterator<Item = (&'a str, Vec<usize>, &'a [f32])>,
        sharding: Option<Value>,
    ) {
        let view = |(key, shape, values)| {
            (key, TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values)).unwrap())
        };
        let notes =
            sharding.map(|it| HashMap::from([("DCP_SHARDING_INFO".into(), it.to_string())]));
        let bytes = safetensors::serialize(tensors.into_iter().map(view), notes).unwrap();
        fs::create_dir_all(self.path("dcp")).unwrap();
        fs::write(self.path("dcp").join(name), bytes).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_devicemesh"));
        command.current_dir(&self.0).arg("import").args(words.split_whitespace());
        command
    }

    /// Imports into an `out` that is new.
    fn import(&self, from: &str, flags: &str) -> Ended {
        let _ = fs::remove_dir_all(self.path("out"));
        run(&mut self.command(&format!("{from} out {flags}")))
    }

    #[track_caller]
    fn assert_refused(&self, from: &str, flags: &str, words: &str) {
        self.import(from, flags).assert_error(words);
        assert!(!self.path("out").exists());
    }

    /// The one checkpoint in `out`.
    fn result(&self) -> PathBuf {
        let [checkpoint] = files_in(&self.path("out")).try_into().unwrap();
        checkpoint
    }

    fn manifest(&self) -> Value {
        json(&self.result().join("manifest.json"))["checkpoint"].take()
    }

    /// The type, shape and checksum of each tensor of the result, by the stem of its file and its name.
    fn tensors(&self) -> BTreeMap<String, String> {
        let mut found = BTreeMap::new();
        for path in files_in(&self.result()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let Some((stem, _)) = name.split_once("-0") else { continue };
            let bytes = fs::read(&path).unwrap();
            for (name, tensor) in SafeTensors::deserialize(&bytes).unwrap().iter() {
                let (dtype, shape, crc) =
                    (tensor.dtype(), tensor.shape(), crc32fast::hash(tensor.data()));
                found.insert(format!("{stem} {name}"), format!("{dtype} {shape:?} {crc}"));
            }
        }
        found
    }

    /// Asserts that an import succeeds, with the bits that PyTorch had. Returns what it printed.
    #[track_caller]
    fn assert_exact(&self, from: &str, flags: &str) -> String {
        let ended = self.import(from, flags);
        ended.lines();
        assert_eq!(serde_json::json!(self.tensors()), json(&self.path("tensors.json")));
        ended.stdout
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[track_caller]
fn assert_has(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in:\n{said}");
}
