//! Saving and loading. A checkpoint is a Hugging Face model folder, so any mesh loads any checkpoint.
//!
//! [`Checkpoints`] is the *series* of one run, and [`State`] lists what goes into each. That is cut
//! into files, each of which one rank gathers and writes, in a *staging* folder that is renamed once it is
//! complete. A save in the background does the same with a *snapshot* of the state. To load, each rank looks its
//! own bytes up in a *catalog* of the tensors on disk, and checks them against the *manifest*.
//!
//! All ranks of the model make each call, those that hold other parts of split parameters too, and need to see
//! one file system. Trouble with a file
//! is the same error on all of them, and the job can go on.

mod access;
mod background;
mod base;
mod catalog;
mod checksum;
mod claim;
mod copy;
mod export;
mod files;
mod folder;
mod gather;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod import;
mod index;
mod load;
mod manifest;
mod memory;
mod peers;
mod preemption;
mod pretrained;
mod read;
mod rearranged;
mod routes;
mod save;
mod series;
mod slices;
mod staging;
mod state;
mod write;

pub use self::background::Saving;
pub(crate) use self::claim::set_guard;
pub(crate) use self::copy::Outline;
pub use self::export::Export;
pub use self::load::{Loaded, load};
pub use self::preemption::Preemption;
pub(crate) use self::preemption::catch_signals;
pub use self::pretrained::{Pretrained, Unmatched};
pub use self::series::Checkpoints;
pub use self::state::State;
