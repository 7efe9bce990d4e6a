//! A replica's weights, and their copies in the type that is lent.

use std::sync::Arc;

use crate::device::{Buffer, DType, Device, ViewMut, kernels};
use crate::error::Result;
use crate::model::Units;

pub(super) struct Weights {
    units: Arc<Units>,
    each: Vec<Unit>,
}

struct Unit {
    master: Arc<Buffer>,
    narrow: Option<Arc<Buffer>>,
    /// Whether the master has changed since `narrow` was cast from it.
    stale: bool,
}

impl Weights {
    pub fn new(device: &Device, units: &Arc<Units>, lent_as: DType, seed: u64) -> Result<Self> {
        let unit = |index: usize| {
            let len = units.units()[index].len;
            let narrow =
                (lent_as != DType::F32).then(|| Buffer::zeros(device, lent_as, len).map(Arc::new));
            let master = Arc::new(units.initial(device, index, 0..len, seed)?);
            Ok(Unit { master, narrow: narrow.transpose()?, stale: true })
        };
        Ok(Self {
            units: Arc::clone(units),
            each: (0..units.units().len()).map(unit).collect::<Result<_>>()?,
        })
    }

    pub fn lend(&mut self, unit: usize) -> Result<Arc<Buffer>> {
        let Unit { master, narrow: Some(narrow), stale } = &mut self.each[unit] else {
            return Ok(self.master(unit));
        };
        if *stale {
            let copy = Arc::get_mut(narrow).ok_or_else(|| self.units.lent(unit))?;
            kernels::cast(copy.view_mut(), master.view(), 1.0)?;
            *stale = false;
        }
        Ok(Arc::clone(narrow))
    }

    pub fn master(&self, unit: usize) -> Arc<Buffer> {
        Arc::clone(&self.each[unit].master)
    }

    pub fn master_mut(&mut self, unit: usize) -> Result<ViewMut<'_>> {
        let Unit { master, stale, .. } = &mut self.each[unit];
        *stale = true;
        Arc::get_mut(master).map(Buffer::view_mut).ok_or_else(|| self.units.lent(unit))
    }

    pub fn expect_none_lent(&self) -> Result<()> {
        let is_lent = |unit: &Unit| {
            unit.narrow.iter().chain([&unit.master]).any(|buffer| Arc::strong_count(buffer) > 1)
        };
        self.each.iter().position(is_lent).map_or(Ok(()), |unit| Err(self.units.lent(unit)))
    }
}
