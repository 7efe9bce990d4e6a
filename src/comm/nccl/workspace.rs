//! A group's own memory, for operands that NCCL cannot take as they are.

use super::operation::Operand;
use crate::device::DType;
use crate::device::cuda::{Memory, Stream};
use crate::error::Result;

/// The memory is used and freed on the group's stream alone, so it needs no events. It only grows,
/// so a steady step allocates nothing.
#[derive(Default)]
pub(super) struct Workspace(Option<Memory>);

impl Workspace {
    /// Cuts out an operand of each wanted length and type, with arbitrary contents.
    pub fn carve<const N: usize>(
        &mut self,
        stream: Stream<'_>,
        wanted: [Option<(usize, DType)>; N],
    ) -> Result<[Option<Operand<'_>>; N]> {
        let mut end = 0_usize;
        let ranges = wanted.map(|wanted| {
            let ((len, dtype), start) = (wanted?, end.next_multiple_of(256));
            end = start + len * dtype.size();
            Some((start..end, dtype))
        });
        if ranges.iter().any(Option::is_some)
            && self.0.as_ref().is_none_or(|memory| memory.gpu_slice().len < end)
        {
            self.0 = None;
            self.0 = Some(Memory::zeros(stream, end)?);
        }
        Ok(ranges.map(|range| {
            range
                .zip(self.0.as_ref())
                .map(|((range, dtype), memory)| (memory.gpu_slice().slice(range), dtype))
        }))
    }
}
