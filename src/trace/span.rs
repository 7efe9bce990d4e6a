//! A `tracing` span that is also recorded in the trace, if the job has one.

use serde_json::json;
use tracing::span::EnteredSpan;

use super::timeline::{Now, SpanInfo, Timeline};
use super::tracer::Tracer;
use crate::device::{Device, Stamp};
use crate::error::Result;
use crate::world::World;

/// It ends when it is dropped.
pub(crate) struct Span<'a> {
    _entered: EnteredSpan,
    recording: Option<Recording<'a>>,
}

struct Recording<'a> {
    timeline: &'a Timeline,
    clock: Box<Now<'a>>,
    start: Stamp,
    info: SpanInfo,
}

impl<'a> Span<'a> {
    /// Enters `span`. The closures are called only if the job is traced.
    pub fn enter(
        tracer: Option<&'a Tracer>,
        span: tracing::Span,
        clock: impl Fn() -> Result<Stamp> + 'a,
        info: impl FnOnce() -> SpanInfo,
    ) -> Self {
        let recording = tracer.and_then(Tracer::timeline).and_then(|timeline| {
            let start = timeline.start(&clock)?;
            Some(Recording { timeline, clock: Box::new(clock), start, info: info() })
        });
        Self { _entered: span.entered(), recording }
    }

    /// As [`enter`](Self::enter), for what the caller's thread does on `device`.
    pub fn on_compute_track(
        world: &'a World,
        span: tracing::Span,
        device: &'a Device,
        category: &'static str,
        name: impl FnOnce() -> String,
    ) -> Self {
        let info = || SpanInfo { category, name: name(), track: None, args: json!({}) };
        Self::enter(world.service(), span, || Stamp::now(device), info)
    }
}

impl Drop for Span<'_> {
    fn drop(&mut self) {
        if let Some(Recording { timeline, clock, start, info }) = self.recording.take()
            && let Ok(end) = clock()
        {
            timeline.record([start, end], info);
        }
    }
}
