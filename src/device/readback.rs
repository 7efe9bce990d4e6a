//! Reading a few numbers from a device later, so that the host need not wait for them now.

use super::{Backend, Device, View};
use crate::error::{Result, ensure};

/// A copy of a fixed number of `f64` values to the host, in two halves: [`start`](Self::start) queues it,
/// and [`finish`](Self::finish) waits for it. It can be used any number of times.
pub(crate) struct Readback {
    len: usize,
    started: bool,
    target: Target,
}

enum Target {
    Host(Vec<f64>),
    #[cfg(feature = "cuda")]
    Gpu(super::cuda::PinnedCopy),
}

impl Readback {
    /// This may wait for a GPU, as pinning memory does.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let target = match device.0 {
            Backend::Cpu => Target::Host(vec![0.0; len]),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => Target::Gpu(super::cuda::PinnedCopy::new(gpu, len)?),
        };
        Ok(Self { len, started: false, target })
    }

    /// Queues a copy of `values` behind the work that the device has been given so far, and does not wait.
    /// It replaces a copy that has not been finished.
    pub fn start(&mut self, values: View<'_>) -> Result<()> {
        self.started = false;
        ensure!(values.len() == self.len, "expected {} x f64, but got {values}", self.len);
        match &mut self.target {
            Target::Host(copy) => copy.copy_from_slice(values.as_slice()?),
            #[cfg(feature = "cuda")]
            Target::Gpu(copy) => copy.start(values)?,
        }
        self.started = true;
        Ok(())
    }

    /// Waits for the last copy that was started, but not for later work, and gives its values.
    ///
    /// It fails if the job has failed. Unlike a plain read, it does not wait until the ranks' collectives
    /// are known to have matched.
    pub fn finish(&mut self, into: &mut [f64]) -> Result<()> {
        ensure!(self.started, "no copy to the host has been started");
        ensure!(into.len() == self.len, "{} values do not fill {} places", self.len, into.len());
        match &self.target {
            Target::Host(copy) => into.copy_from_slice(copy),
            #[cfg(feature = "cuda")]
            Target::Gpu(copy) => into.copy_from_slice(copy.wait()?),
        }
        Ok(())
    }
}
