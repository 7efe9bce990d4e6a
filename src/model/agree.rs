//! Checking that all ranks are building the same model, and settling what they share from then on.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::{Settings, Units};
use crate::comm::Group;
use crate::error::{Result, ensure, error};
use crate::hash::stable_hash;
use crate::mesh::DeviceMesh;
use crate::net::random_number;
use crate::world::World;

pub(crate) struct Agreement {
    /// Laid out.
    pub units: Arc<Units>,
    /// With the seed of the first rank.
    pub settings: Settings,
    /// The model's number in its collectives, which no other model of any of its ranks has.
    pub number: u32,
    /// A random value that tells this run from any other.
    pub run: u128,
    /// See [`Sharding::all_ranks`](super::Sharding::all_ranks).
    pub all_ranks: Vec<usize>,
    /// Whether parameters are split, and it is known where each part lies.
    pub is_placed: bool,
}

/// What ranks tell each other. The first rank's seed and run count, and the highest number.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Proposal {
    seed: u64,
    run: u128,
    number: u32,
}

/// The dimensions of `mesh` that are left to a strategy: all but those over which the model is split or has stages.
pub(crate) fn data_dims(mesh: &DeviceMesh, units: &Units) -> Result<Vec<usize>> {
    let own = [&units.tensor_group, &units.pipeline_group];
    let is_own =
        |group: &Group| group.size() > 1 && own.iter().any(|own| own.as_ref() == Some(group));
    let groups = mesh.groups()?;
    Ok((0..groups.len()).filter(|&dim| !is_own(&groups[dim])).collect())
}

/// Checks the description of a model, and compares it and the `strategy` between its ranks.
pub(crate) fn agree(
    mesh: &DeviceMesh,
    mut units: Units,
    settings: Settings,
    strategy: &str,
) -> Result<Agreement> {
    units.check()?;
    settings.check()?;
    units.lay_out()?;
    let (world, members) = (mesh.world(), mesh.members());
    let (tensor_group, pipeline_group) =
        (units.tensor_group.as_ref(), units.pipeline_group.as_ref());
    for group in tensor_group.into_iter().chain(pipeline_group) {
        let shared = group.ranks().iter().filter(|&&rank| mesh.layout().contains(rank)).count();
        ensure!(
            shared == 1,
            "parameters are split over {group:?}, so the strategy needs the other dimensions alone, not {mesh:?}"
        );
    }

    if let Some(group) = &units.context_group {
        ensure!(
            group.ranks().iter().all(|&rank| mesh.layout().contains(rank)),
            "the model's tokens are spread over {group:?}, so the strategy must sum its gradients over those ranks; \
             build it on the whole mesh, not on {mesh:?}"
        );
    }

    let number = world.models_built().load(Ordering::Relaxed) + 1;
    let mut proposal = Proposal { number, ..Proposal::default() };
    // Equal proposals travel once, so the other ranks leave out what would not count.
    if mesh.place() == 0 {
        (proposal.seed, proposal.run) = (settings.seed, random_number("the run's identity")?);
    }
    let facts = Vec::from_iter([strategy.to_owned()].into_iter().chain(describe(&units)));
    // Ranks that compare their models differ in one of these, and must agree on the other two.
    let place = Some(format!("place {} in a mesh of shape {:?}", mesh.place(), mesh.shape()));
    let part = tensor_group.map(|group| format!("part {} of split parameters", group.rank()));
    let stage = pipeline_group.map(|group| format!("place {} in a pipeline", group.rank()));
    let with = |more: [&Option<String>; 2]| {
        Vec::from_iter(facts.iter().chain(more.into_iter().flatten()).cloned())
    };
    proposal =
        compare(world, &members, format_args!("on {mesh:?}"), with([&part, &stage]), proposal)?;

    let is_placed = units.params().iter().any(|param| param.is_placed())
        && units.split_without_placement().is_none();
    let mut all_ranks = members.clone();
    if let Some(group) = tensor_group {
        // With no placement, members may each describe their own parts in their own way.
        let facts = if is_placed { with([&place, &stage]) } else { vec![strategy.to_owned()] };
        proposal = compare(world, group.ranks(), "that is split", facts, proposal)?;
        if is_placed {
            all_ranks = world.meet(group.ranks(), "list a model's ranks", &all_ranks)?.concat();
        }
    }
    if let Some(group) = pipeline_group {
        proposal = compare(world, group.ranks(), "in stages", with([&place, &part]), proposal)?;
        all_ranks = world.meet(group.ranks(), "list a pipeline's ranks", &all_ranks)?.concat();
    }
    let Proposal { seed, run, number } = proposal;
    world.models_built().fetch_max(number, Ordering::Relaxed);
    let settings = Settings { seed, ..settings };
    Ok(Agreement { units: Arc::new(units), settings, number, run, all_ranks, is_placed })
}

/// Fails the job unless all `members` have the same `facts`. `which` completes "build a model ...".
fn compare(
    world: &World,
    members: &[usize],
    which: impl fmt::Display,
    facts: Vec<String>,
    mine: Proposal,
) -> Result<Proposal> {
    let digest = stable_hash(facts.join("\n").as_bytes());
    let notes = world.meet(members, format_args!("build a model {which}"), &(digest, mine))?;
    let Some(odd) = notes.iter().position(|note| note.0 != notes[0].0) else {
        let number = notes.iter().map(|(_, proposal)| proposal.number).fold(0, u32::max);
        return Ok(Proposal { number, ..notes[0].1 });
    };

    // Whole descriptions travel only now, and only from two ranks.
    let (first, other) = (members[0], members[odd]);
    let mine = if [first, other].contains(&world.rank()) { facts } else { Vec::new() };
    let all = world.meet(members, "compare models", &mine)?;
    let same = all[0].iter().zip(&all[odd]).take_while(|(a, b)| a == b).count();
    let [ours, theirs] =
        [0, odd].map(|member| all[member].get(same).map_or("nothing more", String::as_str));
    let cause = error!(
        Mismatch,
        "ranks built different models: rank {first} has {ours}, but rank {other} has {theirs}"
    );
    Err(world.fail(cause))
}

fn describe(units: &Units) -> impl Iterator<Item = String> {
    let params = units.params().iter().map(|param| {
        let (name, shape, init) = (param.name(), param.global_shape(), param.init);
        let unit = &units.units()[param.unit_index()].name;
        let frozen = match param.is_trainable() {
            true => String::new(),
            false => format!("frozen {} ", param.dtype()),
        };
        let split = match (param.is_split, param.is_placed()) {
            (false, _) => String::new(),
            (true, false) => ", split".into(),
            (true, true) => format!(", {}", param.placement()),
        };
        format!("{frozen}parameter {name:?} of shape {shape:?} ({init:?}) in unit {unit:?}{split}")
    });
    let on = |holders: &[usize]| match holders {
        [] => String::new(),
        _ => format!(" on pipeline ranks {holders:?}"),
    };
    let buffers = units.buffers().iter().map(move |buffer| {
        let (name, shape, init) = (&buffer.name, &buffer.shape, buffer.init);
        format!("buffer {name:?} of shape {shape:?} ({init:?}){}", on(buffer.holder.as_slice()))
    });
    let holders =
        units.units().iter().map(move |unit| format!("unit {:?}{}", unit.name, on(&unit.holders)));
    let summed = units.layer_group().map(|_| "tensor-parallel layers".to_owned());
    let spread = units.context_group.as_ref().map(|_| "context parallelism".to_owned());
    params.chain(buffers).chain(holders).chain(summed).chain(spread)
}
