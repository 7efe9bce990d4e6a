//! Copying to, from and within a GPU.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use cudarc::driver::{CudaEvent, result};

use super::{GpuSlice, OrCannot, Stream};
use crate::device::{PIECE, View, ViewMut};
use crate::error::Result;

const SLOT_BYTES: usize = 256 << 10;
const MAX_SLOTS: usize = 64;

/// Pinned memory that uploads pass through, oldest first. From any other memory the driver may wait
/// for the stream, which would keep the host from running ahead of the GPU.
#[derive(Default)]
pub(super) struct Uploads(VecDeque<Slot>);

struct Slot {
    bytes: &'static mut [u8],
    /// Completes when the last upload from this slot has ended.
    read: Option<CudaEvent>,
}

/// Pinned memory for two pieces of a long download, so that the GPU fills one while the host reads the other.
#[derive(Default)]
pub(super) struct Downloads(Option<&'static mut [u8]>);

/// Zeroed host memory that the GPU reaches directly. Pinning waits for the GPU.
pub(super) fn pin(size: usize) -> Result<&'static mut [u8]> {
    // SAFETY: The memory is of this size, is zeroed before it is borrowed, and is freed only by whoever owns the slice.
    unsafe {
        let start = result::malloc_host(size, 0).or_cannot("pin memory for copies")?.cast::<u8>();
        start.write_bytes(0, size);
        Ok(std::slice::from_raw_parts_mut(start, size))
    }
}

/// Copies between views of one size, of which at least one is on a GPU.
pub(in crate::device) fn copy(to: ViewMut<'_>, from: View<'_>, stream: Stream<'_>) -> Result<()> {
    let Some(target) = to.view().gpu_slice() else {
        let source = stream.operand(from)?;
        return on_behalf_of(stream, [source], || stream.download(to.into_host_bytes()?, source));
    };
    if from.gpu_slice().is_none() {
        return on_behalf_of(stream, [target], || stream.upload(target, from.host_bytes()?));
    }
    let source = stream.operand(from)?;
    on_behalf_of(stream, [target, source], || stream.copy(target, source))
}

/// Does `work` on `stream`, as if on the streams of those operands that have their own.
fn on_behalf_of<const N: usize>(
    stream: Stream<'_>,
    operands: [GpuSlice<'_>; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let user_streams = || operands.into_iter().filter_map(GpuSlice::user_stream);
    user_streams().try_for_each(|user_stream| stream.wait_stream(user_stream))?;
    let result = work();
    user_streams().try_for_each(|user_stream| user_stream.wait_stream(stream)).and(result)
}

impl Stream<'_> {
    pub fn zero(self, data: GpuSlice<'_>) -> Result<()> {
        if data.len == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        // SAFETY: A slice is allocated memory, which is freed in stream order.
        unsafe { result::memset_d8_async(data.address, 0, data.len, self.raw.cu_stream()) }
            .or_cannot(format_args!("zero memory on {}", self.gpu))
    }

    fn copy(self, to: GpuSlice<'_>, from: GpuSlice<'_>) -> Result<()> {
        assert_eq!(to.len, from.len);
        if to.len == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        // SAFETY: Both slices are allocated memory of this length, which is freed in stream order.
        unsafe { result::memcpy_dtod_async(to.address, from.address, to.len, self.raw.cu_stream()) }
            .or_cannot(format_args!("copy within {}", self.gpu))
    }

    /// Returns without waiting for the GPU, unless 64 uploads or 16 MiB are already on their way.
    pub fn upload(self, to: GpuSlice<'_>, from: &[u8]) -> Result<()> {
        assert_eq!(to.len, from.len());
        self.gpu.bind()?;
        let slots = &mut self.gpu.uploads.lock().0;
        for (address, piece) in (to.address..).step_by(SLOT_BYTES).zip(from.chunks(SLOT_BYTES)) {
            let mut slot = self.idle_slot(slots)?;
            let staged = &mut slot.bytes[..piece.len()];
            staged.copy_from_slice(piece);
            // SAFETY: The piece fits its part of the slice. The slot is never freed, and is not written
            // again before `read`; on an error it is never used again.
            unsafe { result::memcpy_htod_async(address, staged, self.raw.cu_stream()) }
                .or_cannot(format_args!("copy to {}", self.gpu))?;
            slot.read = Some(self.record_event()?);
            slots.push_back(slot);
        }
        Ok(())
    }

    fn idle_slot(self, slots: &mut VecDeque<Slot>) -> Result<Slot> {
        if slots.is_empty() {
            // All at once, because pinning memory waits for the GPU.
            let all = pin(MAX_SLOTS * SLOT_BYTES)?;
            slots.extend(all.chunks_mut(SLOT_BYTES).map(|bytes| Slot { bytes, read: None }));
        }
        slots[0].read.iter().try_for_each(|read| self.synchronize_event(read))?;
        Ok(slots.pop_front().expect("there are slots"))
    }

    /// Calls `read` with the `f32` values, a piece at a time. Only for the main stream: an error may leave
    /// a copy queued, and only that stream's order keeps it from overwriting a later piece.
    pub(in crate::device) fn download_in_pieces(
        self,
        from: View<'_>,
        mut read: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        const PIECE_BYTES: usize = PIECE * size_of::<f32>();
        let (address, len) = (self.address::<f32>(from)?, from.len() * size_of::<f32>());
        self.synchronize()?;
        self.gpu.bind()?;
        let pinned = &mut self.gpu.downloads.lock().0;
        let memory = pinned.take().map_or_else(|| pin(2 * PIECE_BYTES), Ok)?;
        let (mut filling, mut filled) = pinned.insert(memory).split_at_mut(PIECE_BYTES);
        let mut finish = |piece: &[u8], copy: Option<(CudaEvent, usize)>| {
            let Some((end, len)) = copy else { return Ok(()) };
            self.synchronize_event(&end)?;
            read(bytemuck::cast_slice(&piece[..len]))
        };
        let mut last_copy = None;
        for start in (0..len).step_by(PIECE_BYTES) {
            let piece = &mut filling[..PIECE_BYTES.min(len - start)];
            // SAFETY: The piece fits what is left of `from`. It is never freed, and is not read before
            // the event that follows.
            unsafe {
                result::memcpy_dtoh_async(piece, address + start as u64, self.raw.cu_stream())
            }
            .or_cannot(format_args!("copy from {}", self.gpu))?;
            finish(filled, last_copy.replace((self.record_event()?, piece.len())))?;
            (filling, filled) = (filled, filling);
        }
        finish(filled, last_copy)
    }

    pub fn download(self, to: &mut [u8], from: GpuSlice<'_>) -> Result<()> {
        assert_eq!(to.len(), from.len);
        // The copy would wait by itself, but that wait could not end if a collective is stuck and the job fails.
        self.synchronize()?;
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: The lengths are equal, and `to` stays borrowed until the stream has written it.
        unsafe { result::memcpy_dtoh_async(to, from.address, self.raw.cu_stream()) }
            .and_then(|()| self.raw.synchronize())
            .or_cannot(format_args!("copy from {}", self.gpu))
    }
}
