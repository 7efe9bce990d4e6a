//! Passing `f32` values between any device and the host, in pieces that stay in the cache.

use super::{DeviceKind, View, ViewMut, on_gpu};
use crate::error::Result;

/// The most elements in a piece.
pub(crate) const PIECE: usize = 1 << 17;

impl View<'_> {
    /// Calls `read` with each piece in turn. `read` must not call this again, since a GPU's staging memory
    /// stays locked.
    pub(crate) fn read_in_pieces(self, read: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        on_gpu!(self, stream => stream.download_in_pieces(self, read));
        self.as_slice()?.chunks(PIECE).try_for_each(read)
    }
}

impl ViewMut<'_> {
    /// Calls `fill` with host memory for each piece in turn, and stores what it writes.
    pub(crate) fn fill_in_pieces(
        mut self,
        mut fill: impl FnMut(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if self.view().device().kind() == DeviceKind::Cpu {
            return self.into_slice()?.chunks_mut(PIECE).try_for_each(fill);
        }
        let (len, mut stage) = (self.len(), vec![0.0; self.len().min(PIECE)]);
        (0..len).step_by(PIECE).try_for_each(|start| {
            let piece = &mut stage[..PIECE.min(len - start)];
            fill(piece)?;
            self.view_mut().slice(start..start + piece.len())?.copy_from(piece)
        })
    }
}
