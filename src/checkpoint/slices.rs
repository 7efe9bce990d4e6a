//! Where a save finds this rank's slices: in the model itself, or in a snapshot of it.

use std::collections::HashMap;
use std::ops::Range;

use super::memory::{Home, Memory, Section, TensorFile};
use super::peers::Peers;
use super::routes;
use crate::comm::{Call, Group};
use crate::device::{Buffer, DType, Device, HostMemory, View, kernels};
use crate::error::Result;

/// Slices of a snapshot start at multiples of this, as a cache line does.
const ALIGNMENT: usize = 64;

pub(super) trait Slices {
    /// Where they lie.
    fn device(&self) -> Device;

    /// Lends this rank's slice of a section.
    fn read<T>(&mut self, section: &Section, read: impl FnOnce(View<'_>) -> Result<T>)
    -> Result<T>;

    /// Makes a call that moves them.
    fn run(group: &Group, call: Call<'_>) -> Result<()>;
}

pub(super) struct Live<'a> {
    memory: &'a Memory<'a>,
    spare: Buffer,
}

impl<'a> Live<'a> {
    pub fn new(memory: &'a Memory<'a>, files: &[TensorFile]) -> Result<Self> {
        memory.model.engine().buffers().expect_none_lent()?;
        let sections = files.iter().flat_map(|file| &file.sections);
        let spare_len = sections.map(|section| memory.spare_len(section)).fold(0, usize::max);
        Ok(Self {
            memory,
            spare: Buffer::zeros(memory.model.mesh().device(), DType::F32, spare_len)?,
        })
    }
}

impl Slices for Live<'_> {
    fn device(&self) -> Device {
        self.spare.device().clone()
    }

    fn read<T>(
        &mut self,
        section: &Section,
        read: impl FnOnce(View<'_>) -> Result<T>,
    ) -> Result<T> {
        self.memory.read(section, &mut self.spare, read)
    }

    fn run(group: &Group, call: Call<'_>) -> Result<()> {
        group.run(call)
    }
}

/// A copy on the host of the slices that this rank gives to a save. Of all replicas, only the writer's copies a file.
pub(super) struct Snapshot {
    memory: HostMemory,
    places: HashMap<Home, Range<usize>>,
}

impl Snapshot {
    /// It takes over the memory of the `earlier` one, if that is large enough.
    pub fn take(
        mut live: Live<'_>,
        files: &[TensorFile],
        peers: &Peers,
        earlier: Option<Self>,
    ) -> Result<Self> {
        let (sections, mut places, mut end) =
            (routes::own_sections(files, peers), HashMap::new(), 0_usize);
        for (section, _) in &sections {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + section.slice.range.len() * section.dtype.size();
            places.insert(section.home, start..end);
        }
        let reused = earlier.map(|earlier| earlier.memory).filter(|memory| memory.len() >= end);
        let mut memory = reused.map_or_else(|| HostMemory::new(&live.device(), end), Ok)?;
        for (section, _) in sections {
            let copy = memory.view_mut(places[&section.home].clone(), section.dtype)?;
            live.read(section, |slice| kernels::copy(copy, slice))?;
        }
        Ok(Self { memory, places })
    }
}

impl Slices for Snapshot {
    fn device(&self) -> Device {
        Device::CPU
    }

    fn read<T>(
        &mut self,
        section: &Section,
        read: impl FnOnce(View<'_>) -> Result<T>,
    ) -> Result<T> {
        read(self.memory.view(self.places[&section.home].clone(), section.dtype)?)
    }

    fn run(group: &Group, call: Call<'_>) -> Result<()> {
        group.run_in_background(call)
    }
}
