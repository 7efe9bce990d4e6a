//! A *fence* marks the end of work on a group's stream, which the GPU may not have done yet.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use once_cell::sync::OnceCell;

use crate::comm::fingerprints::{Fingerprints, LogPosition};
use crate::device::cuda::{Gpu, Stream};
use crate::error::Result;

pub(in crate::comm) struct Fence {
    pub(super) gpu: &'static Gpu,
    pub(super) event: CudaEvent,
    pub(super) fingerprints: Arc<Fingerprints>,
    pub(super) obligations: Obligations,
    pub(super) joined: OnceCell<Result<()>>,
}

/// What must be done before the results of some work are used, besides waiting for its event.
#[derive(Clone, Default)]
pub(super) struct Obligations {
    pub calls: Vec<LogPosition>,
    /// The streams of those operands that are the user's own CUDA slices.
    pub user_streams: Vec<Arc<CudaStream>>,
    /// A barrier is of use only if the host waits for it.
    pub blocks_host: bool,
}

impl Fence {
    /// Makes the main stream, and the streams of the user's slices, wait for the work. That must
    /// happen before the operands are used, and before they are freed.
    pub fn join(&self) -> Result<()> {
        let Self { gpu, event, fingerprints, obligations, joined } = self;
        let join = || {
            obligations.calls.iter().for_each(|&call| fingerprints.rely_on(call));
            gpu.main_stream().wait_event(event)?;
            obligations
                .user_streams
                .iter()
                .try_for_each(|stream| Stream { gpu, raw: stream }.wait_event(event))
        };
        joined.get_or_init(join).clone()
    }

    pub fn wait(&self) -> Result<()> {
        self.join()?;
        if self.obligations.blocks_host {
            self.gpu.main_stream().synchronize()
        } else if self.fingerprints.is_of_expendable_job() {
            Ok(())
        } else {
            self.fingerprints.check_job()
        }
    }

    pub fn is_reached(&self) -> bool {
        self.event.try_is_complete().unwrap_or(true) || self.fingerprints.check_job().is_err()
    }
}
