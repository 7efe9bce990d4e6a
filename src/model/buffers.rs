//! A model's values that are not trained, such as running statistics. Every rank has them whole.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use super::{BufferId, Units};
use crate::comm::{Call, Group, Kind};
use crate::device::{AsView, AsViewMut, Buffer, DType, Device, View, ViewMut};
use crate::error::{Error, Result, error};

/// All of them in one buffer, so that one broadcast serves.
pub(crate) struct Buffers {
    units: Arc<Units>,
    all: Arc<Mutex<Buffer>>,
}

/// One of a model's buffers, to read and write. Only one can be out at a time.
pub struct LentBuffer {
    all: ArcMutexGuard<RawMutex, Buffer>,
    range: Range<usize>,
}

impl Buffers {
    pub fn new(device: &Device, units: &Arc<Units>, seed: u64) -> Result<Self> {
        let mut all = Buffer::zeros(
            device,
            DType::F32,
            units.buffers().last().map_or(0, |last| last.range.end),
        )?;
        for buffer in units.buffers() {
            buffer.init.fill(all.view_mut().slice(buffer.range.clone())?, seed, &buffer.name, 0)?;
        }
        Ok(Self { units: Arc::clone(units), all: Arc::new(Mutex::new(all)) })
    }

    pub fn lend(&self, id: BufferId) -> Result<LentBuffer> {
        let range = self.units.buffer(id)?.range.clone();
        Ok(LentBuffer { all: self.all.try_lock_arc().ok_or_else(still_lent)?, range })
    }

    pub fn lend_all(&self) -> Result<LentBuffer> {
        let all = self.all.try_lock_arc().ok_or_else(still_lent)?;
        Ok(LentBuffer { range: 0..all.len(), all })
    }

    pub fn expect_none_lent(&self) -> Result<()> {
        self.all.try_lock().map(drop).ok_or_else(still_lent)
    }

    /// Gives all ranks the values of the one that is first in each of `groups`.
    pub fn broadcast<'a>(&self, groups: impl IntoIterator<Item = &'a Group>) -> Result<()> {
        let mut all = self.all.try_lock().ok_or_else(still_lent)?;
        for group in groups.into_iter().filter(|_| !self.units.buffers().is_empty()) {
            group.run(
                Call::in_place(Kind::Broadcast { root: 0 }, all.view_mut()).of_unit("buffers"),
            )?;
        }
        Ok(())
    }
}

fn still_lent() -> Error {
    error!(Invalid, "one of the model's buffers is still lent; drop it first")
}

impl LentBuffer {
    /// The elements, row-major, on the mesh's device.
    pub fn view(&self) -> View<'_> {
        self.all.view().slice(self.range.clone()).expect("the buffer has every range")
    }

    /// The elements, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.all.view_mut().slice(self.range.clone()).expect("the buffer has every range")
    }
}

impl AsView for LentBuffer {
    fn as_view(&self) -> Result<View<'_>> {
        Ok(self.view())
    }
}

impl AsViewMut for LentBuffer {
    fn as_view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.view_mut())
    }
}

impl fmt::Debug for LentBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LentBuffer({})", self.view())
    }
}
