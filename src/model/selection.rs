//! The parameters that one optimizer updates.

use std::ops::Range;
use std::sync::Arc;

use super::{Param, ParamId, Units};
use crate::error::{Result, ensure};
use crate::hash::stable_hash;

/// By default, all that are trainable.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// By the parameter's index.
    chosen: Option<Arc<[bool]>>,
    /// Tells it from other selections.
    pub digest: u64,
}

/// Selected parameters that lie side by side. An optimizer gets each such stretch as one
/// [`Shard`](super::Shard), so it keeps no state for the parameters in between.
pub(crate) struct Stretch<'a> {
    /// Indices of the parameters.
    pub params: &'a [usize],
    /// Its elements in the unit's trainable flat parameter, with the padding that follows.
    pub range: Range<usize>,
}

impl Selection {
    /// Frozen parameters are left out.
    pub fn of(units: &Units, params: impl IntoIterator<Item = ParamId>) -> Result<Self> {
        let mut chosen = vec![false; units.params().len()];
        for id in params {
            let param = units.param(id)?;
            chosen[param.index()] = param.is_trainable();
        }
        ensure!(chosen.contains(&true), "an optimizer needs at least one trainable parameter");
        let digest = stable_hash(bytemuck::cast_slice(&chosen));
        Ok(Self { chosen: Some(chosen.into()), digest })
    }

    pub fn contains(&self, param: &Param) -> bool {
        let is_chosen = |chosen: &[bool]| chosen.get(param.index()) == Some(&true);
        param.is_trainable() && self.chosen.as_deref().is_none_or(is_chosen)
    }

    pub fn stretches<'a>(
        &'a self,
        units: &'a Units,
        unit: usize,
    ) -> impl Iterator<Item = Stretch<'a>> {
        let all = units.trainable_flat(unit).map_or(&[][..], |flat| &units.flats()[flat].params);
        let is_selected = move |index: usize| self.contains(&units.params()[index]);
        let start_of = move |at: usize| {
            all.get(at).map_or(usize::MAX, |&index| units.params()[index].range.start)
        };
        let mut end = 0;
        all.chunk_by(move |&a, &b| is_selected(a) == is_selected(b)).filter_map(move |params| {
            let start = end;
            end += params.len();
            is_selected(params[0])
                .then(|| Stretch { params, range: start_of(start)..start_of(end) })
        })
    }
}
