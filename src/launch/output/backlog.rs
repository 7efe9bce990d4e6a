//! Output that has been read from the ranks, and that our own reader has yet to take.
//!
//! A rank that cannot print makes no collective calls, and would be blamed at its peers' deadline.
//! So the backlog takes what a paused reader does not. A full backlog holds the ranks up for a
//! part of that deadline only, and then drops their output.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::console::RankStream;
use super::lines::Piece;
use crate::clock::Deadline;

/// The bytes from which on the backlog is full.
const CAPACITY: usize = 32 << 20;

pub(super) struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
    /// How long a full backlog waits for the reader.
    patience: Duration,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    bytes: usize,
    closed: bool,
    /// Whether the job is stopping, so that ranks must not be held up at all.
    is_urgent: bool,
}

pub(super) enum Entry {
    Text(RankStream, Vec<u8>),
    Status(Vec<u8>),
    /// So many bytes are missing here.
    Gap(usize),
}

impl Backlog {
    pub fn new(patience: Duration) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), patience }
    }

    pub fn push(&self, origin: RankStream, piece: Piece<'_>) {
        let mut state = self.state.lock();
        match piece {
            Piece::Status(_) if state.is_full() => {}
            Piece::Status(status) => state.push(Entry::Status(status.into())),
            Piece::Text(text) => {
                // After a gap there is no further wait until the reader has made room.
                if !matches!(state.entries.back(), Some(Entry::Gap(_))) {
                    let may_go_on = |state: &State| !state.is_full() || state.is_urgent;
                    Deadline::after(self.patience).wait_until(&self.changed, &mut state, may_go_on);
                }
                let full = state.is_full();
                match state.entries.back_mut() {
                    _ if !full => state.push(Entry::Text(origin, text.into())),
                    Some(Entry::Gap(missing)) => *missing += text.len(),
                    _ => state.push(Entry::Gap(text.len())),
                }
            }
        }
        self.changed.notify_all();
    }

    /// From now on, a full backlog drops output at once.
    pub fn stop_holding_up(&self) {
        self.state.lock().is_urgent = true;
        self.changed.notify_all();
    }

    pub fn bytes(&self) -> usize {
        self.state.lock().bytes
    }

    /// Says that nothing more will be pushed.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }

    /// Waits for the oldest entry. `None` once the backlog is closed and empty.
    pub fn pop(&self) -> Option<Entry> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.entries.is_empty() && !it.closed);
        let entry = state.entries.pop_front()?;
        state.bytes -= entry.size();
        self.changed.notify_all();
        Some(entry)
    }
}

impl State {
    fn is_full(&self) -> bool {
        self.bytes >= CAPACITY
    }

    fn push(&mut self, entry: Entry) {
        self.bytes += entry.size();
        self.entries.push_back(entry);
    }
}

impl Entry {
    fn size(&self) -> usize {
        match self {
            Self::Text(_, bytes) | Self::Status(bytes) => size_of::<Self>() + bytes.len(),
            Self::Gap(_) => size_of::<Self>(),
        }
    }
}
