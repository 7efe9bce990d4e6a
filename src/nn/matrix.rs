//! The one tensor type of these layers, for activations, their gradients and optimizers' own matrices.

use std::fmt;
use std::ops::Range;

use ndarray::Array2;

use super::convert::{Converted, convert, expect_float};
use super::{Factor, multiply};
use crate::device::{AsView, AsViewMut, DType, Device, Scratch, View, ViewMut, kernels};
use crate::error::{Result, ensure, error};
use crate::model::Write;

/// Row-major values on a device: `f32`, unless [made bf16](Self::into_dtype). Its memory is pooled, so a steady step
/// allocates none.
pub struct Matrix {
    shape: [usize; 2],
    values: Scratch,
}

impl Matrix {
    /// A copy of `values`, as `[rows, columns]`.
    pub fn from_slice(device: &Device, shape: [usize; 2], values: &[f32]) -> Result<Self> {
        let found = values.len();
        ensure!(size(shape)? == found, "{found} values do not make a matrix of shape {shape:?}");
        let mut matrix = Self::blank(device, DType::F32, shape)?;
        kernels::copy(matrix.view_mut(), values.into())?;
        Ok(matrix)
    }

    /// A matrix of zeros, as `[rows, columns]`.
    pub fn zeros(device: &Device, shape: [usize; 2]) -> Result<Self> {
        let mut matrix = Self::blank(device, DType::F32, shape)?;
        kernels::zero(matrix.view_mut())?;
        Ok(matrix)
    }

    /// The matrix product `left * right`, summed in `f32`, with the type of `left`. Each side is a `&Matrix` or
    /// the [transpose](Self::t) of one, and both must be on one device.
    ///
    /// ```
    /// use devicemesh::{Device, nn::Matrix};
    ///
    /// let x = Matrix::from_slice(&Device::CPU, [1, 2], &[3.0, 4.0])?;
    /// let outer = Matrix::product(x.t(), &x)?;
    /// assert_eq!(outer.to_array()?, ndarray::array![[9.0, 12.0], [12.0, 16.0]]);
    /// assert_eq!(outer.norm()?, 25.0);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn product<'a>(left: impl Into<Factor<'a>>, right: impl Into<Factor<'a>>) -> Result<Self> {
        let (left, right) = (left.into(), right.into());
        let mut product =
            Self::blank(&left.values.device(), left.values.dtype(), left.product_shape(right)?)?;
        multiply((product.view_mut(), Write::Fill), left, right)?;
        Ok(product)
    }

    /// A copy on the same device.
    pub fn try_clone(&self) -> Result<Self> {
        let mut copy = self.blank_like()?;
        kernels::copy(copy.view_mut(), self.view())?;
        Ok(copy)
    }

    /// A matrix with arbitrary values, for a kernel to fill.
    pub(crate) fn blank(device: &Device, dtype: DType, shape: [usize; 2]) -> Result<Self> {
        expect_float(dtype)?;
        Ok(Self { shape, values: Scratch::new(device, dtype, size(shape)?)? })
    }

    pub(super) fn blank_like(&self) -> Result<Self> {
        Self::blank(self.device(), self.dtype(), self.shape)
    }

    /// The same values as `F32` or `BF16`. Layers compute in the type of their input, and sum in `f32`.
    pub fn into_dtype(self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() { Ok(self) } else { self.to_dtype(dtype) }
    }

    /// A copy in `f32`, unless it is of that type.
    pub(super) fn widened(&self) -> Result<Option<Self>> {
        (self.dtype() != DType::F32).then(|| self.to_dtype(DType::F32)).transpose()
    }

    /// A copy as `F32` or `BF16`.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        let mut copy = Self::blank(self.device(), dtype, self.shape)?;
        convert(copy.view_mut(), self.view()).map(|()| copy)
    }

    /// A copy of some rows.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let values = self.view().slice(self.elements_of(rows.clone())?)?;
        let mut copy = Self::blank(self.device(), self.dtype(), [rows.len(), self.shape[1]])?;
        kernels::copy(copy.view_mut(), values).map(|()| copy)
    }

    /// The rows of this matrix, and then those of another.
    pub fn stack(&self, below: &Self) -> Result<Self> {
        let ([upper, columns], [lower, _]) = (self.shape, below.shape);
        below.expect([lower, columns], "the lower of two stacked matrices")?;
        let rows = upper.saturating_add(lower);
        let mut both = Self::blank(self.device(), self.dtype(), [rows, columns])?;
        kernels::copy(both.rows_mut(0..upper)?, self.view())?;
        kernels::copy(both.rows_mut(upper..rows)?, below.view()).map(|()| both)
    }

    pub(super) fn rows_mut(&mut self, rows: Range<usize>) -> Result<ViewMut<'_>> {
        let elements = self.elements_of(rows)?;
        self.view_mut().slice(elements)
    }

    fn elements_of(&self, rows: Range<usize>) -> Result<Range<usize>> {
        ensure!(
            rows.start <= rows.end && rows.end <= self.shape[0],
            "{self:?} has no rows {rows:?}"
        );
        Ok(rows.start * self.shape[1]..rows.end * self.shape[1])
    }

    /// Copies the values to the host, as `f32`.
    pub fn to_array(&self) -> Result<Array2<f32>> {
        let wide = Converted::new(self.view(), DType::F32)?;
        let array = Array2::from_shape_vec(self.shape, wide.view().to_vec()?);
        array.map_err(|cause| error!(Invalid, "cannot make an array of {self:?}: {cause}"))
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The type of the values.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }

    /// Where the values are.
    pub fn device(&self) -> &Device {
        self.values.device()
    }

    /// The same values in another shape.
    pub fn reshape(self, shape: [usize; 2]) -> Result<Self> {
        ensure!(size(shape)? == self.values.len(), "cannot reshape {self:?} to {shape:?}");
        Ok(Self { shape, ..self })
    }

    /// The transpose, as one side of a [product](Self::product). Nothing is copied.
    pub fn t(&self) -> Factor<'_> {
        Factor::from(self).transposed()
    }

    /// The Frobenius norm, summed in `f64`. On a GPU, the host waits for it.
    pub fn norm(&self) -> Result<f64> {
        let mut squares = Scratch::new(self.device(), DType::F64, 1)?;
        kernels::zero(squares.view_mut())?;
        kernels::add_squares(squares.view_mut(), Converted::new(self.view(), DType::F32)?.view())?;
        Ok(squares.to_vec::<f64>()?[0].sqrt())
    }

    /// Adds the [product](Self::product) `left * right` to this matrix, without storing the product.
    pub fn add_product<'a>(
        &mut self,
        left: impl Into<Factor<'a>>,
        right: impl Into<Factor<'a>>,
    ) -> Result<()> {
        let (left, right) = (left.into(), right.into());
        let fits = left.product_shape(right)? == self.shape
            && left.values.device() == *self.device()
            && [DType::F32, left.values.dtype()].contains(&self.dtype());
        ensure!(fits, "cannot add the product of {left:?} and {right:?} to {self:?}");
        multiply((self.view_mut(), Write::Add), left, right)
    }

    /// Adds a matrix of the same shape and type, as a residual connection does.
    pub fn add(&mut self, term: &Self) -> Result<()> {
        term.expect_like(self, "the term of a sum")?;
        kernels::add(self.view_mut(), term.view())
    }

    /// Multiplies every value, as for the loss of one of several microbatches.
    pub fn scale(&mut self, factor: f32) -> Result<()> {
        kernels::scale(self.view_mut(), factor)
    }

    pub(crate) fn view(&self) -> View<'_> {
        self.values.view()
    }

    pub(crate) fn view_mut(&mut self) -> ViewMut<'_> {
        self.values.view_mut()
    }

    pub(super) fn expect(&self, shape: [usize; 2], role: impl fmt::Display) -> Result<()> {
        ensure!(self.shape == shape, "{role} must have shape {shape:?}, not {:?}", self.shape);
        Ok(())
    }

    pub(super) fn expect_like(&self, other: &Self, role: &str) -> Result<()> {
        self.expect(other.shape, role)?;
        self.expect_dtype(other.dtype(), role)
    }

    pub(super) fn expect_dtype(&self, dtype: DType, role: &str) -> Result<()> {
        ensure!(self.dtype() == dtype, "{role} must be of {dtype}, not of {}", self.dtype());
        Ok(())
    }
}

fn size(shape: [usize; 2]) -> Result<usize> {
    let size = shape[0].checked_mul(shape[1]);
    size.ok_or_else(|| error!(Invalid, "the size of a matrix of shape {shape:?} overflows"))
}

impl AsView for Matrix {
    fn as_view(&self) -> Result<View<'_>> {
        Ok(self.view())
    }
}

impl AsViewMut for Matrix {
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.view_mut())
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Matrix({:?} on {})", self.shape, self.device())
    }
}
