//! Learning a model's parameters from its constructors.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::{SimpleBackend, VarBuilder};
use parking_lot::Mutex;

use super::LOST_GRADIENT;
use crate::model::{BufferId, Init, Param, ParamId, UnitId, Units};

/// The description of a candle model, as its constructors give it. It holds no weights.
///
/// A constructor runs here once, on placeholders, and again for every use of its block. So it must be
/// cheap, and ask for the same names each time. To it, `contains_tensor` is always false.
pub struct Blueprint {
    units: Units,
    known: HashMap<String, TensorSpec>,
    modules: HashMap<String, UnitId>,
    buffer_names: Vec<String>,
}

/// A part of a model whose weights are lent together, and its constructor. A [`Trainer`](super::Trainer) runs it.
pub struct Block<M> {
    pub(super) spec: Arc<BlockSpec>,
    pub(super) build: Arc<Build<M>>,
}

type Build<M> = dyn Fn(VarBuilder<'_>) -> Result<M> + Send + Sync;

pub(super) struct BlockSpec {
    pub name: String,
    /// Whether it is a whole model, whose gradients leave one by one.
    pub is_whole: bool,
    /// Its own, and those of the weights that it shares with earlier blocks.
    pub units: Vec<UnitId>,
    pub tensors: HashMap<String, TensorSpec>,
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
        let buffer_names = ["running_mean", "running_var"].map(String::from).into();
        Self { units: Units::new(), known: HashMap::new(), modules: HashMap::new(), buffer_names }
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

    /// Adds an unchanged model, with a unit for each module. Under DDP its buckets leave in the middle of
    /// backward. Under HSDP all of it would be gathered at once, so mark [blocks](Self::block) there.
    pub fn whole<M>(
        &mut self,
        build: impl Fn(VarBuilder<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Block<M>> {
        self.add("the model".into(), true, Arc::new(build))
    }

    /// In the blocks that follow, tensors whose names end so are [buffers](Units::add_buffer), as batch
    /// norm's statistics are by default. What a module does to one as a `Var` is kept.
    pub fn treat_as_buffer(&mut self, suffix: impl Into<String>) {
        self.buffer_names.push(suffix.into());
    }

    /// Leaves out of training those parameters so far whose names are chosen.
    pub fn freeze(&mut self, chosen: impl Fn(&str) -> bool) {
        self.chosen(chosen).into_iter().for_each(|param| self.units.freeze(param));
    }

    /// Lets the chosen parameters so far go without a gradient in a step, as an expert may. For any other
    /// that is an error.
    pub fn allow_unused(&mut self, chosen: impl Fn(&str) -> bool) {
        self.chosen(chosen).into_iter().for_each(|param| self.units.expect_gradient(param, None));
    }

    /// The description to build a strategy from.
    pub fn units(&self) -> Units {
        self.units.clone()
    }

    fn chosen(&self, chosen: impl Fn(&str) -> bool) -> Vec<ParamId> {
        self.units.params().iter().filter(|param| chosen(param.name())).map(Param::id).collect()
    }

    fn add<M>(&mut self, name: String, is_whole: bool, build: Arc<Build<M>>) -> Result<Block<M>> {
        let mut spec = BlockSpec { name, is_whole, units: Vec::new(), tensors: HashMap::new() };
        if !is_whole && self.modules.contains_key(&spec.name) {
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
        if self.buffer_names.iter().any(|suffix| name.ends_with(suffix)) {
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
            *self.modules.entry(module.into()).or_insert_with(|| self.units.add_unit(module));
        let param = self.units.add_param(unit, name, shape.dims(), init);
        self.units.expect_gradient(param, Some(LOST_GRADIENT));
        TensorSpec { source: Source::Param(param), shape }
    }
}

/// Notes what a constructor asks for.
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
        let known = blueprint.known.get(name).cloned();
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
            spec.units.extend((!spec.units.contains(&unit)).then_some(unit));
        }
        blueprint.known.insert(name.into(), entry.clone());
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

/// candle's generator cannot be seeded, so values come from ours.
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
