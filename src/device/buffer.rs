//! Flat typed memory that the library owns.

use std::fmt;

use ndarray::{ArrayView1, ArrayViewMut1};

use super::arena::{Allocation, Arena};
use super::{AsView, Backend, DType, Device, Element, View, ViewMut};
use crate::error::{ErrorKind, Result, error};

/// Flat typed memory on a device.
///
/// Collectives are fastest on buffers: on the CPU, peers read and write them in place, while slices
/// and arrays pass through a staging area. On a GPU, those are copied there and back.
/// Making a buffer is slow on both, so make few and keep them.
///
/// ```
/// use devicemesh::{Buffer, Device};
///
/// let mut buffer = Buffer::from_slice(&Device::CPU, &[1.0f32, 2.0, 3.0])?;
/// buffer.as_slice_mut::<f32>()?[0] = 5.0;
/// assert_eq!(buffer.as_array::<f32>()?.sum(), 10.0);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub struct Buffer {
    device: Device,
    dtype: DType,
    len: usize,
    storage: Storage,
}

pub(super) enum Storage {
    Host(Allocation),
    #[cfg(feature = "cuda")]
    Gpu(super::cuda::Memory),
}

impl Storage {
    fn zeros(device: &Device, bytes: usize) -> Result<Self> {
        Ok(match device.0 {
            Backend::Cpu => Self::Host(Arena::get()?.allocate(bytes)?),
            #[cfg(feature = "cuda")]
            Backend::Cuda(gpu) => Self::Gpu(super::cuda::Memory::zeros(gpu.main_stream(), bytes)?),
        })
    }
}

impl Buffer {
    /// A buffer of `len` zeros.
    pub fn zeros(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        let bytes = (len.checked_mul(dtype.size())).ok_or_else(|| {
            error!(OutOfMemory, "cannot allocate {len} x {dtype}: the size overflows")
        })?;
        let storage = match Storage::zeros(device, bytes) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory && device.clear_scratch() => {
                Storage::zeros(device, bytes)?
            }
            result => result?,
        };
        Ok(Self { device: device.clone(), dtype, len, storage })
    }

    /// A buffer that holds a copy of `values`.
    pub fn from_slice<T: Element>(device: &Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(device, T::DTYPE, values.len())?;
        buffer.copy_from(values)?;
        Ok(buffer)
    }

    /// Where the memory is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Borrows the whole buffer.
    pub fn view(&self) -> View<'_> {
        View::of(&self.storage, self.dtype, 0..self.len * self.dtype.size())
    }

    /// Borrows the whole buffer for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::of(&mut self.storage, self.dtype, self.len)
    }

    /// Replaces the elements with as many of the same type, from the host or from a device.
    pub fn copy_from(&mut self, source: &(impl AsView + ?Sized)) -> Result<()> {
        self.view_mut().copy_from(source)
    }

    /// Copies the elements to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// The elements of a CPU buffer.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().as_slice()
    }

    /// The elements of a CPU buffer, for writing.
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut().into_slice()
    }

    /// A CPU buffer as an `ndarray` view.
    pub fn as_array<T: Element>(&self) -> Result<ArrayView1<'_, T>> {
        self.as_slice().map(ArrayView1::from)
    }

    /// A CPU buffer as a mutable `ndarray` view.
    pub fn as_array_mut<T: Element>(&mut self) -> Result<ArrayViewMut1<'_, T>> {
        self.as_slice_mut().map(ArrayViewMut1::from)
    }

    /// The bytes that were allocated.
    pub(super) fn capacity(&self) -> usize {
        match &self.storage {
            Storage::Host(allocation) => allocation.bytes().len(),
            #[cfg(feature = "cuda")]
            Storage::Gpu(memory) => memory.gpu_slice().len,
        }
    }

    /// The same memory as `len` elements of `dtype`, which must fit.
    pub(super) fn reshaped(self, dtype: DType, len: usize) -> Self {
        assert!(len * dtype.size() <= self.capacity());
        Self { dtype, len, ..self }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} x {} on {})", self.len, self.dtype, self.device)
    }
}
