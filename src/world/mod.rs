//! The ranks of a job.

#[allow(dead_code, unused_imports)]
pub(crate) mod store;
