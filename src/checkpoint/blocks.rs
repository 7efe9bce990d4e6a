//! A model's and an optimizer's memory as *blocks*: flat ranges of named tensors, one for each file.

use std::ops::Range;

use crate::device::{View, ViewMut};
use crate::error::Result;
use crate::model::{DataParallel, LentBuffer, OptimizerState, Param, Part, within};

pub(super) struct Block {
    pub home: Home,
    pub file: String,
    pub part: Part,
    pub tensors: Vec<Tensor>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Home {
    Weights { unit: usize },
    Buffers,
    Slot { unit: usize, slot: usize },
}

pub(super) struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Where it lies in the whole block.
    pub range: Range<usize>,
}

impl Block {
    /// Without padding.
    pub fn len(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.range.len()).sum()
    }

    /// Where this rank's elements of a tensor lie in its part, and the first one's place in the tensor.
    pub fn mine(&self, tensor: &Tensor) -> (Range<usize>, usize) {
        (within(&tensor.range, &self.part.range), within(&self.part.range, &tensor.range).start)
    }
}

impl From<&Param> for Tensor {
    fn from(param: &Param) -> Self {
        Self { name: param.name().into(), shape: param.shape().into(), range: param.range.clone() }
    }
}

pub(super) struct Memory<'a> {
    pub model: &'a dyn DataParallel,
    pub optimizer: Option<&'a mut OptimizerState>,
}

impl Memory<'_> {
    /// What Hugging Face calls the model: parameters and buffers.
    pub fn weights(&self) -> Vec<Block> {
        let units = self.model.units();
        let unit = |unit| {
            (
                Home::Weights { unit },
                self.model.held(unit),
                units.params_of(unit).map(Tensor::from).collect(),
            )
        };
        let buffers = units.buffers().iter().map(|buffer| Tensor {
            name: buffer.name.clone(),
            shape: buffer.shape.clone(),
            range: buffer.range.clone(),
        });
        let all =
            Part { group: None, range: 0..units.buffers().last().map_or(0, |last| last.range.end) };
        let blocks =
            (0..units.units().len()).map(unit).chain([(Home::Buffers, all, buffers.collect())]);
        numbered(blocks, "model", "safetensors")
    }

    /// The slots that the optimizer has allocated, in the order of their names.
    pub fn slots(&self) -> Vec<Block> {
        let Some(optimizer) = &self.optimizer else { return Vec::new() };
        let blocks = |(slot, name): (usize, &String)| {
            let units =
                (0..optimizer.slots.len()).filter(|&unit| slot < optimizer.slots[unit].len());
            let tensors = |unit| self.model.units().trainable_of(unit).map(Tensor::from).collect();
            let blocks = units
                .map(|unit| (Home::Slot { unit, slot }, self.model.updated(unit), tensors(unit)));
            // Some loaders take every file that ends in `.safetensors`.
            numbered(blocks, &format!("optimizer-{name}"), "state")
        };
        optimizer.names.iter().enumerate().flat_map(blocks).collect()
    }

    /// All of the model's, one after the other.
    pub fn buffers(&self) -> Result<LentBuffer> {
        self.model.common()?.buffers.lend_all()
    }

    /// Fails unless every block can be changed.
    pub fn expect_none_lent(&self) -> Result<()> {
        self.buffers().and(self.model.change_master(0, &mut |_| Ok(())))
    }

    pub fn read<T>(&self, home: Home, read: impl FnOnce(View<'_>) -> Result<T>) -> Result<T> {
        match home {
            Home::Weights { unit } => read(self.model.master(unit)?.view()),
            Home::Buffers => read(self.buffers()?.view()),
            Home::Slot { unit, slot } => {
                read(self.optimizer.as_ref().expect("it has this slot").slots[unit][slot].view())
            }
        }
    }

    pub fn change(
        &mut self,
        home: Home,
        mut change: impl FnMut(ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        match home {
            Home::Weights { unit } => self.model.change_master(unit, &mut change),
            Home::Buffers => change(self.buffers()?.view_mut()),
            Home::Slot { unit, slot } => change(
                self.optimizer.as_mut().expect("it has this slot").slots[unit][slot].view_mut(),
            ),
        }
    }
}

fn numbered(
    blocks: impl Iterator<Item = (Home, Part, Vec<Tensor>)>,
    stem: &str,
    extension: &str,
) -> Vec<Block> {
    let blocks = Vec::from_iter(blocks.filter(|(_, _, tensors)| !tensors.is_empty()));
    let count = blocks.len();
    let block = |((home, part, tensors), number)| Block {
        home,
        file: format!("{stem}-{number:05}-of-{count:05}.{extension}"),
        part,
        tensors,
    };
    blocks.into_iter().zip(1..).map(block).collect()
}
