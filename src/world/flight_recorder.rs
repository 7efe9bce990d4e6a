//! The flight recorder: the calls that a rank is in, and its last few finished ones, for when the
//! job stalls.

use std::collections::VecDeque;
use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const RING: usize = 8;

#[derive(Default)]
pub(crate) struct FlightRecorder(Mutex<Records>);

#[derive(Default)]
struct Records {
    begun: u64,
    open: VecDeque<(RecordId, CallRecord)>,
    finished: VecDeque<CallRecord>,
    /// Records that have been dropped from `finished`. Their strings are used again, so a call
    /// allocates nothing.
    spare: Vec<CallRecord>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RecordId(u64);

/// One call. It reads `all_gather #812 of unit layers.3 on shard`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct CallRecord {
    pub kind: std::borrow::Cow<'static, str>,
    /// Only collectives are numbered.
    pub number: Option<u64>,
    pub unit: String,
    pub group: String,
    /// The ranks that the call has been waiting for, if it has waited for a while.
    pub awaited: Vec<usize>,
}

/// What a rank answers to a status poll. Both lists are oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct RecentCalls {
    /// The first open call of each group.
    pub open: Vec<CallRecord>,
    pub finished: Vec<CallRecord>,
}

impl FlightRecorder {
    pub fn begin(
        &self,
        kind: &'static str,
        number: Option<u64>,
        unit: &str,
        group: &str,
    ) -> RecordId {
        let records = &mut *self.0.lock();
        let mut record =
            CallRecord { kind: kind.into(), number, ..records.spare.pop().unwrap_or_default() };
        unit.clone_into(&mut record.unit);
        group.clone_into(&mut record.group);
        record.awaited.clear();
        records.begun += 1;
        records.open.push_back((RecordId(records.begun), record));
        RecordId(records.begun)
    }

    pub fn awaits(&self, id: RecordId, ranks: &[usize]) {
        if let Some((_, record)) = self.0.lock().open.iter_mut().find(|(open, _)| *open == id) {
            ranks.clone_into(&mut record.awaited);
        }
    }

    pub fn finish(&self, id: RecordId) {
        let Records { open, finished, spare, .. } = &mut *self.0.lock();
        let at = open.iter().position(|(open, _)| *open == id);
        finished.extend(at.and_then(|at| open.remove(at)).map(|(_, record)| record));
        if finished.len() > RING {
            spare.extend(finished.pop_front());
        }
    }

    pub(super) fn recent_calls(&self) -> RecentCalls {
        let (records, mut open) = (self.0.lock(), Vec::<CallRecord>::new());
        for (_, record) in &records.open {
            if open.iter().all(|earlier| earlier.group != record.group) {
                open.push(record.clone());
            }
        }
        RecentCalls { open, finished: records.finished.iter().cloned().collect() }
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind)?;
        self.number.iter().try_for_each(|number| write!(f, " #{number}"))?;
        if !self.unit.is_empty() {
            write!(f, " of unit {}", self.unit.escape_debug())?;
        }
        write!(f, " on {}", self.group.escape_debug())
    }
}
