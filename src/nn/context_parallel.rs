//! Spreading the tokens of each sequence over ranks.

use std::ops::Range;

use super::{Sequences, TokenSplit};
use crate::comm::Group;
use crate::error::Result;
use crate::mesh::{CP, DeviceMesh};
use crate::model::Units;

/// Context parallelism, over a mesh's dimension `"cp"`. With no such dimension it changes nothing.
///
/// A rank computes with the rows of its [own](TokenSplit::own) tokens alone, which are also attention's
/// [queries](Sequences::with_queries), and [gathers](TokenSplit::gather) the keys and values. The model's loss is the
/// sum of the ranks' losses, and each [counts](crate::DataParallel::count_samples) its own tokens.
///
/// ```
/// use devicemesh::nn::{ContextParallel, Sequences};
/// use devicemesh::{DeviceMesh, World, mesh::Layout, model::Units};
///
/// let own = World::on_threads(2, |world| {
///     let mesh = DeviceMesh::from_layout(&world, "cpu", Layout::new([2])?.named(["cp"])?)?;
///     let context = ContextParallel::new(&mesh, &mut Units::new());
///     context.tokens(&Sequences::new([8, 4])?).map(|tokens| tokens.own().to_vec())
/// })?;
/// assert_eq!(own, [Ok(vec![0..2, 6..9, 11..12]), Ok(vec![2..6, 9..11])]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ContextParallel {
    group: Option<Group>,
}

impl ContextParallel {
    /// For the model of these `units`, whose strategy then needs a mesh with that dimension. It sums the gradients over
    /// those ranks, and HSDP shards the weights over them too. It does not communicate.
    pub fn new(mesh: &DeviceMesh, units: &mut Units) -> Self {
        units.context_group = mesh.working_group(CP).cloned();
        Self { group: units.context_group.clone() }
    }

    /// Which tokens each rank has. Each of n ranks gets one of the first n pieces of every sequence, and its mirror image
    /// among the last n. So all have the same work in causal attention.
    pub fn tokens(&self, sequences: &Sequences) -> Result<TokenSplit> {
        match &self.group {
            Some(group) => TokenSplit::of_pieces(
                group,
                sequences.tokens(),
                mirrored(sequences.ranges(), group.size()),
            ),
            None => TokenSplit::in_order(None, sequences.tokens()),
        }
    }
}

/// Cuts each sequence into two pieces for each member. The tokens that are left over go to the members in turn.
fn mirrored(
    sequences: impl Iterator<Item = Range<usize>>,
    members: usize,
) -> Vec<(usize, Range<usize>)> {
    let (mut pieces, mut turn) = (Vec::new(), 0);
    for sequence in sequences {
        let (len, left_over) = (sequence.len() / (2 * members), sequence.len() % (2 * members));
        let (early, late) =
            ((0..members).map(|it| (it, 0)), (0..members).rev().map(|it| (it, members)));
        let mut start = sequence.start;
        for (member, earlier_turns) in early.chain(late) {
            let its_turn = earlier_turns + (member + members - turn) % members;
            let end = start + len + usize::from(its_turn < left_over);
            pieces.extend((start < end).then_some((member, start..end)));
            start = end;
        }
        turn = (turn + left_over) % members;
    }
    pieces
}

#[test]
fn members_get_like_numbers_of_tokens_and_like_causal_work() {
    for (seed, members) in (0..60).zip((1..=7).cycle()) {
        let lengths =
            (0..1 + seed % 5).map(|index| (crate::hash::random(seed, index) % 3000) as usize);
        let sequences = Sequences::new(lengths.chain([2000, 1, 0])).unwrap();
        let (pieces, positions) =
            (mirrored(sequences.ranges(), members), Vec::from_iter(sequences.positions()));
        assert!(pieces.iter().flat_map(|(_, piece)| piece.clone()).eq(0..sequences.tokens()));
        let (mut tokens, mut keys) = (vec![0; members], vec![0; members]);
        for (member, piece) in pieces {
            tokens[member] += piece.len();
            keys[member] += piece.map(|token| positions[token] + 1).sum::<usize>();
        }
        let spread = |counts: &[usize]| counts.iter().max().unwrap() - counts.iter().min().unwrap();
        assert!(spread(&tokens) <= 1 && spread(&keys) < keys[0] / 50, "{tokens:?} and {keys:?}");
    }
}
