//! Copying to, from and within a GPU.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use cudarc::driver::{CudaEvent, result};

use super::{Attempt, Lane, Span};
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
    /// The end of the last copy from it.
    read: Option<CudaEvent>,
}

/// Pinned memory for two pieces of a long download, so that the GPU fills one while the host reads the other.
#[derive(Default)]
pub(super) struct Downloads(Option<&'static mut [u8]>);

/// Zeroed host memory that the GPU reaches directly, and that is never freed. Pinning waits for the GPU.
pub(super) fn pin(size: usize) -> Result<&'static mut [u8]> {
    // SAFETY: The memory is of this size, is zeroed before it is borrowed, and is never freed.
    unsafe {
        let start = result::malloc_host(size, 0).attempt("pin memory for copies")?.cast::<u8>();
        start.write_bytes(0, size);
        Ok(std::slice::from_raw_parts_mut(start, size))
    }
}

/// Copies between views of one size, of which at least one is on a GPU.
pub(in crate::device) fn copy(to: ViewMut<'_>, from: View<'_>, lane: Lane<'_>) -> Result<()> {
    let Some(target) = to.view().span() else {
        let source = lane.span(from)?;
        return on_behalf_of(lane, [source], || lane.download(to.into_host_bytes()?, source));
    };
    if from.span().is_none() {
        return on_behalf_of(lane, [target], || lane.upload(target, from.host_bytes()?));
    }
    let source = lane.span(from)?;
    on_behalf_of(lane, [target, source], || lane.copy(target, source))
}

/// Does `work` on `lane`, as if on the streams of those operands that have their own.
fn on_behalf_of<const N: usize>(
    lane: Lane<'_>,
    operands: [Span<'_>; N],
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let guests = || operands.into_iter().filter_map(Span::guest);
    guests().try_for_each(|guest| lane.follow(guest))?;
    let result = work();
    guests().try_for_each(|guest| guest.follow(lane)).and(result)
}

impl Lane<'_> {
    pub fn zero(self, data: Span<'_>) -> Result<()> {
        if data.len == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        // SAFETY: A span is allocated memory, which is freed in stream order.
        unsafe { result::memset_d8_async(data.address, 0, data.len, self.stream.cu_stream()) }
            .attempt(format_args!("zero memory on {}", self.gpu))
    }

    fn copy(self, to: Span<'_>, from: Span<'_>) -> Result<()> {
        assert_eq!(to.len, from.len);
        if to.len == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        // SAFETY: Both spans are allocated memory of this length, which is freed in stream order.
        unsafe {
            result::memcpy_dtod_async(to.address, from.address, to.len, self.stream.cu_stream())
        }
        .attempt(format_args!("copy within {}", self.gpu))
    }

    /// Returns without waiting for the GPU, unless 64 uploads or 16 MiB are already on their way.
    pub fn upload(self, to: Span<'_>, from: &[u8]) -> Result<()> {
        assert_eq!(to.len, from.len());
        self.gpu.bind()?;
        let slots = &mut self.gpu.uploads.lock().0;
        for (address, piece) in (to.address..).step_by(SLOT_BYTES).zip(from.chunks(SLOT_BYTES)) {
            let mut slot = self.idle_slot(slots)?;
            let staged = &mut slot.bytes[..piece.len()];
            staged.copy_from_slice(piece);
            // SAFETY: The piece fits its part of the span. The slot is never freed, and is not written
            // again before `read`; on an error it is never used again.
            unsafe { result::memcpy_htod_async(address, staged, self.stream.cu_stream()) }
                .attempt(format_args!("copy to {}", self.gpu))?;
            slot.read = Some(self.mark()?);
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
        slots[0].read.iter().try_for_each(|read| self.block_on(read))?;
        Ok(slots.pop_front().expect("there are slots"))
    }

    /// Lends `f32` values to `read`, a piece at a time. On the main lane alone, whose order keeps a copy
    /// that an error left behind from landing on a later piece.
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
            self.block_on(&end)?;
            read(bytemuck::cast_slice(&piece[..len]))
        };
        let mut last_copy = None;
        for start in (0..len).step_by(PIECE_BYTES) {
            let piece = &mut filling[..PIECE_BYTES.min(len - start)];
            // SAFETY: The piece fits what is left of `from`. It is never freed, and is not read before
            // the event that follows.
            unsafe {
                result::memcpy_dtoh_async(piece, address + start as u64, self.stream.cu_stream())
            }
            .attempt(format_args!("copy from {}", self.gpu))?;
            finish(filled, last_copy.replace((self.mark()?, piece.len())))?;
            (filling, filled) = (filled, filling);
        }
        finish(filled, last_copy)
    }

    pub fn download(self, to: &mut [u8], from: Span<'_>) -> Result<()> {
        assert_eq!(to.len(), from.len);
        // The copy itself would wait too, but behind a stuck collective it could not give up.
        self.synchronize()?;
        if to.is_empty() {
            return Ok(());
        }
        // SAFETY: The lengths are equal, and `to` stays borrowed until the stream has written it.
        unsafe { result::memcpy_dtoh_async(to, from.address, self.stream.cu_stream()) }
            .and_then(|()| self.stream.synchronize())
            .attempt(format_args!("copy from {}", self.gpu))
    }
}
