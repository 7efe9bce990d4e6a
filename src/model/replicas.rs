//! Checking that replicas still have the same weights.

use super::{Engine, Param};
use crate::comm::Group;
use crate::device::View;
use crate::error::{Error, Ranks, Result, error};

pub(super) fn check(engine: &Engine) -> Result<()> {
    let (sharding, units) = (engine.sharding(), engine.units());
    engine.barrier("(check_replicas)")?;
    // Ranks that hold other slices have seen nothing, so all hear of a difference.
    let earliest = |ranks: &[usize], finding: Option<Error>| -> Result<_> {
        let findings = sharding.mesh.world().meet(ranks, "compare replicas", &finding)?;
        Ok(findings.into_iter().flatten().next())
    };
    let mut finding = None;
    if let Some(replicas) = &sharding.groups.replicate {
        let mut hashes = Vec::new();
        for param in units.params() {
            let mine = param.within(&sharding.held(param.flat).range);
            hashes.push((param, hash(engine.shard(param.flat)?.view().slice(mine)?)?));
        }
        finding = compare(replicas, &hashes)?;
    }
    let finding = earliest(&sharding.mesh.members(), finding)?;
    let Some(group) = units.tensor_group.as_ref().filter(|group| group.size() > 1) else {
        return finding.map_or(Ok(()), Err);
    };
    // This comes first, or a rank that only gathers a stray shard would be blamed for it.
    earliest(group.ranks(), finding)?.map_or(Ok(()), Err)?;

    // Whole parameters are compared, since members that split with no placement cut their shards differently.
    let mut hashes = Vec::new();
    for param in units.params().iter().filter(|param| !param.is_split) {
        hashes.push((param, hash(engine.read_part(param)?.as_slice().into())?));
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

/// The first parameter whose hash is not the same on all members.
fn compare(group: &Group, hashes: &[(&Param, i32)]) -> Result<Option<Error>> {
    let mine = Vec::from_iter(hashes.iter().map(|&(_, hash)| hash));
    let mut all = vec![0; mine.len() * group.size()];
    group.all_gather(&mine, &mut all)?;
    let column = |at| Vec::from_iter(all.iter().copied().skip(at).step_by(mine.len()));
    Ok(hashes.iter().enumerate().find_map(|(at, (param, _))| difference(param, group, &column(at))))
}

/// Blames those that are not in the majority, or in a tie, not with the earliest rank.
fn difference(param: &Param, group: &Group, hashes: &[i32]) -> Option<Error> {
    hashes.iter().find(|&&hash| hash != hashes[0])?;
    let votes = |hash: &&i32| hashes.iter().filter(|other| other == hash).count();
    let usual = hashes.iter().rev().max_by_key(votes)?;
    let ranks = |alike: bool| {
        let members =
            group.ranks().iter().zip(hashes).filter(|(_, hash)| (*hash == usual) == alike);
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
