//! Checking that replicas still have the same weights.

use super::data_parallel::with_whole_unit;
use super::{DataParallel, Param};
use crate::comm::Group;
use crate::device::View;
use crate::error::{Error, Ranks, Result, error};

pub(super) fn check(model: &(impl DataParallel + ?Sized)) -> Result<()> {
    let (mesh, units) = (model.mesh(), model.units());
    // Ranks that hold other parts have seen nothing, so all hear of a difference.
    let earliest = |ranks: &[usize], finding: Option<Error>| -> Result<_> {
        Ok(mesh.world().meet(ranks, "compare replicas", &finding)?.into_iter().flatten().next())
    };
    let of_my_part = |param| {
        let unit = Param::unit_index(param);
        let mine = param.within(&model.held(unit).range);
        Ok((param, hash(model.master(unit)?.view().slice(mine)?)?))
    };
    let found = model.twins().map(|twins| {
        compare(twins, &units.params().iter().map(of_my_part).collect::<Result<Vec<_>>>()?)
    });
    let finding = earliest(&mesh.members(), found.transpose()?.flatten())?;
    let Some(group) = units.tensor_group.as_ref().filter(|group| group.size() > 1) else {
        return finding.map_or(Ok(()), Err);
    };
    // This comes first, or a rank that only gathers a stray shard would be blamed for it.
    earliest(group.ranks(), finding)?.map_or(Ok(()), Err)?;

    // Members whose split parameters differ in size cut the others in different places.
    let mut hashes = Vec::new();
    for unit in 0..units.units().len() {
        let mut unsplit = units.params_of(unit).filter(|param| !param.is_split).peekable();
        let Some(&first) = unsplit.peek() else { continue };
        with_whole_unit(model, first, |whole| {
            unsplit.try_for_each(|param| {
                hash(whole.slice(param.range.clone())?).map(|hash| hashes.push((param, hash)))
            })
        })?;
    }
    compare(group, &hashes)?.map_or(Ok(()), Err)
}

fn hash(weights: View<'_>) -> Result<i32> {
    let mut crc = crc32fast::Hasher::new();
    weights.read_in_pieces(|piece| {
        crc.update(bytemuck::cast_slice(piece));
        Ok(())
    })?;
    Ok(crc.finalize().cast_signed())
}

/// The first parameter whose hash is not the same on all `twins`.
fn compare(twins: &Group, hashes: &[(&Param, i32)]) -> Result<Option<Error>> {
    let mine = Vec::from_iter(hashes.iter().map(|&(_, hash)| hash));
    let mut all = vec![0; mine.len() * twins.size()];
    twins.all_gather(&mine, &mut all)?;
    let column = |at| Vec::from_iter(all.iter().copied().skip(at).step_by(mine.len()));
    Ok(hashes.iter().enumerate().find_map(|(at, (param, _))| difference(param, twins, &column(at))))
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
