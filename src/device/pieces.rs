//! Passing weights between any device and the host, as `f32`, in pieces that stay in the cache.

use half::bf16;

use super::{DType, DeviceKind, View, ViewMut, kernels, on_gpu};
use crate::error::Result;

/// The most elements in a piece.
pub(crate) const PIECE: usize = 1 << 17;

impl View<'_> {
    /// Calls `read` with each piece in turn, widened if it is `bf16`. `read` must not call this again, since a GPU's
    /// staging memory stays locked.
    pub(crate) fn read_in_pieces(self, mut read: impl FnMut(&[f32]) -> Result<()>) -> Result<()> {
        if self.dtype() == DType::BF16 {
            let mut wide = vec![0.0; self.len().min(PIECE)];
            return (0..self.len()).step_by(PIECE).try_for_each(|start| {
                let narrow = self.slice(start..self.len().min(start + PIECE))?.to_vec::<bf16>()?;
                let wide = &mut wide[..narrow.len()];
                kernels::cast(wide.into(), narrow.as_slice().into(), 1.0)?;
                read(wide)
            });
        }
        on_gpu!(self, stream => stream.download_in_pieces(self, read));
        self.as_slice()?.chunks(PIECE).try_for_each(read)
    }
}

impl ViewMut<'_> {
    /// Calls `fill` with host memory for each piece in turn, and stores what it writes, rounded for `bf16`.
    pub(crate) fn fill_in_pieces(
        mut self,
        mut fill: impl FnMut(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if (self.view().device().kind(), self.dtype()) == (DeviceKind::Cpu, DType::F32) {
            return self.into_slice()?.chunks_mut(PIECE).try_for_each(fill);
        }
        let (len, mut stage) = (self.len(), vec![0.0; self.len().min(PIECE)]);
        (0..len).step_by(PIECE).try_for_each(|start| {
            let piece = &mut stage[..PIECE.min(len - start)];
            fill(piece)?;
            let mut place = self.view_mut().slice(start..start + piece.len())?;
            if place.dtype() == DType::F32 {
                return place.copy_from(piece);
            }
            let mut narrow = vec![bf16::ZERO; piece.len()];
            kernels::cast(narrow.as_mut_slice().into(), (&*piece).into(), 1.0)?;
            place.copy_from(&narrow)
        })
    }
}
