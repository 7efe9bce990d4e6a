//! Checking that replicas still have the same weights.

use super::{DataParallel, Param};
use crate::comm::Group;
use crate::error::{Ranks, Result, error};

pub(super) fn check(model: &(impl DataParallel + ?Sized)) -> Result<()> {
    let (mesh, params) = (model.mesh(), model.units().params());
    let Some(twins) = model.twins() else { return Ok(()) };
    let hash = |param: &Param| {
        let (unit, mut crc) = (param.unit_index(), crc32fast::Hasher::new());
        let (weights, mine) = (model.master(unit)?, param.within(&model.held(unit).range));
        weights.view().slice(mine)?.read_in_pieces(|piece| {
            crc.update(bytemuck::cast_slice(piece));
            Ok(())
        })?;
        Ok(crc.finalize().cast_signed())
    };
    let mine = params.iter().map(hash).collect::<Result<Vec<_>>>()?;
    let mut all = vec![0; mine.len() * twins.size()];
    twins.all_gather(&mine, &mut all)?;

    let of =
        |param: &Param| Vec::from_iter(all.iter().copied().skip(param.index()).step_by(mine.len()));
    let finding = params.iter().find_map(|param| difference(param, twins, &of(param)));
    // Ranks that hold other shards have seen nothing.
    let findings = mesh.world().meet(&mesh.members(), "compare replicas", &finding)?;
    findings.into_iter().flatten().next().map_or(Ok(()), Err)
}

/// Blames those that are not in the majority, or in a tie, not with the earliest rank.
fn difference(param: &Param, twins: &Group, hashes: &[i32]) -> Option<crate::Error> {
    hashes.iter().find(|&&hash| hash != hashes[0])?;
    let votes = |hash: &&i32| hashes.iter().filter(|other| other == hash).count();
    let usual = hashes.iter().rev().max_by_key(votes)?;
    let ranks = |alike: bool| {
        let members =
            twins.ranks().iter().zip(hashes).filter(|(_, hash)| (*hash == usual) == alike);
        Vec::from_iter(members.map(|(&rank, _)| rank))
    };
    let (odd, rest) = (ranks(false), ranks(true));
    let (name, first) = (param.name(), odd[0]);
    let (odd, rest) = (Ranks(&odd), Ranks(&rest));
    Some(
        error!(Mismatch, "replicas differ: parameter {name:?} on {odd} is not as on {rest}")
            .blaming(first),
    )
}
