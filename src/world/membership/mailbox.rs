//! What the coordinator has yet to send. All messages to a rank from one pass of the event loop
//! leave in one write.

use std::mem;

use crate::net::frame;
use crate::world::wire::FromCoordinator;

pub(super) struct Mailbox {
    /// For each rank, its framed messages.
    bytes: Vec<Vec<u8>>,
    /// The ranks that have messages.
    addressed: Vec<usize>,
}

impl Mailbox {
    pub fn new(job_size: usize) -> Self {
        Self { bytes: vec![Vec::new(); job_size], addressed: Vec::new() }
    }

    pub fn post(&mut self, ranks: impl IntoIterator<Item = usize>, message: &FromCoordinator) {
        let mut framed = Vec::new();
        // A message that is too long to frame is lost, and those that wait for it time out.
        let Ok(()) = frame::send(&mut framed, message) else { return };
        for rank in ranks {
            if self.bytes[rank].is_empty() {
                self.addressed.push(rank);
            }
            self.bytes[rank].extend_from_slice(&framed);
        }
    }

    /// Rank 0's messages come last, because its process, and the coordinator in it, may end once it
    /// has been answered.
    pub fn take(&mut self) -> Vec<(usize, Vec<u8>)> {
        self.addressed.sort_by_key(|&rank| rank == 0);
        self.addressed.drain(..).map(|rank| (rank, mem::take(&mut self.bytes[rank]))).collect()
    }
}
