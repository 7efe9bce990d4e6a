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
    let ranks = peers.ranks.len();
    // Few writers are spaced evenly, so that all replicas and all hosts have their share.
    let spaced = |files: &[&'a TensorFile]| {
        Vec::from_iter(files.iter().enumerate().map(|(at, &file)| (at * ranks / files.len(), file)))
    };
    rest.chunks(ranks).chain([&buffers[..]]).map(spaced).collect()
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
    pub is_writer: bool,
}

impl<'a> Route<'a> {
    /// `None` if this rank has nothing to do.
    pub fn of(section: &'a Section, writer: usize, peers: &'a Peers) -> Option<Self> {
        let (size, place) = (peers.mesh_size, peers.place);
        let parts = peers.tensor_group.as_ref().filter(|_| section.has_split_tensor());
        // The rank of this mesh that stands where the writer does in its own. It collects this mesh's part.
        let collector = place / size * size + writer % size;
        if parts.is_none() && collector != writer
            || section.slice.range.is_empty() && place != writer
        {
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
        let parts = parts.filter(|_| collector == place).map(|group| (group, writer / size));
        let is_writer = place == writer;
        match section.slice.range.is_empty() {
            true => Some(Self { slices: None, parts: None, is_writer }),
            false => Some(Self { slices, parts, is_writer }),
        }
    }

    /// The elements that this rank receives in each of the two gathers.
    pub fn lens(&self, section: &Section) -> [usize; 2] {
        let at_root = |over: Option<(&Group, usize)>| {
            over.filter(|(group, root)| group.rank() == *root).map(|(group, _)| group.size())
        };
        let part = section.slice.whole_len();
        [
            at_root(self.slices).map_or(0, |_| part),
            at_root(self.parts).map_or(0, |parts| parts * part),
        ]
    }
}
