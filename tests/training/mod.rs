//! Models, strategies and optimizers together, on the device under test.

mod alignment;
mod checkpoint;
mod ddp;
mod deferred_clip;
mod gradients;
pub mod layers;
mod lr_schedule;
mod memory;
mod misuse;
mod optimizers;
mod precision;
pub mod recorder;
mod reference;
mod sampler;
mod schedule;
mod split;
pub mod support;
mod toy;
