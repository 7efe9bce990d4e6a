//! Learning a model's parameters from its constructors.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::{SimpleBackend, VarBuilder};
use parking_lot::Mutex;

use super::LOST_GRADIENT;
use crate::error::error;
use crate::model::{BufferId, DataParallel, Init, Param, ParamId, UnitId, Units};
use crate::nn::{self, TensorParallel};
use crate::pipeline::Pipeline;

/// The description of a candle model, as its constructors give it. It holds no weights.
///
/// A constructor runs here once, on placeholders, and again for every use of its block. So it must be
/// cheap, and ask for the same names each time. Its builder's `contains_tensor` is always false.
pub struct Blueprint {
    units: Units,
    tensors: HashMap<String, TensorSpec>,
    units_by_name: HashMap<String, UnitId>,
    /// The endings of buffers' names, besides [`BATCH_NORM_BUFFERS`].
    buffer_suffixes: Vec<String>,
}

const BATCH_NORM_BUFFERS: [&str; 2] = ["running_mean", "running_var"];

/// A part of a model whose weights are lent together, and its constructor. A [`Trainer`](super::Trainer) runs it.
pub struct Block<M> {
    pub(super) spec: Arc<BlockSpec>,
    pub(super) build: Arc<Build<M>>,
}

type Build<M> = dyn Fn(VarBuilder<'_>) -> Result<M> + Send + Sync;

/// What a block's constructor has asked for.
pub(super) struct BlockSpec {
    pub name: String,
    /// Whether the block is a whole model. Its gradients are then marked ready one by one.
    pub is_whole: bool,
    /// The block's own units, and the units of weights that it shares with earlier blocks.
    pub units: Vec<UnitId>,
    pub tensors: HashMap<String, TensorSpec>,
}

impl BlockSpec {
    /// The trainable parameters of the block's units, from the last unit to the first.
    pub fn trainable<'a>(&'a self, model: &'a dyn DataParallel) -> impl Iterator<Item = &'a Param> {
        self.units.iter().rev().flat_map(|unit| model.units().trainable_of(unit.index()))
    }
}

#[derive(Clone)]
pub(super) struct TensorSpec {
    pub source: Source,
    pub shape: Shape,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Param(ParamId),
    Buffer(BufferId),
}

impl Blueprint {
    /// A model with nothing in it yet.
    pub fn new() -> Self {
        Self {
            units: Units::new(),
            tensors: HashMap::new(),
            units_by_name: HashMap::new(),
            buffer_suffixes: Vec::new(),
        }
    }

    /// Adds a block as one unit. Add blocks in the order in which forward uses them. The builder is at
    /// the root of the model's names, and a name that an earlier block has asked for is a tied weight.
    pub fn block<M>(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(VarBuilder<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Block<M>> {
        self.add(name.into(), false, Arc::new(build))
    }

    /// Adds an unchanged model, with a unit for each module. Under DDP, gradients are reduced while
    /// backward goes on. Under HSDP the whole model would be gathered at once, so use [blocks](Self::block).
    pub fn whole<M>(
        &mut self,
        build: impl Fn(VarBuilder<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Block<M>> {
        self.add("the model".into(), true, Arc::new(build))
    }

    /// In the blocks that are added later, tensors whose names end in `suffix` are
    /// [buffers](Units::add_buffer), as batch norm's statistics are by default. A module changes a buffer
    /// by making a `Var` of it and setting that. While training, it gets the buffer in `f32` even where the
    /// weights are `bf16`, so that small changes are not rounded away.
    ///
    /// If no buffer ends in `suffix`, building a strategy from the units is an error.
    pub fn treat_as_buffer(&mut self, suffix: impl Into<String>) {
        self.buffer_suffixes.push(suffix.into());
    }

    /// Leaves out of training the parameters whose names are `chosen`, among those added so far.
    ///
    /// If none is chosen, building a strategy from the units is an error.
    pub fn freeze(&mut self, chosen: impl Fn(&str) -> bool) {
        for param in self.choose("freeze", chosen) {
            self.units.freeze(param);
        }
    }

    /// As [`freeze`](Self::freeze), and stores the parameters in `dtype`, as [`Units::freeze_as`] does.
    /// Blocks still compute in the trainer's type: a `bf16` weight is widened for each use.
    pub fn freeze_as(&mut self, chosen: impl Fn(&str) -> bool, dtype: crate::DType) {
        for param in self.choose("freeze_as", chosen) {
            self.units.freeze_as(param, dtype);
        }
    }

    /// Lets the parameters whose names are `chosen`, among those added so far, go without a gradient in a
    /// step, as an expert's may. For any other trainable parameter, such a step is an error.
    ///
    /// If none is chosen, building a strategy from the units is an error.
    pub fn allow_unused(&mut self, chosen: impl Fn(&str) -> bool) {
        for param in self.choose("allow_unused", chosen) {
            self.units.expect_gradient(param, None);
        }
    }

    /// Makes [column-parallel](TensorParallel::column) the linear layers whose names are `chosen`, among those added so
    /// far. A layer's name is that of its weight without `.weight`. Constructors still ask for the whole shapes, and
    /// get this rank's parts. [`ops::all_gather`](super::ops::all_gather) makes such a layer's input. A head for
    /// [`ops::head_loss`](super::ops::head_loss) and an [`Embedding`](super::Embedding) stay whole, and take a rank's own tokens.
    ///
    /// If none is chosen, building a strategy from the units is an error.
    pub fn column(&mut self, tensor: &TensorParallel, chosen: impl Fn(&str) -> bool, block: usize) {
        for layer in self.choose_layers("column", chosen) {
            tensor.column(&mut self.units, layer, block);
        }
    }

    /// As [`column`](Self::column), for [row-parallel](TensorParallel::row) layers, whose results go to
    /// [`ops::reduce_scatter`](super::ops::reduce_scatter).
    pub fn row(&mut self, tensor: &TensorParallel, chosen: impl Fn(&str) -> bool, block: usize) {
        for layer in self.choose_layers("row", chosen) {
            tensor.row(&mut self.units, layer, block);
        }
    }

    /// Puts a block into a stage of a pipeline, with its buffers and the weights that it shares with other blocks.
    /// Every rank adds and assigns all blocks.
    pub fn assign<M>(&mut self, pipeline: &Pipeline, stage: usize, block: &Block<M>) {
        for &unit in &block.spec.units {
            pipeline.assign(&mut self.units, stage, unit);
        }
        for tensor in block.spec.tensors.values() {
            if let Source::Buffer(buffer) = tensor.source {
                pipeline.assign_buffer(&mut self.units, stage, buffer);
            }
        }
    }

    /// The description to build a strategy from.
    pub fn units(&self) -> Units {
        let mut units = self.units.clone();
        for suffix in &self.buffer_suffixes {
            let matches = |(name, tensor): (&String, &TensorSpec)| {
                matches!(tensor.source, Source::Buffer(_)) && name.ends_with(suffix)
            };
            if !self.tensors.iter().any(matches) {
                units.note_mistake(error!(
                    Invalid,
                    "`Blueprint::treat_as_buffer({suffix:?})` matched no tensor; call it before adding the block that has the buffer"
                ));
            }
        }
        units
    }

    /// The parameters whose names are `chosen`. Choosing none is noted as a mistake in the call of `method`.
    fn choose(&mut self, method: &str, chosen: impl Fn(&str) -> bool) -> Vec<ParamId> {
        let params = self.units.params();
        let ids = Vec::from_iter(params.iter().filter(|param| chosen(param.name())).map(Param::id));
        if ids.is_empty() {
            let examples = Vec::from_iter(params.iter().take(4).map(Param::name));
            let mistake = error!(
                Invalid,
                "`Blueprint::{method}` matched none of the {} parameters added so far, which have names like {examples:?}; correct the pattern, or call it after adding the blocks",
                params.len()
            );
            self.units.note_mistake(mistake);
        }
        ids
    }

    fn choose_layers(&mut self, method: &str, chosen: impl Fn(&str) -> bool) -> Vec<nn::Linear> {
        let weights = self.choose(method, |name| name.strip_suffix(".weight").is_some_and(&chosen));
        let layer = |weight: ParamId| {
            let name = self.units.params()[weight.index()].name().strip_suffix(".weight");
            nn::Linear::of_params(
                weight,
                name.and_then(|name| self.units.find(&format!("{name}.bias")).ok()),
            )
        };
        weights.into_iter().map(layer).collect()
    }

    fn add<M>(&mut self, name: String, is_whole: bool, build: Arc<Build<M>>) -> Result<Block<M>> {
        let mut spec = BlockSpec { name, is_whole, units: Vec::new(), tensors: HashMap::new() };
        if !is_whole && self.units_by_name.contains_key(&spec.name) {
            bail!("two blocks are named {:?}", spec.name);
        }
        build(VarBuilder::from_backend(
            Box::new(ShapeRecorder(Mutex::new((self, &mut spec)))),
            DType::F32,
            Device::Cpu,
        ))?;
        Ok(Block { spec: Arc::new(spec), build })
    }

    fn declare(&mut self, spec: &BlockSpec, name: &str, shape: Shape, init: Init) -> TensorSpec {
        if BATCH_NORM_BUFFERS.iter().any(|suffix| name.ends_with(suffix))
            || self.buffer_suffixes.iter().any(|suffix| name.ends_with(suffix))
        {
            return TensorSpec {
                source: Source::Buffer(self.units.add_buffer(name, shape.dims(), init)),
                shape,
            };
        }
        let module = if spec.is_whole {
            name.rsplit_once('.').map_or(name, |(module, _)| module)
        } else {
            &spec.name
        };
        let unit =
            *self.units_by_name.entry(module.into()).or_insert_with(|| self.units.add_unit(module));
        let param = self.units.add_param(unit, name, shape.dims(), init);
        self.units.expect_gradient(param, Some(LOST_GRADIENT));
        TensorSpec { source: Source::Param(param), shape }
    }
}

/// The backend of a constructor's first builder. It records each name and shape, and returns placeholders.
struct ShapeRecorder<'a>(Mutex<(&'a mut Blueprint, &'a mut BlockSpec)>);

impl SimpleBackend for ShapeRecorder<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        hint: candle_nn::Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (blueprint, spec) = &mut *self.0.lock();
        let known = blueprint.tensors.get(name).cloned();
        let entry = known
            .unwrap_or_else(|| blueprint.declare(spec, name, shape.clone(), init_of(hint, &shape)));
        if entry.shape != shape {
            bail!(
                "{name:?} is asked for with shape {:?}, and with {:?}",
                entry.shape.dims(),
                shape.dims()
            );
        }
        if let Source::Param(param) = entry.source {
            let unit = blueprint.units.param(param)?.unit();
            if !spec.units.contains(&unit) {
                spec.units.push(unit);
            }
        }
        blueprint.tensors.insert(name.into(), entry.clone());
        spec.tensors.insert(name.into(), entry);
        Tensor::zeros((), dtype, device)?.broadcast_as(shape)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name:?} is asked for without its shape, which devicemesh needs")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// The library's initialiser for the same distribution. candle's random numbers cannot be seeded on the CPU.
fn init_of(hint: candle_nn::Init, shape: &Shape) -> Init {
    match hint {
        candle_nn::Init::Const(value) => Init::Constant(value as f32),
        candle_nn::Init::Randn { mean, stdev } => {
            Init::NormalAround { mean: mean as f32, std: stdev as f32 }
        }
        candle_nn::Init::Uniform { lo, up } => Init::Between { low: lo as f32, high: up as f32 },
        candle_nn::Init::Kaiming { dist, fan, non_linearity } => {
            let std = (non_linearity.gain() / (fan.for_shape(shape).max(1) as f64).sqrt()) as f32;
            match dist {
                NormalOrUniform::Normal => Init::Normal { std },
                NormalOrUniform::Uniform => Init::Uniform { bound: 3.0_f32.sqrt() * std },
            }
        }
    }
}

impl Default for Blueprint {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> Clone for Block<M> {
    fn clone(&self) -> Self {
        Self { spec: Arc::clone(&self.spec), build: Arc::clone(&self.build) }
    }
}

impl fmt::Debug for Blueprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Blueprint").field(&self.units).finish()
    }
}

impl<M> fmt::Debug for Block<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({:?})", self.spec.name)
    }
}
