//! Bringing each file's tensors to the rank that writes it.
//!
//! In each *round*, every rank gathers the sections of one file, and all write at once. One file has one writer,
//! since network file systems do not merge the writes of several hosts reliably.

use std::cmp::Reverse;
use std::path::Path;

use super::manifest::Files;
use super::memory::{Home, Memory, Section, TensorFile};
use super::write::{Encoding, FileWriter, Unsynced};
use crate::comm::{Call, Group, Kind};
use crate::device::{Buffer, DType, Pool, View};
use crate::error::Result;

pub(super) struct Writer<'a> {
    memory: &'a Memory<'a>,
    encoding: Encoding,
    /// Each has a file for each of the model's first few ranks.
    rounds: Vec<Vec<&'a TensorFile>>,
    /// Each starts with a buffer that is large enough for any section: this rank's part of it, and all tensor-parallel parts.
    room: [Pool; 2],
    spare: Buffer,
}

/// What this rank does for one section of a file.
struct Route<'a> {
    /// The group over which its slices are gathered, and the root there.
    slices: Option<(&'a Group, usize)>,
    /// The same for its tensor-parallel parts.
    parts: Option<(&'a Group, usize)>,
    is_writer: bool,
}

impl<'a> Writer<'a> {
    /// Does all that can fail on one rank alone, except for the writing.
    pub fn new(
        memory: &'a Memory<'a>,
        files: &'a [TensorFile],
        encoding: Encoding,
    ) -> Result<Self> {
        let (sharding, device) = (memory.sharding(), memory.model.mesh().device());
        memory.model.engine().buffers().expect_none_lent()?;

        // Buffers are the first rank's. The rest are sorted, so that those of a round take equally long.
        let (buffers, mut rest): (Vec<_>, Vec<_>) =
            files.iter().partition(|file| file.home() == Home::Buffers);
        rest.sort_by_key(|file| Reverse(file.bytes(None)));
        let rounds = rest.chunks(sharding.all_ranks.len()).map(<[_]>::to_vec).chain([buffers]);
        let rounds = Vec::from_iter(rounds);

        let (mut bytes, mut spare_len) = ([0; 2], 0);
        for (writer, file) in rounds.iter().flat_map(|round| round.iter().enumerate()) {
            for section in &file.sections {
                let Some(route) = Route::of(memory, section, writer) else { continue };
                for (most, len) in bytes.iter_mut().zip(route.lens(section)) {
                    *most = (len * section.dtype.size()).max(*most);
                }
                spare_len = spare_len.max(memory.spare_len(section));
            }
        }
        let mut room = [Pool::new(device), Pool::new(device)];
        for (pool, bytes) in room.iter_mut().zip(bytes) {
            pool.give_back(Buffer::zeros(device, DType::U8, bytes)?);
        }
        let spare = Buffer::zeros(device, DType::F32, spare_len)?;
        Ok(Self { memory, encoding, rounds, room, spare })
    }

    /// Returns the files that this rank wrote. One that cannot write still gives the others its slices.
    pub fn write(mut self, folder: &Path) -> Result<Files> {
        let place = self.memory.sharding().place();
        // A file is synced a round late, so that the disk has work during the gathers.
        let (mut written, mut unsynced) = (Ok(Files::new()), None::<Unsynced>);
        for round in std::mem::take(&mut self.rounds) {
            let mine = round.get(place).filter(|_| written.is_ok());
            let mut out = mine.map(|file| FileWriter::create(folder, file, self.encoding));
            for index in 0..round.iter().map(|file| file.sections.len()).max().unwrap_or(0) {
                let gathered = self.gather(&round, index)?;
                if let Some((section, Ok(file))) =
                    mine.and_then(|file| file.sections.get(index)).zip(out.as_mut())
                {
                    let mut append = |values: View<'_>| file.append(section, values);
                    let appended = match &gathered {
                        Some((_, buffer)) => append(buffer.view()),
                        None => self.memory.read(section, &mut self.spare, append),
                    };
                    out = appended.map_or_else(|cause| Some(Err(cause)), |()| out);
                }
                gathered.into_iter().for_each(|(pool, buffer)| self.room[pool].give_back(buffer));
            }
            let Some((file, out)) = mine.zip(out) else { continue };
            written = written.and_then(|mut written| {
                let (checksums, new) = out?.finish()?;
                written.insert(file.name.clone(), checksums);
                unsynced.replace(new).map_or(Ok(()), Unsynced::sync).map(|()| written)
            });
        }
        written.and_then(|written| unsynced.map_or(Ok(()), Unsynced::sync).map(|()| written))
    }

    /// Takes part in gathering section `index` of each file. Returns this rank's own, with the index of its pool,
    /// unless no gather was needed for it.
    fn gather(&mut self, round: &[&TensorFile], index: usize) -> Result<Option<(usize, Buffer)>> {
        let sections = round.iter().enumerate().filter_map(|(writer, file)| {
            let section = file.sections.get(index)?;
            Some((&file.name, section, Route::of(self.memory, section, writer)?))
        });
        let mut mine = None;
        for (name, section, route) in sections {
            let mut outputs = [None, None];
            for ((output, pool), len) in
                outputs.iter_mut().zip(&mut self.room).zip(route.lens(section))
            {
                *output = (len > 0).then(|| pool.take(section.dtype, len)).transpose()?;
            }
            let [mut part, mut parts] = outputs;
            let gather = |(group, root): (&Group, usize),
                          input: View<'_>,
                          output: &mut Option<Buffer>| {
                let mut call = Call::bare(Kind::Gather { root }).of_unit(name);
                (call.input, call.output) = (Some(input), output.as_mut().map(Buffer::view_mut));
                group.run(call)
            };
            self.memory.read(section, &mut self.spare, |slice| {
                route.slices.map_or(Ok(()), |over| gather(over, slice, &mut part))?;
                let own_part = part.as_ref().map_or(slice, Buffer::view);
                route.parts.map_or(Ok(()), |over| gather(over, own_part, &mut parts))
            })?;
            let mut outputs =
                [(0, part), (1, parts)].into_iter().filter_map(|(pool, it)| Some((pool, it?)));
            if route.is_writer {
                mine = outputs.next_back();
            }
            outputs.for_each(|(pool, buffer)| self.room[pool].give_back(buffer));
        }
        Ok(mine)
    }
}

impl<'a> Route<'a> {
    /// `None` if this rank has nothing to do. `writer` is a place among all ranks of the model.
    fn of(memory: &Memory<'a>, section: &'a Section, writer: usize) -> Option<Self> {
        let sharding = memory.sharding();
        let (size, place) = (sharding.mesh.size(), sharding.place());
        let parts = sharding.tensor_group.as_ref().filter(|_| section.has_split_tensor());
        // The rank of this mesh that stands where the writer does in its own. It collects this mesh's part.
        let collector = place / size * size + writer % size;
        if parts.is_none() && collector != writer
            || section.slice.range.is_empty() && place != writer
        {
            return None;
        }
        let slices = match &section.slice.group {
            Some(group) => {
                let rank = sharding.all_ranks[collector];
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
    fn lens(&self, section: &Section) -> [usize; 2] {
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
