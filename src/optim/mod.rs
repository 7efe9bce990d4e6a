//! AdamW and SGD, as PyTorch defines them, each in one pass over this rank's shards.
//!
//! State is sharded like the weights, and is allocated by the first step. A parameter that no rank
//! used is skipped: it does not decay, and its step count stands still.

mod adamw;
mod fused;
mod schedule;
mod sgd;

pub use self::adamw::{AdamW, AdamWConfig};
pub use self::fused::{Config, Fused};
pub use self::schedule::LrSchedule;
pub use self::sgd::{Sgd, SgdConfig};
