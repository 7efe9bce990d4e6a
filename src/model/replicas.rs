//! Checking that replicas still have the same weights.

use super::{Engine, Param};
use crate::comm::Group;
use crate::device::View;
use crate::error::{Error, Ranks, Result, error};

pub(super) fn check(engine: &Engine) -> Result<()> {
    engine.barrier("(check_replicas)")?;
    let mut finding = within_stage(engine)?;
    if let Some(group) = &engine.sharding().pipeline_group {
        finding = finding.or(between_stages(engine, group)?);
        finding = earliest(engine, &engine.sharding().all_ranks, finding)?;
    }
    finding.map_or(Ok(()), Err)
}

/// Ranks that hold other slices have seen nothing, so all hear of a difference.
fn earliest(engine: &Engine, ranks: &[usize], finding: Option<Error>) -> Result<Option<Error>> {
    let findings = engine.sharding().mesh.world().meet(ranks, "compare replicas", &finding)?;
    Ok(findings.into_iter().flatten().next())
}

fn within_stage(engine: &Engine) -> Result<Option<Error>> {
    let (sharding, units) = (engine.sharding(), engine.units());
    let mut finding = None;
    if let Some(replicas) = &sharding.groups.replicate {
        let hashes = units.params().iter().map(|param| Ok((param, hash_held(engine, param)?)));
        finding = compare(replicas, &hashes.collect::<Result<Vec<_>>>()?)?;
    }
    let finding = earliest(engine, &sharding.mesh.members(), finding)?;
    let Some(group) = units.tensor_group.as_ref().filter(|group| group.size() > 1) else {
        return Ok(finding);
    };
    // This comes first, or a rank that only gathers a stray shard would be blamed for it.
    if let finding @ Some(_) = earliest(engine, group.ranks(), finding)? {
        return Ok(finding);
    }

    // Whole parameters are compared, since members that split with no placement cut their shards differently.
    let mut hashes = Vec::new();
    for param in
        units.params().iter().filter(|param| !param.is_split && units.holds(param.unit_index()))
    {
        hashes.push((param, hash(engine.read_part(param)?.as_slice().into())?));
    }
    compare(group, &hashes)
}

/// The first parameter of a tied unit that differs between its two holders.
fn between_stages(engine: &Engine, group: &Group) -> Result<Option<Error>> {
    let (units, mut finding) = (engine.units(), None);
    for param in units.params() {
        let Some(other) = units.other_holder(param.unit_index()) else { continue };
        let (mine, mut theirs) = ([hash_held(engine, param)?], [0]);
        group.send_recv(&mine, &mut theirs, other, other)?;
        if mine != theirs {
            let (name, [me, other]) =
                (param.name(), [group.rank(), other].map(|at| group.ranks()[at]));
            finding.get_or_insert_with(|| {
                error!(
                    Mismatch,
                    "tied weights differ: parameter {name:?} on rank {me} is not as on rank {other}"
                )
            });
        }
    }
    Ok(finding)
}

fn hash_held(engine: &Engine, param: &Param) -> Result<i32> {
    let mine = param.within(&engine.sharding().held(param.flat).range);
    hash(engine.shard(param.flat)?.view().slice(mine)?)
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
