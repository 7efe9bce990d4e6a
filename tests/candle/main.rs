//! The adapter for candle, and its examples.

#[path = "../common/mod.rs"]
mod common;
mod finetune;
mod gradients;
mod hub;
mod misuse;
mod model;
#[allow(dead_code, reason = "the training tests use the rest")]
#[path = "../training/recorder.rs"]
mod recorder;
mod schedule;
#[allow(dead_code, unused_macros, unused_imports, reason = "the training tests use the rest")]
#[path = "../training/support.rs"]
mod support;

use std::fmt::Debug;

#[track_caller]
fn assert_says<T: Debug>(result: Result<T, impl ToString + Debug>, words: &str) {
    let said = result.unwrap_err().to_string();
    assert!(said.contains(words), "{said}");
}
