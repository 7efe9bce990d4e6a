//! A tensor of the result, and its bytes as a checkpoint stores them.

use std::rc::Rc;

use super::tensor::Tensor;
use crate::device::DType;
use crate::error::{Result, error};

const PIECE: usize = 1 << 20;

/// The `source` as it is, or some of its rows.
pub(super) struct Selection {
    pub source: Rc<Tensor>,
    pub shape: Vec<usize>,
    /// A row is a run of the last dimension.
    pub rows: Option<Vec<usize>>,
}

impl Selection {
    pub fn whole(source: Rc<Tensor>) -> Self {
        Self { shape: source.shape.clone(), source, rows: None }
    }

    pub fn dtype(&self) -> DType {
        self.source.element.imported_as()
    }

    pub fn bytes(&self) -> usize {
        self.dtype().size() * self.shape.iter().product::<usize>()
    }

    /// Gives all its bytes to `take`, a piece at a time, and returns their checksum.
    pub fn read(&self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<u32> {
        let (whole, element) = (self.source.read()?, self.source.element);
        let (mut crc, mut converted) = (crc32fast::Hasher::new(), Vec::new());
        let mut give = |piece: &[u8]| {
            if !element.is_kept() {
                converted.clear();
                for bytes in piece.chunks_exact(element.size()) {
                    let value = element.to_f32(bytes).map_err(|value| {
                        let key = &self.source.key;
                        error!(
                            BadFile,
                            "{key:?} holds {value:e}, which f32 cannot keep; see --leave-out"
                        )
                    })?;
                    converted.extend(value.to_le_bytes());
                }
            }
            let piece = if element.is_kept() { piece } else { &converted };
            crc.update(piece);
            take(piece)
        };
        match &self.rows {
            None => whole.chunks(PIECE).try_for_each(&mut give)?,
            Some(rows) => {
                let len = self.shape[1] * element.size();
                rows.iter()
                    .flat_map(|row| whole[row * len..][..len].chunks(PIECE))
                    .try_for_each(&mut give)?;
            }
        }
        Ok(crc.finalize())
    }
}
