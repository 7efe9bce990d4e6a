//! AdamW, SGD and Muon, as PyTorch defines them, an average of the weights, and schedules of the learning rate.
//!
//! Several optimizers can share a model. Each is given its own parameters, and they step one after the other.
//!
//! State is sharded like the weights, and is allocated by the first step. A parameter that no rank
//! used is skipped: it does not decay, and its step count stands still.

mod adamw;
mod ema;
mod fused;
mod matrix_rule;
mod muon;
mod owners;
mod schedule;
mod sgd;
mod whole_matrix;

pub use self::adamw::{AdamW, AdamWConfig};
pub use self::ema::Ema;
pub use self::fused::{Config, Fused};
pub use self::matrix_rule::{MatrixPiece, MatrixRule};
pub use self::muon::{AdjustLr, Muon, MuonConfig};
pub use self::schedule::LrSchedule;
pub use self::sgd::{Sgd, SgdConfig};
pub use self::whole_matrix::WholeMatrix;
