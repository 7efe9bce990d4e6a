//! The containers that collectives accept.

use ndarray::{ArrayBase, ArrayRef, Data, DataMut, Dimension};

use super::{Buffer, Element, View, ViewMut};
use crate::error::{Error, Result, error};

/// Anything that holds its elements side by side: a [`Buffer`], a slice, a `Vec`, a fixed array, or
/// an `ndarray` array in standard layout.
pub trait AsView {
    /// Borrows the elements.
    fn as_view(&self) -> Result<View<'_>>;
}

/// An [`AsView`] that can be written.
pub trait AsViewMut: AsView {
    /// Borrows the elements for writing.
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>>;
}

macro_rules! containers {
    ($([$($generics:tt)*] $type:ty: |$this:ident| $view:expr, $view_mut:expr;)+) => {$(
        impl<$($generics)*> AsView for $type {
            fn as_view(&self) -> Result<View<'_>> {
                let $this = self;
                Ok($view)
            }
        }

        impl<$($generics)*> AsViewMut for $type {
            fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
                let $this = self;
                Ok($view_mut)
            }
        }
    )+};
}

containers! {
    [] Buffer: |buffer| buffer.view(), buffer.view_mut();
    [] ViewMut<'_>: |view| view.view(), view.view_mut();
    [T: Element] [T]: |values| values.into(), values.into();
    [T: Element] Vec<T>: |values| values.as_slice().into(), values.as_mut_slice().into();
    [T: Element, const N: usize] [T; N]: |values| values.as_slice().into(), values.as_mut_slice().into();
    [T: Element, D: Dimension] ArrayRef<T, D>:
        |array| array.as_slice().ok_or_else(strided)?.into(), array.as_slice_mut().ok_or_else(strided)?.into();
}

impl AsView for View<'_> {
    fn as_view(&self) -> Result<View<'_>> {
        Ok(*self)
    }
}

impl<S: Data<Elem: Element>, D: Dimension> AsView for ArrayBase<S, D> {
    fn as_view(&self) -> Result<View<'_>> {
        (**self).as_view()
    }
}

impl<S: DataMut<Elem: Element>, D: Dimension> AsViewMut for ArrayBase<S, D> {
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        (**self).as_view_mut()
    }
}

/// Taking a transposed array in memory order would pair up the wrong elements between ranks.
fn strided() -> Error {
    error!(Invalid, "the array is transposed or strided; pass `array.as_standard_layout()` instead")
}
