//! Stored tensors that must be read whole, because the model wants their elements in another order or type.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use half::{bf16, f16};
use ndarray::{ArrayD, Axis, Slice, concatenate};
use safetensors::Dtype;

use super::catalog::Stored;
use super::files::{self, attempt, bad};
use crate::device::DType;
use crate::error::{Result, ensure, error};

/// How a tensor is made of stored ones.
pub(super) enum Rearranged {
    Transposed(Stored),
    Part {
        of: Stored,
        axis: usize,
        range: Range<usize>,
    },
    Joined {
        parts: Vec<Stored>,
        axis: usize,
    },
    /// Integers, or truth values.
    Counts(Stored),
}

impl Stored {
    pub fn transposed(self, name: &str) -> Result<Self> {
        let &[rows, columns] = &self.shape[..] else {
            return Err(error!(
                Invalid,
                "cannot transpose {name:?}, which has the shape {:?}", self.shape
            ));
        };
        Ok(Self::made_by(Rearranged::Transposed(self), vec![columns, rows]))
    }

    /// Cuts it along an `axis` into parts of these lengths.
    pub fn split(self, name: &str, axis: usize, lens: &[usize]) -> Result<Vec<Self>> {
        ensure!(
            self.shape.get(axis) == Some(&lens.iter().sum()),
            "cannot split {name:?}, which has the shape {:?}, into parts of {lens:?} along axis {axis}",
            self.shape
        );
        let mut end = 0;
        let part = |&len: &usize| {
            let mut shape = self.shape.clone();
            (shape[axis], end) = (len, end + len);
            Self::made_by(Rearranged::Part { of: self.clone(), axis, range: end - len..end }, shape)
        };
        Ok(lens.iter().map(part).collect())
    }

    /// `name` is that of the result.
    pub fn join(parts: Vec<Self>, name: &str, axis: usize) -> Result<Self> {
        let shapes = Vec::from_iter(parts.iter().map(|part| part.shape.clone()));
        let across = |shape: &Vec<usize>| {
            (axis < shape.len()).then(|| [&shape[..axis], &shape[axis + 1..]].concat())
        };
        let first = shapes.first().and_then(across);
        ensure!(
            first.is_some() && shapes.iter().all(|shape| across(shape) == first),
            "cannot join tensors of the shapes {shapes:?} along axis {axis}, to make {name:?}"
        );
        let mut shape = shapes[0].clone();
        shape[axis] = shapes.iter().map(|shape| shape[axis]).sum();
        Ok(Self::made_by(Rearranged::Joined { parts, axis }, shape))
    }

    /// As `f32` values, if it has integers. Fails if one of them would be rounded.
    pub fn widen_counts(&mut self, name: &str) -> Result<()> {
        /// `f32` has every integer up to this one.
        const EXACT: u64 = 1 << f32::MANTISSA_DIGITS;

        let Some(counts) = self.counts()? else { return Ok(()) };
        if let Some(count) = counts.iter().find(|count| count.unsigned_abs() > EXACT) {
            let fault = format!(
                "has {count} in tensor {name:?}, and a buffer holds integers up to {EXACT}"
            );
            return Err(bad(&self.path, fault));
        }
        *self = Self::made_by(Rearranged::Counts(self.clone()), self.shape.clone());
        Ok(())
    }

    /// All values, in the order of its shape.
    pub fn values(&self) -> Result<ArrayD<f32>> {
        let shaped =
            |values| ArrayD::from_shape_vec(&*self.shape, values).expect("the header fits");
        let array = match self.rearranged.as_deref() {
            None => match self.dtype.expect("the catalog fits") {
                DType::BF16 => shaped(self.elements(bf16::to_f32)?),
                DType::F16 => shaped(self.elements(f16::to_f32)?),
                _ => shaped(self.elements(|value: f32| value)?),
            },
            Some(Rearranged::Counts(of)) => {
                shaped(of.counts()?.into_iter().flatten().map(|count| count as f32).collect())
            }
            Some(Rearranged::Transposed(of)) => of.values()?.reversed_axes(),
            Some(Rearranged::Part { of, axis, range }) => {
                of.values()?.slice_axis(Axis(*axis), Slice::from(range.clone())).to_owned()
            }
            Some(Rearranged::Joined { parts, axis }) => {
                let parts = parts.iter().map(Self::values).collect::<Result<Vec<_>>>()?;
                let views = Vec::from_iter(parts.iter().map(|part| part.view()));
                concatenate(Axis(*axis), &views).expect("the shapes fit")
            }
        };
        Ok(if array.is_standard_layout() { array } else { array.as_standard_layout().into_owned() })
    }

    fn made_by(how: Rearranged, shape: Vec<usize>) -> Self {
        let (first, is_counts) = (&how.sources()[0], matches!(how, Rearranged::Counts(_)));
        // A type that cannot be loaded stays, so that it is named later.
        let mistyped =
            how.sources().iter().find_map(|source| source.dtype.err().filter(|_| !is_counts));
        Self {
            path: Arc::clone(&first.path),
            offset: first.offset,
            dtype: mistyped.map_or(Ok(DType::F32), Err),
            shape,
            crc: None,
            rearranged: Some(Arc::new(how)),
        }
    }

    fn counts(&self) -> Result<Option<Vec<i64>>> {
        let counts = match self.dtype.err().filter(|_| self.rearranged.is_none()) {
            Some(Dtype::I64) => self.elements(|count: i64| count),
            Some(Dtype::I32) => self.elements::<i32, _>(Into::into),
            Some(Dtype::I16) => self.elements::<i16, _>(Into::into),
            Some(Dtype::I8) => self.elements::<i8, _>(Into::into),
            Some(Dtype::U8 | Dtype::BOOL) => self.elements::<u8, _>(Into::into),
            _ => return Ok(None),
        };
        counts.map(Some)
    }

    fn elements<T: bytemuck::Pod, U>(&self, convert: impl Fn(T) -> U) -> Result<Vec<U>> {
        let (file, mut elements) =
            (files::open(&self.path)?.0, vec![T::zeroed(); self.shape.iter().product()]);
        attempt(
            "read",
            &self.path,
            file.read_exact_at(bytemuck::cast_slice_mut(&mut elements), self.offset),
        )?;
        Ok(elements.into_iter().map(convert).collect())
    }
}

impl Rearranged {
    pub fn sources(&self) -> &[Stored] {
        match self {
            Self::Transposed(of) | Self::Part { of, .. } | Self::Counts(of) => {
                std::slice::from_ref(of)
            }
            Self::Joined { parts, .. } => parts,
        }
    }
}
