//! CUDA events with timing enabled.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUevent_flags;

use super::driver::Driver;
use super::{Gpu, OrCannot, Stream};
use crate::error::{Result, error};

#[derive(Clone)]
pub(crate) struct TimingEvent(&'static Gpu, Arc<CudaEvent>);

impl Stream<'_> {
    pub fn record_timing_event(self) -> Result<TimingEvent> {
        let event = self.raw.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(TimingEvent(
            self.gpu,
            Arc::new(event.or_cannot(format_args!("record the time on {}", self.gpu))?),
        ))
    }
}

impl TimingEvent {
    pub fn is_reached(&self) -> bool {
        self.1.try_is_complete().unwrap_or(true)
    }

    pub fn since(&self, Self(_, earlier): &Self) -> Result<Duration> {
        let (Self(gpu, later), mut milliseconds) = (self, 0.0);
        gpu.bind()?;
        [earlier, later]
            .into_iter()
            .try_for_each(|event| gpu.main_stream().synchronize_event(event))?;
        let elapsed = Driver::get()?.functions.cuEventElapsedTime;
        // SAFETY: Both events are alive, and it writes one float.
        match unsafe { elapsed(&raw mut milliseconds, earlier.cu_event(), later.cu_event()) } {
            0 => Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default()),
            status => Err(error!(System, "cannot read the time on {gpu}: error {status}")),
        }
    }
}
