//! How a unit's parameters lie in memory.
//!
//! A unit is up to three *flat parameters*, each of them one buffer: the trainable parameters, the frozen
//! ones in `f32`, and the frozen ones in `bf16`. Only the first has a gradient and optimizer state.
//!
//! Each parameter starts at a multiple of [`ALIGNMENT`] elements, so *padding* may follow it. The
//! padding of a gradient is zero when it is reduced. The padding of the weights starts as zeros, and
//! no result depends on it.

use super::Units;
use crate::comm::Group;
use crate::device::DType;
use crate::error::Result;
use crate::model::Param;

/// The most elements in one unit: far above any device's memory, and far below an overflow.
pub(crate) const MAX_UNIT_LEN: usize = 1 << 40;

/// The elements in 16 bytes of `bf16`. NCCL, cuBLAS and our kernels load 16 bytes at a time only
/// from addresses that are a multiple of that.
const ALIGNMENT: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct FlatParam {
    pub unit: usize,
    pub kind: FlatKind,
    /// Indices of its parameters, in the order in which they lie.
    pub params: Vec<usize>,
    /// The elements of all of them, with the padding between them.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FlatKind {
    Trainable,
    FrozenF32,
    FrozenBf16,
}

impl FlatKind {
    pub const ALL: [Self; 3] = [Self::Trainable, Self::FrozenF32, Self::FrozenBf16];

    fn of(param: &Param) -> Self {
        match (param.trainable, param.dtype) {
            (true, _) => Self::Trainable,
            (false, DType::BF16) => Self::FrozenBf16,
            (false, _) => Self::FrozenF32,
        }
    }

    pub fn dtype(self) -> DType {
        if self == Self::FrozenBf16 { DType::BF16 } else { DType::F32 }
    }
}

/// The first index from `end` on at which a parameter, a unit or a shard may start.
pub(crate) fn aligned(end: usize) -> usize {
    end.next_multiple_of(ALIGNMENT)
}

impl Units {
    /// Sorts the parameters of a description with no mistake into flat parameters.
    pub(in crate::model) fn lay_out(&mut self) -> Result<()> {
        let parts = self.tensor_group.as_ref().map_or(1, Group::size);
        self.flats.clear();
        for (index, unit) in self.units.iter_mut().enumerate() {
            let first = self.flats.len();
            for kind in FlatKind::ALL {
                let mut flat = FlatParam { unit: index, kind, params: Vec::new(), len: 0 };
                for &param_index in &unit.params {
                    let param = &mut self.params[param_index];
                    if FlatKind::of(param) != kind {
                        continue;
                    }
                    // Every part gets the room of the first, which is the largest. So all tensor-parallel
                    // ranks have one layout, and cut their shards at the same places.
                    let room = param.placement.part(param.global_shape(), 0, parts)?.len();
                    let start = aligned(flat.len);
                    (param.flat, param.range) = (self.flats.len(), start..start + param.len());
                    flat.len = start + room;
                    flat.params.push(param_index);
                }
                if !flat.params.is_empty() {
                    self.flats.push(flat);
                }
            }
            unit.flats = first..self.flats.len();
        }
        Ok(())
    }
}

/// The end of a tensor that lies from `start` on, if that is within the limit.
pub(super) fn end_of(start: usize, shape: &[usize]) -> Option<usize> {
    let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size))?;
    len.checked_add(start).filter(|&end| end <= MAX_UNIT_LEN)
}
