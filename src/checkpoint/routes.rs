//! Which rank writes each file, and which way the file's tensors take to it.
//!
//! In each *round*, some ranks gather one file each, and all of those write at once. One file has one writer,
//! since network file systems do not merge the writes of several hosts reliably.

use std::cmp::Reverse;

use super::memory::{Home, Section, TensorFile};
use super::peers::Peers;
use crate::comm::Group;

/// Files, each with its writer's place among all ranks of the model.
pub(super) type Round<'a> = Vec<(usize, &'a TensorFile)>;

pub(super) fn rounds<'a>(files: &'a [TensorFile], peers: &Peers) -> Vec<Round<'a>> {
    // Buffers are the first rank's. The rest are sorted, so that those of a round take equally long.
    let (buffers, mut rest): (Vec<_>, Vec<_>) =
        files.iter().partition(|file| file.home() == Home::Buffers);
    rest.sort_by_key(|file| Reverse(file.bytes(None)));
    // A file's writer is one of the ranks that have its stage.
    let (ranks, mut rounds) = (peers.stage_size(), Vec::<Round<'a>>::new());
    rest.sort_by_key(|file| file.sections[0].owner);
    for of_stage in rest.chunk_by(|a, b| a.sections[0].owner == b.sections[0].owner) {
        let first = of_stage[0].sections[0].owner * ranks;
        rounds.resize_with(rounds.len().max(of_stage.len().div_ceil(ranks)), Vec::new);
        for (round, files) in rounds.iter_mut().zip(of_stage.chunks(ranks)) {
            // Few writers are spaced evenly, so that all replicas and all hosts have their share.
            round.extend(
                files
                    .iter()
                    .enumerate()
                    .map(|(at, &file)| (first + at * ranks / files.len(), file)),
            );
        }
    }
    rounds.push(buffers.into_iter().map(|file| (0, file)).collect());
    rounds
}

/// The sections to which this rank gives its slice.
pub(super) fn own_sections<'a>(
    files: &'a [TensorFile],
    peers: &'a Peers,
) -> Vec<(&'a Section, Route<'a>)> {
    let of_file = |(writer, file): (usize, &'a TensorFile)| {
        file.sections
            .iter()
            .filter_map(move |section| Some((section, Route::of(section, writer, peers)?)))
    };
    rounds(files, peers).into_iter().flatten().flat_map(of_file).collect()
}

/// What this rank does for one section of a file.
pub(super) struct Route<'a> {
    /// The group over which its slices are gathered, and the root there.
    pub slices: Option<(&'a Group, usize)>,
    /// The same for its tensor-parallel parts.
    pub parts: Option<(&'a Group, usize)>,
    /// Its way over the pipeline's group, if its file has the sections of several stages.
    pub relay: Option<(&'a Group, Relay)>,
    pub is_writer: bool,
    /// The elements that this rank receives: one tensor-parallel part, and all of them.
    pub lens: [usize; 2],
}

#[derive(Clone, Copy)]
pub(super) enum Relay {
    To(usize),
    From(usize),
}

impl<'a> Route<'a> {
    /// `None` if this rank has nothing to do.
    pub fn of(section: &'a Section, writer: usize, peers: &'a Peers) -> Option<Self> {
        let (size, stage_size, place) = (peers.mesh_size, peers.stage_size(), peers.place);
        let parts = peers.tensor_group.as_ref().filter(|_| section.has_split_tensor());
        let all_parts = section.len * parts.map_or(1, Group::size);
        let idle = Self {
            slices: None,
            parts: None,
            relay: None,
            is_writer: place == writer,
            lens: [0; 2],
        };
        let relay = |way| peers.pipeline_group.as_ref().map(|group| (group, way));
        if section.len == 0 {
            return idle.is_writer.then_some(idle);
        }
        if place / stage_size != section.owner {
            let (relay, lens) = (relay(Relay::From(section.owner)), [0, all_parts]);
            return idle.is_writer.then_some(Self { relay, lens, ..idle });
        }
        // The rank of this stage that stands where the writer does in its own. It gets the whole section.
        let root = section.owner * stage_size + writer % stage_size;
        // The rank of this mesh that stands there. It collects this mesh's part.
        let collector = place / size * size + writer % size;
        if parts.is_none() && collector != root {
            return None;
        }
        let slices = match &section.slice.group {
            Some(group) => {
                let rank = peers.ranks[collector];
                Some((group, group.ranks().iter().position(|&member| member == rank)?))
            }
            None if collector == place => None,
            None => return None,
        };
        let parts =
            parts.filter(|_| collector == place).map(|group| (group, root % stage_size / size));
        let at_root = |over: Option<(&Group, usize)>, len| {
            over.filter(|(group, root)| group.rank() == *root).map_or(0, |_| len)
        };
        let lens = [at_root(slices, section.len), at_root(parts, all_parts)];
        let relay =
            relay(Relay::To(writer / stage_size)).filter(|_| place == root && root != writer);
        Some(Self { slices, parts, relay, lens, ..idle })
    }
}
