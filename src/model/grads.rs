//! Gradients, on loan. Backward writes straight into the buffer that is then reduced.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ndarray::{ArrayViewMut, Dimension};
use parking_lot::{ArcMutexGuard, RawMutex};

use super::{DataParallel, GradientMemory, Param, ParamId, UnitId};
use crate::device::{Buffer, ViewMut, kernels};
use crate::error::{Result, ensure};

/// What the writer of a gradient must do with the memory that it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "a caller must handle both")]
pub enum Write {
    /// Set every element. The memory holds leftovers.
    Fill,
    /// Add to what is there: an earlier use of a tied weight, or an earlier microbatch.
    Add,
}

/// The memory of one parameter's gradient. Only one of a unit's, or under DDP of a bucket's, can be
/// out at a time.
pub struct Gradient {
    buffer: ArcMutexGuard<RawMutex, Buffer>,
    range: Range<usize>,
    write: Write,
    /// The model's flag for a gradient that is left half written.
    spoiled: Arc<AtomicBool>,
}

impl Gradient {
    pub(super) fn new(
        (buffer, range): GradientMemory,
        write: Write,
        spoiled: Arc<AtomicBool>,
    ) -> Self {
        Self { buffer, range, write, spoiled }
    }

    /// The elements, and how to write them. A writer that can fill saves a pass of zeroing.
    pub fn overwrite(&mut self) -> Result<(ViewMut<'_>, Write)> {
        let write = std::mem::replace(&mut self.write, Write::Add);
        Ok((self.buffer.view_mut().slice(self.range.clone())?, write))
    }

    /// The elements, to be added to. They are zeros at first.
    pub fn add_to(&mut self) -> Result<ViewMut<'_>> {
        let (mut view, write) = self.overwrite()?;
        if write == Write::Fill {
            kernels::zero(view.view_mut())?;
        }
        Ok(view)
    }
}

impl Drop for Gradient {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.spoiled.store(true, Ordering::Relaxed);
        }
        // Taken but never looked at: leftovers must not pass for a gradient.
        let _ = self.add_to();
    }
}

impl fmt::Debug for Gradient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gradient({} elements, {:?})", self.range.len(), self.write)
    }
}

/// The gradients of the units that [`backward`](DataParallel::backward) has entered.
///
/// A gradient that is not taken counts as zeros, and one that no rank takes is left alone by the
/// optimizer. [`DataParallel`] has an example.
pub struct Grads<'a> {
    model: &'a dyn DataParallel,
    entered: &'a [UnitId],
    current: Option<Gradient>,
    any_taken: bool,
}

impl<'a> Grads<'a> {
    pub(super) fn new(model: &'a dyn DataParallel, entered: &'a [UnitId]) -> Self {
        Self { model, entered, current: None, any_taken: false }
    }

    /// Whether a parameter has a gradient, which a frozen one does not.
    pub fn wants(&self, param: ParamId) -> Result<bool> {
        Ok(self.model.units().param(param)?.is_trainable())
    }

    /// A parameter's description, which has the shape of its gradient.
    pub fn param(&self, param: ParamId) -> Result<&Param> {
        self.model.units().param(param)
    }

    /// See [`Gradient::overwrite`].
    pub fn overwrite(&mut self, param: ParamId) -> Result<(ViewMut<'_>, Write)> {
        self.take(param)?.overwrite()
    }

    /// See [`Gradient::add_to`].
    pub fn add_to(&mut self, param: ParamId) -> Result<ViewMut<'_>> {
        self.take(param)?.add_to()
    }

    /// A gradient on the CPU as an `ndarray` view of its parameter's shape, to be added to.
    pub fn add_to_array<D: Dimension>(
        &mut self,
        param: ParamId,
    ) -> Result<ArrayViewMut<'_, f32, D>> {
        let described = self.model.units().param(param)?;
        let array = ArrayViewMut::from_shape(described.shape(), self.add_to(param)?.into_slice()?);
        array.and_then(ArrayViewMut::into_dimensionality).map_err(|_| described.wrong_axes())
    }

    pub(super) fn any_taken(&self) -> bool {
        self.any_taken
    }

    fn take(&mut self, param: ParamId) -> Result<&mut Gradient> {
        let units = self.model.units();
        let described = units.param(param)?;
        ensure!(
            self.entered.contains(&described.unit()),
            "parameter {:?} is in unit {:?}, which this backward did not enter",
            described.name(),
            units.units()[described.unit_index()].name
        );
        self.current = None;
        let gradient = self.current.insert(self.model.gradient(param)?);
        self.any_taken = true;
        Ok(gradient)
    }
}

impl fmt::Debug for Grads<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grads").field("entered", &self.entered).finish_non_exhaustive()
    }
}
