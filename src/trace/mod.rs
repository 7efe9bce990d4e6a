//! Recording a job's spans for `devicemesh run --trace`, in the Trace Event format that Perfetto opens.
//!
//! A span is appended to the file as soon as it has ended. The format needs no closing bracket, so whatever
//! becomes of the job, the trace is valid up to then. Ranks on rank 0's host write to the file themselves,
//! and the others send their spans to the coordinator, which writes them.

mod file;
mod span;
mod timeline;
mod tracer;

pub(crate) use self::file::{TRACE, begin_trace, clear_trace, unreported_failure};
pub(crate) use self::span::Span;
pub(crate) use self::timeline::SpanInfo;
pub(crate) use self::tracer::Tracer;
