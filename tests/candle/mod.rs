//! The adapter for candle, and its examples.

mod finetune;
mod gradients;
mod hub;
mod misuse;
mod mock_hub;
mod model;
mod operations;
mod schedule;

use std::fmt::Debug;

#[track_caller]
fn assert_says<T: Debug>(result: Result<T, impl ToString + Debug>, words: &str) {
    let said = result.unwrap_err().to_string();
    assert!(said.contains(words), "{said}");
}
