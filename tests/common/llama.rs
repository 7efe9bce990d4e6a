//! The small models that `scripts/peers/llama.py` has recorded.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::{TempDir, tempdir};

use super::Outcome;

pub const REFERENCE: &str = "tests/reference/llama";

/// The folder of a model.
pub fn recorded(name: &str) -> String {
    format!("{REFERENCE}/{name}")
}

/// A part of `expected.json`, by its JSON pointer.
pub fn expected<T: DeserializeOwned>(pointer: &str) -> T {
    let all: Value = serde_json::from_slice(&fs::read(recorded("expected.json")).unwrap()).unwrap();
    T::deserialize(all.pointer(pointer).unwrap()).unwrap()
}

/// Gives a command, which has `flags` already, the other flags of the run that was recorded.
pub fn as_recorded(mut command: Command, model: impl AsRef<Path>, flags: &str) -> Command {
    let text = recorded("text.txt");
    let usual = [
        ["--text", &text],
        ["--seq-len", "17"],
        ["--batch", "7"],
        ["--steps", "8"],
        ["--lr", "0.01"],
    ];
    let given = flags.replace("--data", "--text");
    command.args(usual.iter().filter(|[flag, _]| !given.contains(flag)).flatten());
    command.arg("--no-shuffle").arg("--model").arg(model.as_ref());
    command
}

/// Asserts that the steps have these numbers, and the losses and norms of `transformers`.
#[track_caller]
pub fn assert_as_recorded(found: &[[f64; 3]], name: &str, numbers: impl Iterator<Item = u32>) {
    let all: Vec<[f64; 2]> = expected(&format!("/steps/{name}"));
    assert!(found.iter().map(|step| step[0]).eq(numbers.map(f64::from)), "{found:?}");
    for &[step, loss, norm] in found {
        let expected = all[step as usize - 1];
        let close = |at: usize, value: f64| (value / expected[at] - 1.0).abs() < 1e-4;
        assert!(
            close(0, loss) && close(1, norm),
            "{name}, step {step}: {loss} and {norm}, not {expected:?}"
        );
    }
}

pub fn copy_of(name: &str) -> Outcome<TempDir> {
    let folder = tempdir()?;
    for file in fs::read_dir(recorded(name))? {
        let file = file?;
        fs::copy(file.path(), folder.path().join(file.file_name()))?;
    }
    Ok(folder)
}
