//! `devicemesh train`, on the small models that `scripts/peers` have recorded.

pub mod chat;
mod command;
mod data;
mod hub;
mod meshes;
mod mock_hub;
mod runs;
mod tokens;
mod tuning;

use std::path::Path;
use std::process::Command;

use crate::common::device;
use crate::common::llama::as_recorded;

/// The command that was recorded, unless `flags` say otherwise.
pub fn train(model: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_devicemesh"));
    command.args(["train", "--device", &device()]).args(flags.split_whitespace());
    // With no mesh it would take all GPUs.
    if !flags.contains("--mesh") && device() != "cpu" {
        command.args(["--mesh", "1x2"]);
    }
    as_recorded(command, model, flags)
}
