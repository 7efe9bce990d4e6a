//! What backward has done to each gradient so far.

use std::sync::Arc;

use super::{Param, Units, Write};
use crate::error::{Result, ensure};

pub(crate) struct GradientFlags {
    units: Arc<Units>,
    params: Vec<Flags>,
    /// For each unit whose backward is open, how many of its gradients are ready.
    open: Vec<Option<usize>>,
}

#[derive(Clone, Copy, Default)]
struct Flags {
    /// The gradient's memory holds a value, not leftovers.
    written: bool,
    /// The current backward has no more to write to it.
    ready: bool,
    /// This rank has written it since the last step.
    used: bool,
}

impl GradientFlags {
    pub(super) fn new(units: &Arc<Units>) -> Self {
        Self {
            units: Arc::clone(units),
            params: vec![Flags::default(); units.params().len()],
            open: vec![None; units.units().len()],
        }
    }

    /// Whether a backward of the unit has begun, and not all of its gradients are ready.
    pub(super) fn is_open(&self, unit: usize) -> bool {
        self.open[unit].is_some()
    }

    pub(super) fn last_open(&self) -> Option<usize> {
        self.open.iter().rposition(Option::is_some)
    }

    pub(super) fn open(&mut self, unit: usize) {
        if !self.is_open(unit) {
            self.allow_writing(unit);
            self.open[unit] = Some(0);
        }
    }

    /// Lets a unit's gradients be written again, if its backward has ended.
    pub(super) fn allow_writing(&mut self, unit: usize) {
        if !self.is_open(unit) {
            self.units.params_of(unit).for_each(|param| self.params[param.index()].ready = false);
        }
    }

    /// `fault` completes "the gradient of x was ...".
    pub(super) fn expect_not_ready(&self, param: &Param, fault: &str) -> Result<()> {
        ensure!(
            !self.params[param.index()].ready,
            "the gradient of {:?} was {fault}",
            param.name()
        );
        Ok(())
    }

    /// Notes that a gradient is being written, and returns how.
    pub(super) fn write(&mut self, param: &Param) -> Write {
        let flags = &mut self.params[param.index()];
        flags.used = true;
        if std::mem::replace(&mut flags.written, true) { Write::Add } else { Write::Fill }
    }

    /// Returns whether that was the last gradient of its unit, whose backward has then ended.
    pub(super) fn mark_ready(&mut self, param: &Param) -> bool {
        let unit = param.unit_index();
        self.params[param.index()].ready = true;
        let ready = self.open[unit].unwrap_or(0) + 1;
        self.open[unit] = Some(ready).filter(|&ready| ready < self.units.units()[unit].trainable);
        !self.is_open(unit)
    }

    /// Ends the backward of every unit.
    pub(super) fn close_all(&mut self) {
        self.open.fill(None);
        self.params.iter_mut().for_each(|flags| flags.ready = false);
    }

    pub(super) fn is_used(&self, param: &Param) -> bool {
        self.params[param.index()].used
    }

    /// Notes for each parameter whether this rank or its peers in other replicas have written its gradient.
    pub(super) fn set_used(&mut self, used: &[bool]) {
        self.params.iter_mut().zip(used).for_each(|(flags, &used)| flags.used = used);
    }

    /// Whether a gradient's memory holds a value. That memory is leaving, so it counts as leftovers from now on.
    pub fn take_written(&mut self, param: &Param) -> bool {
        std::mem::take(&mut self.params[param.index()].written)
    }

    /// Notes that the memory of all gradients holds values, to which backward must add.
    pub fn set_all_written(&mut self) {
        self.params.iter_mut().for_each(|flags| flags.written = true);
    }

    /// Makes all gradients count as zeros that nobody has used.
    pub fn clear(&mut self) {
        self.open.fill(None);
        self.params.fill(Flags::default());
    }
}
