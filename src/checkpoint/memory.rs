//! A model's and its optimizers' memory, as the files of a checkpoint see it.

use std::ops::Range;

use crate::device::{Buffer, DType, View, ViewMut};
use crate::error::Result;
use crate::mesh::{Placement, TensorPart};
use crate::model::{DataParallel, NamedBuffer, OptimizerState, Param, Sharding, Slice, within};

/// One safetensors file: a unit's weights, one slot of a unit's optimizer state, or the buffers.
pub(super) struct TensorFile {
    pub name: String,
    pub sections: Vec<Section>,
}

/// Tensors of one type that lie in one flat range of memory, which is sharded as a whole.
pub(super) struct Section {
    pub home: Home,
    pub dtype: DType,
    /// The elements of all slices, padding included.
    pub len: usize,
    pub slice: Slice,
    /// The pipeline rank whose slices count.
    pub owner: usize,
    pub tensors: Vec<Tensor>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Home {
    Weights { flat: usize },
    Buffers,
    Slot(SlotId),
}

/// Indices of an optimizer in the state, of a unit, and of one of that optimizer's slots.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SlotId {
    pub optimizer: usize,
    pub unit: usize,
    pub slot: usize,
}

pub(super) struct Tensor {
    pub name: String,
    /// `Whole`, unless other ranks have other parts of it.
    pub placement: Placement,
    pub part: TensorPart,
    /// Where that part lies in the whole section.
    pub range: Range<usize>,
    /// Whether training changes it. A NaN in it then means that the training has gone wrong.
    pub is_trained: bool,
}

impl TensorFile {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.sections.iter().flat_map(|section| &section.tensors)
    }

    /// The bytes of its tensors, if they are stored as `dtype`, or else each in its own type.
    pub fn bytes(&self, dtype: Option<DType>) -> usize {
        let of = |section: &Section| {
            let len: usize = section.tensors.iter().map(|tensor| tensor.part.global_len()).sum();
            len * dtype.unwrap_or(section.dtype).size()
        };
        self.sections.iter().map(of).sum()
    }

    pub fn home(&self) -> Home {
        self.sections[0].home
    }
}

impl Section {
    pub fn has_split_tensor(&self) -> bool {
        self.tensors.iter().any(Tensor::is_split)
    }
}

impl Tensor {
    pub fn is_split(&self) -> bool {
        self.placement != Placement::Whole
    }
}

impl From<&Param> for Tensor {
    fn from(param: &Param) -> Self {
        Self {
            name: param.name().into(),
            placement: if param.is_placed() { param.placement() } else { Placement::Whole },
            part: param.part().clone(),
            range: param.range.clone(),
            is_trained: param.is_trainable(),
        }
    }
}

pub(super) struct Memory<'a> {
    pub model: &'a dyn DataParallel,
    pub optimizers: Vec<&'a mut OptimizerState>,
}

impl<'a> Memory<'a> {
    pub fn sharding(&self) -> &'a Sharding {
        self.model.engine().sharding()
    }

    /// What Hugging Face calls the model: parameters and buffers.
    pub fn weights(&self) -> Vec<TensorFile> {
        self.weights_where(|_| true)
    }

    /// Those of them that `choose` keeps. It may also rename them.
    pub fn weights_where(&self, mut choose: impl FnMut(&mut Tensor) -> bool) -> Vec<TensorFile> {
        let (sharding, units) = (self.sharding(), self.model.units());
        let section = |flat| Section {
            home: Home::Weights { flat },
            dtype: units.flats()[flat].kind.dtype(),
            len: sharding.padded_len(flat),
            slice: sharding.held(flat),
            owner: units.owner(units.flats()[flat].unit),
            tensors: units.params_in(flat).map(Tensor::from).collect(),
        };
        let tensor = |buffer: &NamedBuffer| Tensor {
            name: buffer.name.clone(),
            placement: Placement::Whole,
            part: TensorPart::whole(&buffer.shape),
            range: buffer.range.clone(),
            is_trained: true,
        };
        let len = units.buffers().last().map_or(0, |last| last.range.end);
        let buffers =
            units.buffers().chunk_by(|a, b| a.holder == b.holder).map(|of_stage| Section {
                home: Home::Buffers,
                dtype: DType::F32,
                len,
                slice: Slice { group: None, range: 0..len },
                owner: of_stage[0].holder.unwrap_or(0),
                tensors: of_stage.iter().map(tensor).collect(),
            });
        let files = units.units().iter().map(|unit| unit.flats.clone().map(section).collect());
        let chosen = files.chain([Vec::from_iter(buffers)]).map(|mut sections| {
            sections.retain_mut(|section| {
                section.tensors.retain_mut(&mut choose);
                !section.tensors.is_empty()
            });
            sections
        });
        numbered(chosen, "model", "safetensors")
    }

    /// The slots that the optimizers have allocated.
    pub fn slots(&self) -> Vec<TensorFile> {
        let mut files = Vec::new();
        for (optimizer, state) in self.optimizers.iter().enumerate() {
            let number = if optimizer == 0 { String::new() } else { (optimizer + 1).to_string() };
            for (slot, name) in state.names.iter().enumerate() {
                let units = 0..state.slots.len();
                let units = units.map(|unit| self.slot_section(SlotId { optimizer, unit, slot }));
                // Some loaders take every file that ends in `.safetensors`.
                let stem = format!("optimizer{number}-{name}");
                files.extend(numbered(units.map(Vec::from_iter), &stem, "state"));
            }
        }
        files
    }

    fn slot_section(&self, id: SlotId) -> Option<Section> {
        let (state, units) = (&self.optimizers[id.optimizer], self.model.units());
        let stretches = state.params.stretches(units, id.unit).zip(&state.slots[id.unit]);
        let stretches = stretches.filter(|(_, slots)| id.slot < slots.len());
        let params = stretches.flat_map(|(stretch, _)| stretch.params);
        let tensors = Vec::from_iter(params.map(|&index| Tensor::from(&units.params()[index])));
        let flat = units.trainable_flat(id.unit)?;
        (!tensors.is_empty()).then_some(Section {
            home: Home::Slot(id),
            dtype: DType::F32,
            len: self.sharding().padded_len(flat),
            slice: self.sharding().updated(flat),
            owner: units.owner(id.unit),
            tensors,
        })
    }

    /// For each stretch of an optimizer's parameters in a unit, its elements in the unit that this rank updates.
    pub fn stretches(&self, optimizer: usize, unit: usize) -> Vec<Range<usize>> {
        let units = self.model.units();
        let Some(flat) = units.trainable_flat(unit) else { return Vec::new() };
        let updated = self.sharding().updated(flat).range;
        let stretches = self.optimizers[optimizer].params.stretches(units, unit);
        let clamp = |index: usize| index.clamp(updated.start, updated.end);
        stretches.map(|stretch| clamp(stretch.range.start)..clamp(stretch.range.end)).collect()
    }

    /// Fails unless every section can be changed.
    pub fn expect_none_lent(&self) -> Result<()> {
        let engine = self.model.engine();
        engine.buffers().expect_none_lent().and(engine.change_weights(|_| Ok(())))
    }

    /// Lends this rank's slice of a section. The slots of several stretches are put together in `spare`.
    pub fn read<T>(
        &self,
        section: &Section,
        spare: &mut Buffer,
        read: impl FnOnce(View<'_>) -> Result<T>,
    ) -> Result<T> {
        let engine = self.model.engine();
        let SlotId { optimizer, unit, slot } = match section.home {
            Home::Weights { flat } => return read(engine.shard(flat)?.view()),
            Home::Buffers => return read(engine.buffers().lend_all()?.view()),
            Home::Slot(id) => id,
        };
        let (slice, stretches) = (&section.slice.range, &self.optimizers[optimizer].slots[unit]);
        if self.spare_len(section) == 0 {
            return read(stretches[0][slot].view());
        }
        let mut joined = spare.view_mut().slice(0..slice.len())?;
        for (range, slots) in self.stretches(optimizer, unit).iter().zip(stretches) {
            if let Some(values) = slots.get(slot) {
                joined.view_mut().slice(within(range, slice))?.copy_from(values)?;
            }
        }
        read(joined.view())
    }

    /// How long the `spare` buffer of [`read`](Self::read) must be.
    pub fn spare_len(&self, section: &Section) -> usize {
        let Home::Slot(SlotId { optimizer, unit, slot }) = section.home else { return 0 };
        let (first, len) =
            (self.optimizers[optimizer].slots[unit][0].get(slot), section.slice.range.len());
        // At least 1, as 0 says that the first stretch is all of the slice.
        if first.is_some_and(|first| first.len() == len) { 0 } else { len.max(1) }
    }

    /// Has `change` set this rank's elements of each tensor of the `sections`. It is given the index of the section
    /// and the tensor's index in that.
    pub fn change(
        &mut self,
        sections: &[&Section],
        mut change: impl FnMut([usize; 2], ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let engine = self.model.engine();
        engine.change_weights(|store| {
            for (at, section) in sections.iter().enumerate() {
                // `memory` holds these elements of the section.
                let mut change_in = |mut memory: ViewMut<'_>, elements: &Range<usize>| {
                    for (index, tensor) in section.tensors.iter().enumerate() {
                        let mine = within(&tensor.range, elements);
                        if !mine.is_empty() {
                            change([at, index], memory.view_mut().slice(mine)?)?;
                        }
                    }
                    Ok::<(), crate::Error>(())
                };
                match section.home {
                    Home::Weights { flat } => {
                        change_in(store.shard_mut(flat)?, &section.slice.range)?
                    }
                    Home::Buffers => {
                        change_in(engine.buffers().lend_all()?.view_mut(), &section.slice.range)?
                    }
                    Home::Slot(SlotId { optimizer, unit, slot }) => {
                        let ranges = self.stretches(optimizer, unit);
                        for (range, slots) in
                            ranges.iter().zip(&mut self.optimizers[optimizer].slots[unit])
                        {
                            if let Some(values) = slots.get_mut(slot) {
                                change_in(values.view_mut(), range)?;
                            }
                        }
                    }
                }
            }
            Ok(())
        })
    }
}

pub(super) fn sections(files: Vec<TensorFile>) -> Vec<Section> {
    files.into_iter().flat_map(|file| file.sections).collect()
}

fn numbered(
    files: impl Iterator<Item = Vec<Section>>,
    stem: &str,
    extension: &str,
) -> Vec<TensorFile> {
    let files = Vec::from_iter(files.filter(|sections| !sections.is_empty()));
    let count = files.len();
    let file = |(sections, number)| TensorFile {
        name: super::files::numbered_name(stem, number, count, extension),
        sections,
    };
    files.into_iter().zip(1..).map(file).collect()
}
