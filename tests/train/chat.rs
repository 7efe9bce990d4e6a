//! The small chat model that `scripts/peers/chat.py` has recorded, and a folder to work in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::common::command::{Ended, run, steps};
use crate::common::{Outcome, device};

pub fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/chat").join(name)
}

pub fn expected<T: DeserializeOwned>(name: &str) -> T {
    let all: Value = serde_json::from_slice(&fs::read(recorded("expected.json")).unwrap()).unwrap();
    T::deserialize(&all[name]).unwrap()
}

/// Asserts that the steps have these numbers, and the losses and norms of the recorded run with this name.
#[track_caller]
pub fn assert_as_recorded(ended: &Ended, name: &str, numbers: impl Iterator<Item = usize>) {
    let (found, all) = (steps(ended), expected::<Vec<[f64; 2]>>(name));
    assert!(found.iter().map(|step| step[0] as usize).eq(numbers), "{ended:?}");
    for [step, loss, norm] in found {
        let expected = all[step as usize - 1];
        let is_close = [loss, norm].iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-4);
        assert!(is_close, "{name}, step {step}: {loss} and {norm}, not {expected:?}");
    }
}

/// A folder with copies of `model`, `adapter` and `chats.jsonl`, and its own cache.
pub struct Workplace(TempDir);

impl Workplace {
    pub fn new() -> Outcome<Self> {
        let place = Self(tempdir()?);
        for name in ["model", "adapter"] {
            place.copy_folder(name)?;
        }
        fs::copy(recorded("chats.jsonl"), place.path("chats.jsonl"))?;
        Ok(place)
    }

    pub fn copy_folder(&self, name: &str) -> Outcome {
        fs::create_dir_all(self.path(name))?;
        for file in fs::read_dir(recorded(name))? {
            let file = file?;
            fs::copy(file.path(), self.path(name).join(file.file_name()))?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Changes fields of a JSON file.
    pub fn edit(&self, name: &str, fields: Value) {
        let mut json: Value = serde_json::from_str(&self.read(name)).unwrap();
        fields.as_object().unwrap().iter().for_each(|(key, value)| json[key] = value.clone());
        self.write(name, json.to_string());
    }

    /// `devicemesh` with these words, in this folder.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_devicemesh"));
        command
            .args(words.split_whitespace())
            .current_dir(&self.0)
            .env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    /// The run that was recorded, unless `flags` say otherwise.
    pub fn train(&self, flags: &str) -> Ended {
        let usual = [
            "--model model",
            "--data chats.jsonl",
            "--batch 3",
            "--steps 8",
            "--lr 0.01",
            "--mesh 1x2",
        ];
        let given = flags.replace("--epochs", "--steps");
        let is_open =
            |flag: &&str| !given.split(' ').any(|word| flag.starts_with(&format!("{word} ")));
        let usual = Vec::from_iter(usual.into_iter().filter(is_open)).join(" ");
        let order = if flags.contains("--seed") { "" } else { "--no-shuffle" };
        run(&mut self.command(&format!("train --device {} {order} {usual} {flags}", device())))
    }
}
