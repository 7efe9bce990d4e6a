//! Checking that replicas still have the same weights.

use super::{DataParallel, Param};
use crate::comm::Group;
use crate::error::{Error, Ranks, Result, error};

pub(super) fn check(model: &(impl DataParallel + ?Sized)) -> Result<()> {
    let (mesh, units) = (model.mesh(), model.units());
    let of_my_part = |param: &Param| {
        let (unit, mut crc) = (param.unit_index(), crc32fast::Hasher::new());
        let (weights, mine) = (model.master(unit)?, param.within(&model.held(unit).range));
        weights.view().slice(mine)?.read_in_pieces(|piece| {
            crc.update(bytemuck::cast_slice(piece));
            Ok(())
        })?;
        Ok(crc.finalize())
    };
    // Ranks that hold other parts have seen nothing, so all hear of a difference.
    let earliest = |ranks: &[usize], finding: Option<Error>| -> Result<_> {
        Ok(mesh.world().meet(ranks, "compare replicas", &finding)?.into_iter().flatten().next())
    };
    let found = model.twins().map(|twins| compare(twins, units.params().iter(), of_my_part));
    let mut finding = earliest(&mesh.members(), found.transpose()?.flatten())?;

    if let Some(group) = &units.tensor_group {
        // Members whose split parameters differ in size cut the others in different places.
        let of_all = |param: &Param| {
            Ok(crc32fast::hash(bytemuck::cast_slice(&Vec::from_iter(model.read(param.id())?))))
        };
        let found = compare(group, units.params().iter().filter(|param| !param.is_split), of_all)?;
        finding = earliest(group.ranks(), finding.or(found))?;
    }
    finding.map_or(Ok(()), Err)
}

/// The first parameter whose `hash` is not the same on all `twins`.
fn compare<'a>(
    twins: &Group,
    params: impl Iterator<Item = &'a Param> + Clone,
    hash: impl Fn(&Param) -> Result<u32>,
) -> Result<Option<Error>> {
    let mine = params.clone().map(|param| hash(param).map(u32::cast_signed));
    let mine = mine.collect::<Result<Vec<_>>>()?;
    let mut all = vec![0; mine.len() * twins.size()];
    twins.all_gather(&mine, &mut all)?;
    let column = |at| Vec::from_iter(all.iter().copied().skip(at).step_by(mine.len()));
    Ok(params.enumerate().find_map(|(at, param)| difference(param, twins, &column(at))))
}

/// Blames those that are not in the majority, or in a tie, not with the earliest rank.
fn difference(param: &Param, twins: &Group, hashes: &[i32]) -> Option<Error> {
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
