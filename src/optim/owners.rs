//! Which rank gets each whole matrix, and which ranks have its pieces.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::comm::Group;
use crate::error::Result;
use crate::mesh::TensorPart;
use crate::model::{Param, ParamId, Sharding, within};

pub(super) struct Owners {
    /// The ranks among which a replica's weights are updated, one tensor-parallel part after the other.
    /// With `None`, this rank updates all of them.
    pub group: Option<Group>,
    /// In each round, a rank owns at most one matrix.
    pub rounds: Vec<Vec<OwnedMatrix>>,
}

pub(super) struct OwnedMatrix {
    pub param: ParamId,
    /// A place in the group.
    pub owner: usize,
}

/// A member that updates some elements of a matrix.
pub(super) struct Holder {
    pub member: usize,
    pub part: TensorPart,
    /// Within that part.
    pub elements: Range<usize>,
    /// Whether the owner needs them from this member. Every tensor-parallel rank has a matrix that is not split.
    pub sends: bool,
}

impl Owners {
    /// All ranks of the model call it.
    pub fn new(sharding: &Sharding, matrices: &[&Param]) -> Result<Self> {
        let group = match (sharding.optimizer_group(), &sharding.tensor_group) {
            (Some(slices), Some(parts)) => {
                let (world, mine) = (slices.world(), slices.ranks().to_vec());
                let ranks = world.meet(parts.ranks(), "share whole matrices", &mine)?.concat();
                Some(Group::new(world, slices.device().kind(), ranks)?)
            }
            (slices, parts) => slices.or(parts.as_ref()).cloned(),
        };
        let costs = Vec::from_iter(matrices.iter().map(|param| cost(param.global_shape())));
        let mut rounds = Vec::<Vec<_>>::new();
        for (index, owner, round) in balance(&costs, group.as_ref().map_or(1, Group::size)) {
            rounds.resize_with(rounds.len().max(round + 1), Vec::new);
            rounds[round].push(OwnedMatrix { param: matrices[index].id(), owner });
        }
        Ok(Self { group, rounds })
    }

    /// This rank's place in the group.
    pub fn me(&self) -> usize {
        self.group.as_ref().map_or(0, Group::rank)
    }
}

impl Holder {
    /// Where each run of its elements lies among those elements, and in the whole matrix.
    pub fn runs(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let runs = self.part.runs(self.elements.clone());
        runs.map(|run| (within(&run.local, &self.elements), run.global))
    }
}

/// The members that have elements of a matrix, in the group's order.
pub(super) fn holders(sharding: &Sharding, param: &Param, owner: usize) -> Result<Vec<Holder>> {
    let parts = sharding.tensor_group.as_ref().map_or(1, Group::size);
    let slices = sharding.optimizer_group().map_or(1, Group::size);
    let (slice_len, mut holders) = (sharding.updated(param.flat).range.len().max(1), Vec::new());
    for index in 0..parts {
        let part = param.placement().part(param.global_shape(), index, parts)?;
        let range = param.range.start..param.range.start + part.len();
        for slice in range.start / slice_len..range.end.div_ceil(slice_len) {
            holders.push(Holder {
                member: index * slices + slice,
                part: part.clone(),
                elements: within(&(slice * slice_len..(slice + 1) * slice_len), &range),
                sends: param.is_placed() || index == owner / slices,
            });
        }
    }
    holders.retain(|holder| !holder.elements.is_empty());
    Ok(holders)
}

/// The multiplications in a product of a matrix with its transpose, which such rules spend their time on.
fn cost(shape: &[usize]) -> u128 {
    shape.iter().chain(shape.iter().min()).map(|&size| size as u128).product()
}

/// Gives each job, the costliest first, to the owner with the least work so far. Returns the index of each job, its
/// owner, and how many jobs that owner has before it.
fn balance(costs: &[u128], owners: usize) -> Vec<(usize, usize, usize)> {
    let mut jobs = Vec::from_iter(0..costs.len());
    jobs.sort_by_key(|&job| Reverse(costs[job]));
    let mut loads = BinaryHeap::from_iter((0..owners).map(|owner| Reverse((0, owner, 0))));
    let assign = |job: usize| {
        let Reverse((load, owner, before)) = loads.pop().expect("there is an owner");
        loads.push(Reverse((load + costs[job], owner, before + 1)));
        (job, owner, before)
    };
    jobs.into_iter().map(assign).collect()
}

#[test]
fn no_owner_has_more_than_one_job_above_another() {
    let costs =
        Vec::from_iter((0..210).map(|index| u128::from(crate::hash::random(1, index) % 1000)));
    let mut loads = [0; 8];
    balance(&costs, loads.len()).into_iter().for_each(|(job, owner, _)| loads[owner] += costs[job]);
    assert_eq!(loads.iter().sum::<u128>(), costs.iter().sum());
    assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() < 100, "{loads:?}");
}
