//! Memory that other processes use too, and that is therefore never seen through a reference.
//!
//! The protocol gives each byte one writer at a time, with a step between a write and its reads.
//! Only after a failure can accesses overlap. Even then they are only copies of plain bytes,
//! nothing branches or indexes on them, and the mark that the group has failed makes the call
//! return an error.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr;

use bytemuck::Pod;
use memmap2::MmapRaw;

/// The bytes in a cache line. Data is cut at multiples of this, and so never inside an element.
pub(super) const LINE: usize = 64;

/// Bytes that can be read for `'a`.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be read and written for `'a`. Copies of it may overlap.
#[derive(Clone, Copy)]
pub(super) struct Target<'a>(Source<'a>);

impl<'a> Source<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.end - range.start, ..self }
    }

    /// The value at a byte offset, with zeros for whatever of it lies past the end.
    #[inline(always)]
    pub fn load<T: Pod>(self, offset: usize) -> T {
        let rest = self.part(offset..self.len);
        if rest.len >= size_of::<T>() {
            // SAFETY: the bytes are in bounds and readable, and any bytes make a `Pod`.
            return unsafe { rest.start.cast::<T>().read_unaligned() };
        }
        let mut value = T::zeroed();
        Target::new(&mut bytemuck::bytes_of_mut(&mut value)[..rest.len]).copy_from(rest);
        value
    }
}

impl<'a> Target<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self(Source { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData })
    }

    /// All of a mapping, which must be writable.
    pub fn mapped(mapping: &'a MmapRaw) -> Self {
        Self(Source { start: mapping.as_mut_ptr(), len: mapping.len(), borrow: PhantomData })
    }

    pub fn source(self) -> Source<'a> {
        self.0
    }

    #[inline(always)]
    pub fn part(self, range: Range<usize>) -> Self {
        Self(self.0.part(range))
    }

    pub fn copy_from(self, source: Source<'_>) {
        assert_eq!(self.0.len, source.len);
        if self.0.start == source.start {
            return;
        }
        // SAFETY: both are valid for this many bytes, `self` was made from a mutable pointer, and
        // `copy` allows them to overlap.
        unsafe { ptr::copy(source.start, self.0.start.cast_mut(), source.len) }
    }

    /// Writes a value at a byte offset, leaving out whatever of it lies past the end.
    #[inline(always)]
    pub fn store<T: Pod>(self, offset: usize, value: T) {
        let rest = self.part(offset..self.0.len);
        if rest.0.len >= size_of::<T>() {
            // SAFETY: the bytes are in bounds, and `self` was made from a mutable pointer.
            unsafe { rest.0.start.cast_mut().cast::<T>().write_unaligned(value) }
        } else {
            let spilled = [value];
            rest.copy_from(Source::new(&bytemuck::bytes_of(&spilled)[..rest.0.len]));
        }
    }
}
