//! Timestamps in a device's own time: an `Instant` on the CPU, and an event on a GPU.

use std::time::{Duration, Instant};

use super::Device;
use crate::error::Result;

#[derive(Clone)]
pub(crate) enum Stamp {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Gpu(super::cuda::TimingEvent),
}

impl Stamp {
    /// The time at which the device will have done all the work that it has been given so far.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn now(device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = device.gpu() {
            return gpu.main_stream().record_timing_event().map(Self::Gpu);
        }
        Ok(Self::Host(Instant::now()))
    }

    pub fn is_on_gpu(&self) -> bool {
        !matches!(self, Self::Host(_))
    }

    /// Whether the device has got this far, so that [`since`](Self::since) would not wait.
    pub fn is_reached(&self) -> bool {
        match self {
            Self::Host(_) => true,
            #[cfg(feature = "cuda")]
            Self::Gpu(event) => event.is_reached(),
        }
    }

    /// The time since an earlier stamp of the same device. It waits until a GPU has reached both.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        match (self, earlier) {
            (Self::Host(later), Self::Host(earlier)) => Ok(later.duration_since(*earlier)),
            #[cfg(feature = "cuda")]
            (Self::Gpu(later), Self::Gpu(earlier)) => later.since(earlier),
            #[cfg(feature = "cuda")]
            _ => unreachable!("the stamps are of one device"),
        }
    }
}

/// Where a group's work is timed: on the host, or on the group's own stream.
pub(crate) enum StampSource {
    Host,
    #[cfg(feature = "cuda")]
    Stream(&'static super::cuda::Gpu, std::sync::Arc<cudarc::driver::CudaStream>),
}

impl StampSource {
    /// The time at which all the work that was queued there so far will have ended.
    pub fn now(&self) -> Result<Stamp> {
        match self {
            Self::Host => Stamp::now(&Device::CPU),
            #[cfg(feature = "cuda")]
            Self::Stream(gpu, stream) => {
                super::cuda::Stream { gpu, raw: stream }.record_timing_event().map(Stamp::Gpu)
            }
        }
    }
}
