//! The task of the training examples: predict a text's next byte from the few before it.

mod elastic;
mod network;
#[path = "../common/report.rs"]
mod report;
mod text;
mod training;

pub use network::Network;
pub use training::Training;

/// The bytes that a prediction looks back on.
const CONTEXT: usize = 12;
