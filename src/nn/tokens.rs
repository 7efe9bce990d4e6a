//! Indices whose range is known on the host, so that no kernel has to check them.

use std::fmt;

use crate::device::{DType, Device, Scratch, View, kernels};
use crate::error::{Result, ensure, error};

/// Token ids or class labels on a device.
pub struct Tokens {
    ids: Scratch,
    largest: Option<u32>,
    on_host: Vec<u32>,
}

impl Tokens {
    /// A copy of `ids`.
    pub fn new(
        device: &Device,
        ids: impl IntoIterator<Item: TryInto<u32> + Copy + fmt::Display>,
    ) -> Result<Self> {
        let values = ids
            .into_iter()
            .map(|id| id.try_into().map_err(|_| error!(Invalid, "there is no token {id}")));
        let values = values.collect::<Result<Vec<u32>>>()?;
        let mut ids = Scratch::new(device, DType::I32, values.len())?;
        kernels::copy(ids.view_mut(), bytemuck::cast_slice::<_, i32>(&values).into())?;
        Ok(Self { ids, largest: values.iter().copied().max(), on_host: values })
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

    #[cfg(feature = "cuda")]
    pub(super) fn view(&self) -> View<'_> {
        self.ids.view()
    }

    pub(super) fn on_host(&self) -> &[u32] {
        &self.on_host
    }

    /// The ids, or an error unless all are below `count`. They are typed as `i32`, and kernels read them as
    /// unsigned.
    pub(super) fn below(&self, count: usize, what: &str) -> Result<View<'_>> {
        if let Some(largest) = self.largest {
            ensure!((largest as usize) < count, "there is no token {largest} among {count} {what}");
        }
        Ok(self.ids.view())
    }
}

impl fmt::Debug for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokens({} on {})", self.len(), self.device())
    }
}
