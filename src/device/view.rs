//! Borrowed flat memory whose type is known at run time.

use std::fmt;
use std::ops::Range;

use super::arena::Allocation;
use super::{AsView, DType, Element, kernels};
use crate::error::{Result, ensure};

/// Elements that are borrowed for reading.
#[derive(Clone, Copy)]
pub struct View<'a> {
    dtype: DType,
    bytes: &'a [u8],
    /// Where peers find these bytes in this process's arena, if they are there.
    offset: Option<u64>,
}

/// Elements that are borrowed for writing.
pub struct ViewMut<'a> {
    dtype: DType,
    memory: MemoryMut<'a>,
}

enum MemoryMut<'a> {
    Plain(&'a mut [u8]),
    /// A range of bytes in a buffer. All of the buffer is borrowed, so that it can be retired.
    Shared(&'a mut Allocation, Range<usize>),
}

impl<'a> View<'a> {
    pub(super) fn shared(allocation: &'a Allocation, dtype: DType, len: usize) -> Self {
        Self {
            dtype,
            bytes: &allocation.bytes()[..len * dtype.size()],
            offset: allocation.offset(),
        }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the elements.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        let range = byte_range(range, self)?;
        let offset = self.offset.map(|offset| offset + range.start as u64);
        Ok(Self { bytes: &self.bytes[range], offset, ..self })
    }

    /// The elements, if they are on the CPU and of type `T`.
    pub fn as_slice<T: Element>(self) -> Result<&'a [T]> {
        expect::<T>(self.dtype)?;
        Ok(bytemuck::cast_slice(self.host_bytes()?))
    }

    /// Copies the elements to the host.
    pub fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        expect::<T>(self.dtype)?;
        let mut values = vec![T::zeroed(); self.len()];
        kernels::copy(values.as_mut_slice().into(), self)?;
        Ok(values)
    }

    pub(crate) fn host_bytes(self) -> Result<&'a [u8]> {
        Ok(self.bytes)
    }

    pub(crate) fn arena_offset(&self) -> Option<u64> {
        self.offset
    }
}

impl<'a> ViewMut<'a> {
    pub(super) fn shared(allocation: &'a mut Allocation, dtype: DType, len: usize) -> Self {
        Self { dtype, memory: MemoryMut::Shared(allocation, 0..len * dtype.size()) }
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
        let (bytes, offset) = match &self.memory {
            MemoryMut::Plain(bytes) => (&**bytes, None),
            MemoryMut::Shared(allocation, range) => {
                let offset = allocation.offset().map(|offset| offset + range.start as u64);
                (&allocation.bytes()[range.clone()], offset)
            }
        };
        View { dtype: self.dtype, bytes, offset }
    }

    /// The same elements, borrowed for a shorter time.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        let memory = match &mut self.memory {
            MemoryMut::Plain(bytes) => MemoryMut::Plain(bytes),
            MemoryMut::Shared(allocation, range) => MemoryMut::Shared(allocation, range.clone()),
        };
        ViewMut { dtype: self.dtype, memory }
    }

    /// Some of the elements.
    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        let part = byte_range(range, self.view())?;
        let memory = match self.memory {
            MemoryMut::Plain(bytes) => MemoryMut::Plain(&mut bytes[part]),
            MemoryMut::Shared(allocation, Range { start, .. }) => {
                MemoryMut::Shared(allocation, start + part.start..start + part.end)
            }
        };
        Ok(Self { memory, ..self })
    }

    /// Replaces the elements with as many of the same type, from the host or from a device.
    pub fn copy_from(&mut self, source: &(impl AsView + ?Sized)) -> Result<()> {
        kernels::copy(self.view_mut(), source.as_view()?)
    }

    /// The elements, if they are on the CPU and of type `T`.
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        expect::<T>(self.dtype)?;
        Ok(bytemuck::cast_slice_mut(self.into_host_bytes()?))
    }

    pub(crate) fn into_host_bytes(self) -> Result<&'a mut [u8]> {
        Ok(match self.memory {
            MemoryMut::Plain(bytes) => bytes,
            MemoryMut::Shared(allocation, range) => &mut allocation.bytes_mut()[range],
        })
    }

    /// Puts the memory out of the reach of peers that were told where it is.
    pub(crate) fn retire(&mut self) {
        if let MemoryMut::Shared(allocation, _) = &mut self.memory {
            allocation.retire();
        }
    }
}

fn expect<T: Element>(found: DType) -> Result<()> {
    ensure!(found == T::DTYPE, "asked for {} elements, but these are {found}", T::DTYPE);
    Ok(())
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
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice(values), offset: None }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ViewMut<'a> {
    fn from(values: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, memory: MemoryMut::Plain(bytemuck::cast_slice_mut(values)) }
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
