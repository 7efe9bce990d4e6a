//! What the step's statistics can show to be wrong with the gradients.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{NORM, Norm, SAMPLES, StepStats, WRITER, WRITERS};
use crate::error::{Error, Result, ensure, error};
use crate::model::{Param, Units};

impl StepStats {
    /// Fails if gradients or samples are missing, so that neither a clip nor a step makes sense.
    pub fn expect_complete(&self) -> Result<()> {
        let is_starved = |param: &&Param| {
            param.is_trainable() && param.if_unused.is_some() && !self.was_used(param)
        };
        let starved = Vec::from_iter(self.sharding.units.params().iter().filter(is_starved));
        if let Some(likely) = starved.first().and_then(|param| param.if_unused) {
            let names = Vec::from_iter(starved.iter().take(8).map(|param| param.name()));
            return Err(error!(
                Invalid,
                "{} trainable weights got no gradient on any rank, among them {names:?}: {likely}. Freezing them would hide that, and not cure it; weights that a step really does not use can be allowed to be unused",
                starved.len()
            ));
        }
        ensure!(
            !self.divides_by_count() || self.values[SAMPLES] > 0.0,
            "no rank has counted a sample since the last step or zero_grad; to skip this step, call zero_grad"
        );
        Ok(())
    }

    /// Fails if the norm is not finite. If only the device knows the norm, its kernels skip such an update.
    /// The flag that is then returned is set once [`check_last_update`](Self::check_last_update) finds that out.
    pub fn expect_finite(&mut self) -> Result<Option<Arc<AtomicBool>>> {
        if self.norm == Norm::Skipped {
            return Ok(None);
        }
        if self.host_is_behind {
            if self.unchecked.is_none() {
                self.readback.start(self.buffer.view())?;
            }
            return Ok(Some(Arc::clone(self.unchecked.get_or_insert_default())));
        }
        let (what, advice) = ("the step is refused", "call zero_grad to skip it");
        not_finite(&self.sharding.units, &self.values, what, advice).map_or(Ok(None), Err)
    }

    /// The error for the last update, if the device has skipped it. It waits for that update alone.
    pub fn check_last_update(&mut self) -> Result<Option<Error>> {
        let Some(was_skipped) = self.unchecked.take() else { return Ok(None) };
        let values = &mut self.values_read_back;
        self.sharding.waits.count(|| self.readback.finish(values))?;
        let (what, advice) = ("the last step was skipped", "training can go on");
        let error = not_finite(&self.sharding.units, values, what, advice);
        was_skipped.store(error.is_some(), Ordering::Relaxed);
        Ok(error)
    }
}

fn not_finite(units: &Units, values: &[f64], what: &str, advice: &str) -> Option<Error> {
    if values[NORM].is_finite() {
        return None;
    }
    let (writers, marks) = values[WRITERS..].split_at(units.params().len());
    let marked = Vec::from_iter(units.params().iter().filter(|param| marks[param.index()] > 0.0));
    // Backward reaches the last one first, so that is the nearest to the cause.
    let Some(param) = marked.last() else {
        return Some(error!(Invalid, "{what}, because the gradient norm is not finite; {advice}"));
    };
    let (name, writers) = (param.name(), writers[param.index()]);
    let writer = (WRITER..2.0 * WRITER).contains(&writers).then_some((writers - WRITER) as usize);
    let by = writer.map(|rank| format!(", which rank {rank} alone wrote,")).unwrap_or_default();
    let others = match marked.len() - 1 {
        0 => String::new(),
        more => format!(", and nor are {more} more"),
    };
    let error = error!(
        Invalid,
        "{what}, because the gradient of {name:?}{by} is not finite{others}. No weight has changed; {advice}"
    );
    Some(writer.map_or(error.clone(), |rank| error.blaming(rank)))
}
