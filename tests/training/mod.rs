//! Models, strategies and optimizers together, on the device under test.

mod agreement;
mod alignment;
mod checkpoint;
mod composed;
mod costs;
mod ddp;
mod deferred_clip;
mod dims;
mod gradients;
pub mod layers;
mod lr_schedule;
mod memory;
mod microbatches;
mod misuse;
mod muon;
mod optimizers;
mod precision;
mod random;
pub mod recorder;
mod reference;
mod refusals;
mod sampler;
mod schedule;
mod split;
pub mod support;
mod toy;
