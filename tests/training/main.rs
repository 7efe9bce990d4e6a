//! Models, strategies and optimizers together, on the device under test.

mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod ddp;
mod gradients;
mod layers;
mod misuse;
mod optimizers;
mod precision;
mod recorder;
mod reference;
mod sampler;
mod schedule;
mod split;
mod support;
mod toy;
