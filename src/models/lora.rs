//! Low-rank adapters on the decoder's linear layers, and merging them into its weights.

use super::Decoder;
use crate::device::DType;
use crate::error::{Result, ensure, error};
use crate::hsdp::{Hsdp, HsdpConfig};
use crate::model::{DataParallel, Grads, Init, Param, Params, Units};
use crate::nn::{ContextParallel, Dropout, Linear, LoraLinear, Matrix, Randomness};

/// The settings of LoRA, with PEFT's meanings and defaults.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// PEFT's `r`.
    pub rank: usize,
    /// An adapter's output is scaled by `alpha / rank`. The default is 8.
    pub alpha: f64,
    /// The probability of dropout on an adapter's input. The default is 0.
    pub dropout: f64,
    /// The ends of the names of the layers that get an adapter, or [`ALL_LINEAR`](Self::ALL_LINEAR). The default is `q_proj`
    /// and `v_proj`.
    pub targets: Vec<String>,
}

impl Lora {
    /// The target that stands for all linear layers but the head.
    pub const ALL_LINEAR: &str = "all-linear";
    /// The last part of the name of each of those.
    pub const LINEARS: [&str; 7] =
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
    /// The highest rank.
    pub(crate) const MAX_RANK: usize = 1 << 14;

    /// Adapters of this rank.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 8.0,
            dropout: 0.0,
            targets: ["q_proj", "v_proj"].map(String::from).into(),
        }
    }

    /// Whether a target names this layer.
    pub(crate) fn names(target: &str, layer: &str) -> bool {
        let start = layer.strip_suffix(target);
        target == Self::ALL_LINEAR
            || start.is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

impl Decoder {
    /// Freezes all of the decoder's `units`, and adds trainable adapters to them. To keep a frozen weight in bf16, also call
    /// [`Units::freeze_as`].
    pub fn with_lora(mut self, units: &mut Units, lora: &Lora) -> Result<Self> {
        let Lora { rank, alpha, dropout, targets } = lora;
        ensure!(
            (1..=Lora::MAX_RANK).contains(rank),
            "LoRA's rank must be from 1 to {}, not {rank}",
            Lora::MAX_RANK
        );
        let mut linears =
            Vec::from_iter(self.layers.iter_mut().flat_map(|layer| layer.linears_mut()));
        ensure!(
            linears.iter().all(|linear| linear.adapted.is_none()),
            "the decoder has adapters already"
        );
        ensure!(!targets.is_empty(), "LoRA needs at least one target");
        for target in targets {
            ensure!(
                linears.iter().any(|linear| Lora::names(target, &linear.name)),
                "LoRA's target {target:?} is not implemented; these are: {}, or {}",
                Lora::LINEARS.join(", "),
                Lora::ALL_LINEAR
            );
        }
        for param in Vec::from_iter(units.params().iter().map(Param::id)) {
            units.freeze(param);
        }
        linears.retain(|linear| targets.iter().any(|target| Lora::names(target, &linear.name)));
        for Adaptable { name, base, adapted } in linears {
            let layer = LoraLinear::new(units, name, *base, *rank, *alpha as f32)?;
            let mask = Dropout::new(name, *dropout as f32)?;
            *adapted = Some(if *dropout > 0.0 { layer.with_dropout(mask) } else { layer });
        }
        self.has_dropout = *dropout > 0.0;
        Ok(self)
    }

    /// A frozen copy of the model without adapters, whose weights have the adapters' products added, to
    /// [export](crate::checkpoint::Export). The sums are taken in `f32`, and kept as `F32` or `BF16`. It is a collective.
    pub fn merge(&self, model: &impl DataParallel, dtype: DType) -> Result<Hsdp> {
        let linears = self.layers.iter().flat_map(|layer| layer.linears());
        let adapted =
            Vec::from_iter(linears.filter_map(|it| Some((it.base.weight(), it.adapted?))));
        let is_adapter = |param: &Param| {
            adapted.iter().flat_map(|(_, it)| it.adapter()).any(|half| half.weight() == param.id())
        };
        let (mut units, mut copies) = (Units::new(), Vec::new());
        for unit in model.units().units() {
            let copied_unit = units.add_unit(&unit.name);
            // A pipeline rank's first stage has that rank's number.
            unit.holders
                .iter()
                .for_each(|&rank| self.pipeline.assign(&mut units, rank, copied_unit));
            let params = unit.params.iter().map(|&index| &model.units().params()[index]);
            for param in params.filter(|param| !is_adapter(param)) {
                let copy = units.add_param(
                    copied_unit,
                    param.name(),
                    param.global_shape(),
                    Init::Constant(0.0),
                );
                units.freeze_as(copy, dtype);
                if let Some(group) = self.tensor.group() {
                    units.place(copy, param.placement(), group);
                }
                copies.push((param.id(), copy));
            }
        }

        ContextParallel::new(&self.mesh, &mut units);
        let merged = Hsdp::new(model.mesh(), units, HsdpConfig::default())?;
        let read = |param| {
            let values = model.read(param)?;
            let rows = values.shape()[0];
            let flat =
                values.as_slice().ok_or_else(|| error!(Invalid, "a weight is not row-major"))?;
            Matrix::from_slice(model.mesh().device(), [rows, flat.len() / rows], flat)
        };
        for (param, copy) in copies {
            let mut weight = read(param)?;
            if let Some((_, layer)) = adapted.iter().find(|(base, _)| *base == param) {
                let [down, up] = layer.adapter().map(|half| read(half.weight()));
                let mut up = up?;
                up.scale(layer.scale())?;
                weight.add_product(&up, &down?)?;
            }
            merged.write(copy, weight.view())?;
        }
        Ok(merged)
    }
}

/// A linear layer that may have an adapter.
#[derive(Clone, Debug)]
pub(super) struct Adaptable {
    name: String,
    pub base: Linear,
    adapted: Option<LoraLinear>,
}

/// What all the linear layers of a layer compute with.
#[derive(Clone, Copy)]
pub(super) struct LinearContext<'a> {
    pub params: &'a Params,
    /// With none, nothing is dropped.
    pub randomness: Option<&'a Randomness>,
}

impl Adaptable {
    pub fn new(name: String, base: Linear) -> Self {
        Self { name, base, adapted: None }
    }

    pub fn forward(
        &self,
        LinearContext { params, randomness }: LinearContext<'_>,
        x: &Matrix,
    ) -> Result<Matrix> {
        match &self.adapted {
            Some(adapted) => adapted.forward(params, x, randomness),
            None => self.base.forward(params, x),
        }
    }

    pub fn backward(
        &self,
        LinearContext { params, randomness }: LinearContext<'_>,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
    ) -> Result<Matrix> {
        match &self.adapted {
            Some(adapted) => adapted.backward(params, grads, x, dy, randomness),
            None => self.base.backward(params, grads, x, dy),
        }
    }

    pub fn backward_adding(
        &self,
        LinearContext { params, randomness }: LinearContext<'_>,
        grads: &mut Grads<'_>,
        [x, dy]: [&Matrix; 2],
        dx: &mut Matrix,
    ) -> Result<()> {
        match &self.adapted {
            Some(adapted) => adapted.backward_adding(params, grads, x, dy, dx, randomness),
            None => self.base.backward_adding(params, grads, x, dy, dx),
        }
    }
}
