//! Borrowed flat memory whose type is known at run time.

use std::fmt;
use std::ops::Range;

use super::buffer::Storage;
#[cfg(feature = "cuda")]
use super::cuda::{GpuSlice, Memory};
use super::{AsView, DType, Device, Element, kernels};
use crate::error::{Result, ensure};

/// Elements that are borrowed for reading.
///
/// ```
/// use devicemesh::{DType, device::View};
///
/// let view = View::from([1, 2, 3_i64].as_slice()).slice(1..3)?;
/// assert_eq!((view.dtype(), view.to_vec::<i64>()?), (DType::I64, vec![2, 3]));
/// assert!(view.as_slice::<f32>().is_err());
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a> {
    dtype: DType,
    location: Location<'a>,
}

#[derive(Clone, Copy)]
enum Location<'a> {
    /// The bytes, and their offset in this process's arena if they lie there. Peers find them by that offset.
    Host(&'a [u8], Option<u64>),
    #[cfg(feature = "cuda")]
    Gpu(GpuSlice<'a>),
}

/// Elements that are borrowed for writing.
pub struct ViewMut<'a> {
    dtype: DType,
    location: LocationMut<'a>,
}

enum LocationMut<'a> {
    Plain(&'a mut [u8]),
    /// A range of bytes in a buffer. The whole buffer is borrowed, since [`ViewMut::retire`] moves all of it.
    Buffer(&'a mut Storage, Range<usize>),
    /// A user's slice, which is borrowed exclusively.
    #[cfg(feature = "cuda")]
    User(GpuSlice<'a>),
}

impl<'a> View<'a> {
    pub(super) fn of(storage: &'a Storage, dtype: DType, bytes: Range<usize>) -> Self {
        let whole = match storage {
            Storage::Host(allocation) => Location::Host(allocation.bytes(), allocation.offset()),
            #[cfg(feature = "cuda")]
            Storage::Gpu(memory) => Location::Gpu(memory.gpu_slice()),
        };
        Self { dtype, location: whole.slice(bytes) }
    }

    /// The same bytes as elements of `dtype`, which they must be aligned for.
    pub(super) fn retyped(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        match self.location {
            Location::Host(..) => Device::CPU,
            #[cfg(feature = "cuda")]
            Location::Gpu(slice) => Device(super::Backend::Cuda(slice.gpu)),
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        let bytes = match self.location {
            Location::Host(bytes, _) => bytes.len(),
            #[cfg(feature = "cuda")]
            Location::Gpu(slice) => slice.len,
        };
        bytes / self.dtype.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the elements.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        Ok(Self { location: self.location.slice(byte_range(range, self)?), ..self })
    }

    /// The elements, if they are on the CPU and of type `T`.
    pub fn as_slice<T: Element>(self) -> Result<&'a [T]> {
        self.expect::<T>()?;
        Ok(bytemuck::cast_slice(self.host_bytes()?))
    }

    /// Copies the elements to the host.
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        self.expect::<T>()?;
        let mut values = vec![T::zeroed(); self.len()];
        kernels::copy(values.as_mut_slice().into(), self)?;
        Ok(values)
    }

    pub(crate) fn expect<T: Element>(self) -> Result<()> {
        ensure!(
            self.dtype == T::DTYPE,
            "asked for {} elements, but these are {}",
            T::DTYPE,
            self.dtype
        );
        Ok(())
    }

    pub(crate) fn host_bytes(self) -> Result<&'a [u8]> {
        match self.location {
            Location::Host(bytes, _) => Ok(bytes),
            #[cfg(feature = "cuda")]
            Location::Gpu(_) => Err(self.not_on_host()),
        }
    }

    pub(crate) fn arena_offset(&self) -> Option<u64> {
        match self.location {
            Location::Host(_, offset) => offset,
            #[cfg(feature = "cuda")]
            Location::Gpu(_) => None,
        }
    }
}

#[cfg(feature = "cuda")]
impl<'a> View<'a> {
    pub(super) fn on_gpu(slice: GpuSlice<'a>, dtype: DType) -> Self {
        Self { dtype, location: Location::Gpu(slice) }
    }

    pub(crate) fn gpu_slice(self) -> Option<GpuSlice<'a>> {
        match self.location {
            Location::Host(..) => None,
            Location::Gpu(slice) => Some(slice),
        }
    }

    fn not_on_host(self) -> crate::Error {
        let device = self.device();
        crate::error::error!(
            Invalid,
            "{self} are on {device}, but they are needed on the cpu; copy them with `to_vec`"
        )
    }
}

impl Location<'_> {
    fn slice(self, part: Range<usize>) -> Self {
        match self {
            Self::Host(bytes, offset) => {
                Self::Host(&bytes[part.clone()], offset.map(|at| at + part.start as u64))
            }
            #[cfg(feature = "cuda")]
            Self::Gpu(slice) => Self::Gpu(slice.slice(part)),
        }
    }
}

impl<'a> ViewMut<'a> {
    pub(super) fn of(storage: &'a mut Storage, dtype: DType, len: usize) -> Self {
        Self { dtype, location: LocationMut::Buffer(storage, 0..len * dtype.size()) }
    }

    /// The bytes must be whole elements, and be aligned for them.
    pub(crate) fn of_bytes(bytes: &'a mut [u8], dtype: DType) -> Self {
        Self { dtype, location: LocationMut::Plain(bytes) }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view().len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same elements, for reading.
    pub fn view(&self) -> View<'_> {
        let dtype = self.dtype;
        match &self.location {
            LocationMut::Plain(bytes) => View { dtype, location: Location::Host(bytes, None) },
            LocationMut::Buffer(storage, range) => View::of(storage, dtype, range.clone()),
            #[cfg(feature = "cuda")]
            LocationMut::User(slice) => View::on_gpu(*slice, dtype),
        }
    }

    /// The same elements, borrowed for a shorter time.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let location = match &mut self.location {
            LocationMut::Plain(bytes) => LocationMut::Plain(bytes),
            LocationMut::Buffer(storage, range) => LocationMut::Buffer(storage, range.clone()),
            #[cfg(feature = "cuda")]
            LocationMut::User(slice) => LocationMut::User(*slice),
        };
        ViewMut { dtype: self.dtype, location }
    }

    /// Some of the elements.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        let part = byte_range(range, self.view())?;
        let location = match self.location {
            LocationMut::Plain(bytes) => LocationMut::Plain(&mut bytes[part]),
            LocationMut::Buffer(storage, Range { start, .. }) => {
                LocationMut::Buffer(storage, start + part.start..start + part.end)
            }
            #[cfg(feature = "cuda")]
            LocationMut::User(slice) => LocationMut::User(slice.slice(part)),
        };
        Ok(Self { location, ..self })
    }

    /// Replaces the elements with as many of the same type, from the host or from a device.
    pub fn copy_from(&mut self, source: &(impl AsView + ?Sized)) -> Result<()> {
        kernels::copy(self.view_mut(), source.as_view()?)
    }

    /// The elements, if they are on the CPU and of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        self.view().expect::<T>()?;
        Ok(bytemuck::cast_slice_mut(self.into_host_bytes()?))
    }

    pub(crate) fn into_host_bytes(self) -> Result<&'a mut [u8]> {
        match self.location {
            LocationMut::Plain(bytes) => Ok(bytes),
            LocationMut::Buffer(Storage::Host(allocation), range) => {
                Ok(&mut allocation.bytes_mut()[range])
            }
            #[cfg(feature = "cuda")]
            location => Err(ViewMut { location, dtype: self.dtype }.view().not_on_host()),
        }
    }

    /// Moves a CPU buffer to private pages, so that a peer which writes late cannot reach it.
    pub(crate) fn retire(&mut self) {
        if let LocationMut::Buffer(Storage::Host(allocation), _) = &mut self.location {
            allocation.retire();
        }
    }
}

#[cfg(feature = "cuda")]
impl<'a> ViewMut<'a> {
    pub(super) fn of_user(slice: GpuSlice<'a>, dtype: DType) -> Self {
        Self { dtype, location: LocationMut::User(slice) }
    }

    pub(super) fn into_gpu_memory(self) -> Option<(&'a mut Memory, Range<usize>)> {
        match self.location {
            LocationMut::Buffer(Storage::Gpu(memory), range) => Some((memory, range)),
            _ => None,
        }
    }
}

fn byte_range(range: Range<usize>, of: View<'_>) -> Result<Range<usize>> {
    ensure!(
        range.start <= range.end && range.end <= of.len(),
        "elements {range:?} are not within {of}"
    );
    Ok(range.start * of.dtype.size()..range.end * of.dtype.size())
}

impl<'a, T: Element> From<&'a [T]> for View<'a> {
    fn from(values: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, location: Location::Host(bytemuck::cast_slice(values), None) }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, location: LocationMut::Plain(bytemuck::cast_slice_mut(values)) }
    }
}

impl fmt::Display for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {}", self.len(), self.dtype)
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({self})")
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ViewMut({})", self.view())
    }
}
