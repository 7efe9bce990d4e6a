//! Pipelines.

mod balance;
mod program;
mod schedule;

pub use balance::balance;
pub use schedule::{Schedule, Task};
