//! Bringing each file's tensors to the rank that writes it.

use std::path::Path;

use super::manifest::Files;
use super::memory::TensorFile;
use super::peers::Peers;
use super::routes::{self, Relay, Round, Route};
use super::slices::Slices;
use super::write::{Encoding, FileWriter, Unsynced};
use crate::comm::{Call, Group, Kind};
use crate::device::{Buffer, DType, Pool, View};
use crate::error::Result;

pub(super) struct Writer<'a, S> {
    slices: &'a mut S,
    files: &'a [TensorFile],
    peers: &'a Peers,
    /// Each starts with a buffer that is large enough for any section: this rank's part of it, and all tensor-parallel parts.
    room: [Pool; 2],
}

impl<'a, S: Slices> Writer<'a, S> {
    /// Does all that can fail on one rank alone, except for the writing.
    pub fn new(slices: &'a mut S, files: &'a [TensorFile], peers: &'a Peers) -> Result<Self> {
        let (device, mut bytes) = (slices.device(), [0; 2]);
        for (section, route) in routes::own_sections(files, peers) {
            for (most, len) in bytes.iter_mut().zip(route.lens) {
                *most = (len * section.dtype.size()).max(*most);
            }
        }
        let mut room = [Pool::new(&device), Pool::new(&device)];
        for (pool, bytes) in room.iter_mut().zip(bytes) {
            pool.give_back(Buffer::zeros(&device, DType::U8, bytes)?);
        }
        Ok(Self { slices, files, peers, room })
    }

    /// Returns the files that this rank wrote. One that cannot write still gives the others its slices.
    pub fn write(mut self, folder: &Path, encoding: Encoding) -> Result<Files> {
        let place = self.peers.place;
        // A file is synced a round late, so that the disk has work during the gathers.
        let (mut written, mut unsynced) = (Ok(Files::new()), None::<Unsynced>);
        for round in routes::rounds(self.files, self.peers) {
            let mine = round.iter().find(|(writer, _)| *writer == place && written.is_ok());
            let mine = mine.map(|&(_, file)| file);
            let mut out = mine.map(|file| FileWriter::create(folder, file, encoding));
            for index in 0..round.iter().map(|(_, file)| file.sections.len()).max().unwrap_or(0) {
                let gathered = self.gather(&round, index)?;
                if let Some((section, Ok(file))) =
                    mine.and_then(|file| file.sections.get(index)).zip(out.as_mut())
                {
                    let mut append = |values: View<'_>| file.append(section, values);
                    let appended = match &gathered {
                        Some((_, buffer)) => append(buffer.view()),
                        None => self.slices.read(section, append),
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
    fn gather(&mut self, round: &Round<'a>, index: usize) -> Result<Option<(usize, Buffer)>> {
        let peers = self.peers;
        let sections = round.iter().filter_map(|&(writer, file)| {
            let section = file.sections.get(index)?;
            Some((&file.name, section, Route::of(section, writer, peers)?))
        });
        let mut mine = None;
        for (name, section, route) in sections {
            let mut outputs = [None, None];
            for ((output, pool), len) in outputs.iter_mut().zip(&mut self.room).zip(route.lens) {
                *output = (len > 0).then(|| pool.take(section.dtype, len)).transpose()?;
            }
            let [mut part, mut parts] = outputs;
            let gather = |(group, root): (&Group, usize),
                          input: View<'_>,
                          output: &mut Option<Buffer>| {
                let mut call = Call::bare(Kind::Gather { root }).of_unit(name);
                (call.input, call.output) = (Some(input), output.as_mut().map(Buffer::view_mut));
                S::run(group, call)
            };
            self.slices.read(section, |slice| {
                route.slices.map_or(Ok(()), |over| gather(over, slice, &mut part))?;
                let own_part = part.as_ref().map_or(slice, Buffer::view);
                route.parts.map_or(Ok(()), |over| gather(over, own_part, &mut parts))?;
                let (group, call) = match (route.relay, &mut parts) {
                    (Some((group, Relay::To(to))), parts) => {
                        (group, Call::send(parts.as_ref().map_or(own_part, Buffer::view), to))
                    }
                    (Some((group, Relay::From(from))), Some(parts)) => {
                        let receive = Kind::Transfer { to: None, from: Some(from) };
                        (group, Call::in_place(receive, parts.view_mut()))
                    }
                    _ => return Ok(()),
                };
                S::run(group, call.of_unit(name))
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
