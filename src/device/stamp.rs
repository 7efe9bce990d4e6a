//! Moments in a device's own time.

use std::time::{Duration, Instant};

use super::Device;
use crate::error::Result;

#[derive(Clone)]
pub(crate) enum Stamp {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Gpu(super::cuda::Moment),
}

impl Stamp {
    /// When the device has done all that it has been given so far.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn now(device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = device.gpu() {
            return gpu.main().moment().map(Self::Gpu);
        }
        Ok(Self::Host(Instant::now()))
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
