//! Gradients of which other ranks than the data-parallel ones have a term.
//!
//! Both sums come after the data-parallel reduction, so only a rank's own slices travel.

use std::ops::Range;

use super::{Reducer, Sharding};
use crate::comm::{Call, Group, Kind, ModelTag, ReduceOp};
use crate::device::{DType, Scratch, kernels};
use crate::error::{Result, error};

/// The most elements of a tied unit that travel at once.
const PIECE: usize = 1 << 22;

pub(super) fn sum(sharding: &Sharding, reducer: &mut dyn Reducer, tag: ModelTag) -> Result<()> {
    let units = &sharding.units;
    // This comes first: the order of an all-reduce's terms can differ between stages, and the two
    // copies of a tied unit need equal bits.
    if let Some(group) = units.layer_group() {
        sum_whole_params(sharding, reducer, group, tag)?;
    }
    sharding
        .pipeline_group
        .as_ref()
        .map_or(Ok(()), |group| sum_tied_units(sharding, reducer, group))
}

/// Sums the gradients of the parameters that all tensor-parallel ranks have, in one all-reduce.
fn sum_whole_params(
    sharding: &Sharding,
    reducer: &mut dyn Reducer,
    group: &Group,
    tag: ModelTag,
) -> Result<()> {
    let units = &sharding.units;
    // Each parameter's unit, its elements in that unit's slice, and their place among all.
    let (mut pieces, mut len) = (Vec::<(usize, Range<usize>, Range<usize>)>::new(), 0);
    for unit in (0..units.units().len()).filter(|&unit| units.trains(unit)) {
        if reducer.reduced(unit)?.is_none() {
            continue;
        }
        for param in units.trainable_of(unit).filter(|param| !param.is_split) {
            let own = param.within(&sharding.updated(param.flat).range);
            pieces.push((unit, own.clone(), len..len + own.len()));
            len += own.len();
        }
    }
    let mut packed = Scratch::new(group.device(), DType::F32, len)?;
    for (unit, own, place) in pieces.iter().cloned() {
        let gradient = reducer.reduced(unit)?.expect("it has been seen");
        kernels::copy(packed.view_mut().slice(place)?, gradient.slice(own)?)?;
    }
    let call = Call::in_place(Kind::AllReduce(ReduceOp::Sum), packed.view_mut());
    sharding.waits.count(|| group.run(call.of_unit("(whole parameters)").of_model(tag)))?;
    for (unit, own, place) in pieces {
        let gradient = reducer.reduced_mut(unit)?.expect("it has been seen");
        kernels::copy(gradient.slice(own)?, packed.view().slice(place)?)?;
    }
    Ok(())
}

/// The two holders of each tied unit swap their gradients, and add them.
fn sum_tied_units(sharding: &Sharding, reducer: &mut dyn Reducer, group: &Group) -> Result<()> {
    let units = &sharding.units;
    for unit in (0..units.units().len()).filter(|&unit| units.trains(unit)) {
        let Some(other) = units.other_holder(unit) else { continue };
        let name = sharding.unit_name(unit);
        let mut gradient = reducer.reduced_mut(unit)?.ok_or_else(|| {
            error!(
                Invalid,
                "unit {name:?} is tied between two stages, but this one has run no backward"
            )
        })?;
        let len = gradient.len();
        let mut term = Scratch::new(group.device(), DType::F32, len.min(PIECE))?;
        for start in (0..len).step_by(PIECE) {
            let own = gradient.view_mut().slice(start..len.min(start + PIECE))?;
            let mut term = term.view_mut().slice(0..own.len())?;
            let swap = Kind::Transfer { to: Some(other), from: Some(other) };
            let swap = Call::new(swap, own.view(), term.view_mut()).of_unit(name);
            sharding.waits.count(|| group.run(swap))?;
            kernels::add(own, term.view())?;
        }
    }
    Ok(())
}
