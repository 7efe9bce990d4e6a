//! A copy of some tensors on its way to other replicas: a message, and then their values as `f32`.
//!
//! It is cut into chunks, so that sending begins while the rest is copied. Chunks that have been sent are filled again,
//! since faults on new memory take longer than the copy does.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use serde::Serialize;

use crate::device::View;
use crate::error::{Error, Result};
use crate::net::frame;

/// A huge page.
const CHUNK: usize = 2 << 20;

/// Its chunks, as they are filled.
pub(super) type Parcel = Receiver<Arc<Chunk>>;

/// The memory of chunks that have been sent.
pub(super) type Spares = Arc<Mutex<Vec<MmapMut>>>;

pub(super) struct Chunk {
    /// `Some` until it is dropped.
    memory: Option<MmapMut>,
    len: usize,
    spares: Spares,
}

/// Fills one parcel for each of several replicas, with the same chunks.
pub(super) struct Packer {
    parcels: Vec<Sender<Arc<Chunk>>>,
    open: Option<Chunk>,
    spares: Spares,
}

impl Chunk {
    pub fn bytes(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], |memory| &memory[..self.len])
    }

    fn new(spares: &Spares) -> io::Result<Self> {
        let spare = spares.lock().pop();
        let new = || MmapMut::map_anon(CHUNK).inspect(|memory| _ = memory.advise(Advice::HugePage));
        Ok(Self { memory: Some(spare.map_or_else(new, Ok)?), len: 0, spares: Arc::clone(spares) })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.spares.lock().extend(self.memory.take());
    }
}

impl Packer {
    pub fn new(spares: &Spares) -> Self {
        Self { parcels: Vec::new(), open: None, spares: Arc::clone(spares) }
    }

    pub fn add_parcel(&mut self) -> Parcel {
        let (chunks, parcel) = mpsc::channel();
        self.parcels.push(chunks);
        parcel
    }

    /// `lend` passes each tensor to the closure that it is given.
    pub fn pack(
        mut self,
        message: &impl Serialize,
        lend: impl FnOnce(&mut dyn FnMut(View<'_>) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let failed = |cause| Error::system("copy this rank's state for another replica", cause);
        frame::send(&mut self, message).map_err(failed)?;
        lend(&mut |tensor| {
            tensor
                .read_in_pieces(|piece| self.write_all(bytemuck::cast_slice(piece)).map_err(failed))
        })?;
        self.flush().map_err(failed)
    }
}

impl Write for Packer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut chunk = self.open.take().map_or_else(|| Chunk::new(&self.spares), Ok)?;
        let taken = chunk
            .memory
            .as_mut()
            .map_or(Ok(0), |memory| (&mut memory[chunk.len..]).write(bytes))?;
        chunk.len += taken;
        if self.open.insert(chunk).len == CHUNK {
            self.flush()?;
        }
        Ok(taken)
    }

    /// A replica that has gone takes no more, which is no failure here.
    fn flush(&mut self) -> io::Result<()> {
        if let Some(chunk) = self.open.take().map(Arc::new) {
            self.parcels.retain(|parcel| parcel.send(Arc::clone(&chunk)).is_ok());
        }
        Ok(())
    }
}
