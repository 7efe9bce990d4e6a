//! One rank's spans, and turning their stamps into events with a time of day.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::file::TraceFile;
use crate::device::Stamp;
use crate::error::Result;
use crate::world::service::ServiceId;
use crate::world::{CoordinatorClient, Whereabouts};

/// The most spans of all ranks together, which make about 400 MB. Later ones are left out.
const MAX_SPANS: usize = 2_000_000;

/// The microseconds after which an anchor is replaced. A GPU gives the time between two events as
/// an `f32`, so they must not lie far apart.
const ANCHOR_LIFE: f64 = 10e6;

/// The track of the caller's thread. It is not 0, which Perfetto takes for the kernel's thread.
const CALLER: usize = 1;

pub(super) struct Timeline {
    rank: usize,
    sink: Sink,
    state: Mutex<State>,
}

/// Where a rank's events go.
pub(super) enum Sink {
    File(TraceFile),
    /// For a rank on another host than rank 0.
    Coordinator(Arc<CoordinatorClient>, ServiceId),
}

#[derive(Default)]
struct State {
    room: usize,
    said_full: bool,
    /// The number of each group's track.
    tracks: HashMap<(usize, String), usize>,
    /// An *anchor* ties a clock to the time of day: it is a stamp, and its microseconds since 1970.
    /// The host has one, and the GPU has one.
    anchors: [Option<(Stamp, f64)>; 2],
    /// Spans whose end a GPU has yet to reach.
    unread: VecDeque<([Stamp; 2], Value)>,
}

/// What a span is, for the trace.
pub(crate) struct SpanInfo {
    pub category: &'static str,
    pub name: String,
    /// For a collective: a number that is unique to its group, and that group's name.
    pub track: Option<(usize, String)>,
    pub args: Value,
}

/// Reads a clock.
pub(super) type Now<'a> = dyn Fn() -> Result<Stamp> + 'a;

impl Timeline {
    pub fn new(rank: usize, job_size: usize, sink: Sink) -> Self {
        let state = Mutex::new(State { room: MAX_SPANS / job_size, ..State::default() });
        let timeline = Self { rank, sink, state };
        let name = format!("rank {rank} ({})", Whereabouts::here());
        timeline
            .emit(&json!({"ph": "M", "pid": rank, "name": "process_name", "args": {"name": name}}));
        timeline.name_track(CALLER, "compute");
        timeline
    }

    /// The start of a new span, or `None` if that span is to be left out.
    pub fn start(&self, clock: &Now<'_>) -> Option<Stamp> {
        let mut state = self.state.lock();
        state.room = state.room.checked_sub(1)?;
        let now = clock().ok()?;
        if let anchor @ None = &mut state.anchors[usize::from(now.is_on_gpu())] {
            // Reading the stamp waits until the GPU has reached it, so that the time of day fits
            // it.
            now.since(&now).ok()?;
            *anchor = Some((now.clone(), micros(SystemTime::UNIX_EPOCH.elapsed().ok()?)));
        }
        Some(now)
    }

    pub fn record(&self, stamps: [Stamp; 2], SpanInfo { category, name, track, args }: SpanInfo) {
        let mut state = self.state.lock();
        let next = CALLER + 1 + state.tracks.len();
        let track = track.map_or(CALLER, |key| {
            *state.tracks.entry(key).or_insert_with_key(|(_, group)| {
                self.name_track(next, group);
                next
            })
        });
        let event = json!({"ph": "X", "pid": self.rank, "tid": track, "cat": category, "name": name, "args": args});
        state.unread.push_back((stamps.clone(), event));
        if state.room == 0 && !mem::replace(&mut state.said_full, true) {
            let last =
                json!({"ph": "X", "pid": self.rank, "cat": "full", "name": "the trace is full"});
            state.unread.push_back(([stamps[1].clone(), stamps[1].clone()], last));
        }
        self.write_out(&mut state, Stamp::is_reached);
    }

    /// Writes all remaining spans, waiting for the GPU to reach their ends.
    pub fn flush(&self) {
        self.write_out(&mut self.state.lock(), |_| true);
    }

    fn write_out(&self, state: &mut State, is_due: fn(&Stamp) -> bool) {
        while let Some(([start, end], mut event)) =
            state.unread.pop_front_if(|([_, end], _)| is_due(end))
        {
            let Some((anchor, at)) = &mut state.anchors[usize::from(start.is_on_gpu())] else {
                continue;
            };
            // A span on another stream may have begun before the anchor. After a failure, a GPU
            // gives no times.
            let (Ok(after), Ok(before), Ok(length)) =
                (start.since(anchor), anchor.since(&start), end.since(&start))
            else {
                continue;
            };
            let time = *at + micros(after) - micros(before);
            // Both ends are rounded down, so that a span inside another stays inside it.
            let [from, to] = [time, time + micros(length)].map(|time| time as u64);
            (event["ts"], event["dur"]) = (from.into(), (to - from).into());
            self.emit(&event);
            if micros(after) > ANCHOR_LIFE {
                (*anchor, *at) = (start, time);
            }
        }
    }

    fn name_track(&self, track: usize, name: &str) {
        self.emit(&json!({"ph": "M", "pid": self.rank, "tid": track, "name": "thread_name", "args": {"name": name}}));
    }

    fn emit(&self, event: &Value) {
        let text = format!(",\n{event}");
        match &self.sink {
            Sink::File(file) => file.append(&text),
            Sink::Coordinator(client, id) => client.send_to_service(*id, &text),
        }
    }
}

fn micros(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e6
}
