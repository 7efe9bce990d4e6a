//! Who is in a group.

use std::sync::Arc;
use std::time::Duration;

use super::deadlock::WatchedGroup;
use crate::world::{CoordinatorClient, FlightRecorder};

/// Who is in a group, as its transport and its messages need to know.
pub(super) struct Members {
    pub name: String,
    /// World ranks, in the group's order.
    pub ranks: Vec<usize>,
    /// This rank's place in `ranks`.
    pub me: usize,
    pub timeout: Duration,
    pub client: Arc<CoordinatorClient>,
    pub recorder: Arc<FlightRecorder>,
    pub watched: Arc<WatchedGroup>,
}

/// Who takes part in making a group.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Members,
    /// All ranks of the job, each of which makes its own group of the same mesh dimension.
    World,
}
