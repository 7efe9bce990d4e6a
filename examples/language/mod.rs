//! The task of the training examples: predict a text's next byte from the few before it.

mod network;
mod report;
mod text;

pub use network::Network;
pub use report::Report;
pub use text::{Batches, Text};

/// The bytes that a prediction looks back on.
const CONTEXT: usize = 12;

/// Rises for 20 steps, then falls with the root of the step. It does not depend on the number of
/// steps, so a short run is the start of a long one.
pub fn learning_rate(step: u64) -> f64 {
    let progress = step as f64 / 20.0;
    1e-2 * progress.min(progress.sqrt().recip())
}
