//! Models, strategies and optimizers together, on the device under test.

#[path = "../common/mod.rs"]
mod common;
mod ddp;
mod gradients;
mod layers;
mod misuse;
mod optimizers;
mod recorder;
mod reference;
mod schedule;
mod support;
mod toy;
