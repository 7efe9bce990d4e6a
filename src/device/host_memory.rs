//! Host memory for a copy of what is on a device.

use std::ops::Range;

use super::{Buffer, DType, Device, View, ViewMut};
use crate::error::Result;

/// For a GPU it is pinned, so that copies run at the speed of the bus. Otherwise it is a buffer, which the other
/// ranks of the host can read in place.
pub(crate) struct HostMemory(Storage);

enum Storage {
    Shared(Buffer),
    #[cfg(feature = "cuda")]
    Pinned(super::cuda::PinnedMemory),
}

impl HostMemory {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Some(gpu) = device.gpu() {
            return Ok(Self(Storage::Pinned(super::cuda::PinnedMemory::zeros(gpu, bytes)?)));
        }
        Ok(Self(Storage::Shared(Buffer::zeros(device, DType::U8, bytes)?)))
    }

    pub fn len(&self) -> usize {
        self.all().len()
    }

    /// The `bytes` must be aligned for `dtype`.
    pub fn view(&self, bytes: Range<usize>, dtype: DType) -> Result<View<'_>> {
        Ok(self.all().slice(bytes)?.retyped(dtype))
    }

    /// As [`view`](Self::view), for writing.
    pub fn view_mut(&mut self, bytes: Range<usize>, dtype: DType) -> Result<ViewMut<'_>> {
        let all = match &mut self.0 {
            Storage::Shared(buffer) => buffer.as_slice_mut()?,
            #[cfg(feature = "cuda")]
            Storage::Pinned(memory) => memory.bytes_mut(),
        };
        Ok(ViewMut::of_bytes(&mut all[bytes], dtype))
    }

    fn all(&self) -> View<'_> {
        match &self.0 {
            Storage::Shared(buffer) => buffer.view(),
            #[cfg(feature = "cuda")]
            Storage::Pinned(memory) => memory.bytes().into(),
        }
    }
}
