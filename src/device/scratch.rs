//! Short-lived buffers, such as activations, from a pool that the device keeps.

use std::ops::{Deref, DerefMut};

use super::{Buffer, DType, Device};
use crate::error::Result;

/// A buffer with arbitrary contents, which goes back to its device's pool when it is dropped.
pub(crate) struct Scratch(Option<Buffer>);

impl Scratch {
    pub fn new(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        Ok(Self(Some(device.scratch().lock().take(dtype, len)?)))
    }
}

impl Deref for Scratch {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        self.0.as_ref().expect("only `drop` takes the buffer")
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut Buffer {
        self.0.as_mut().expect("only `drop` takes the buffer")
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(buffer) = self.0.take() {
            buffer.device().scratch().lock().give_back(buffer);
        }
    }
}
