//! Indices whose range is known on the host, so that no kernel has to check them.

use std::fmt;

use crate::device::{DType, Device, Scratch, View, kernels};
use crate::error::{Result, ensure};

/// Token ids or class labels on a device.
pub struct Tokens {
    ids: Scratch,
    largest: Option<u32>,
}

impl Tokens {
    /// A copy of `ids`.
    pub fn new(device: &Device, ids: impl IntoIterator<Item: Into<u32>>) -> Result<Self> {
        let values: Vec<u32> = ids.into_iter().map(Into::into).collect();
        let mut ids = Scratch::new(device, DType::I32, values.len())?;
        kernels::copy(ids.view_mut(), bytemuck::cast_slice::<_, i32>(&values).into())?;
        Ok(Self { ids, largest: values.into_iter().max() })
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are no ids.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub(super) fn device(&self) -> &Device {
        self.ids.device()
    }

    /// The ids, which kernels read as unsigned, if all are below `count`.
    pub(super) fn below(&self, count: usize) -> Result<View<'_>> {
        if let Some(largest) = self.largest {
            ensure!((largest as usize) < count, "there is no token {largest} among {count}");
        }
        Ok(self.ids.view())
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokens({} on {})", self.len(), self.device())
    }
}
