//! One layer of the decoder:
//!
//! ```text
//! middle = x + output(attention(rotary(query(norm(x))), rotary(key(norm(x))), value(norm(x))))
//! y = middle + down(silu(gate(norm(middle))) * up(norm(middle)))
//! ```
//!
//! Forward keeps the results of products and of attention. Backward computes the norms and SwiGLU again, which takes
//! about 1% of its time, and spares a third of the memory.

use super::lora::{Adaptable, LinearContext};
use super::{Architecture, LayerKind};
use crate::device::Device;
use crate::error::Result;
use crate::model::{Grads, Init, Params, UnitId, Units};
use crate::nn::{
    Attended, Attention, Linear, Matrix, Randomness, RmsNorm, Rotary, Sequences, SwiGlu,
};

/// Where a batch's tokens are, which all layers need to know.
pub(super) struct Positions {
    pub sequences: Sequences,
    rotary: Rotary,
    /// For dropout, in training.
    pub randomness: Option<Randomness>,
}

impl Positions {
    pub fn new(device: &Device, architecture: &Architecture, sequences: Sequences) -> Result<Self> {
        Ok(Self {
            rotary: Rotary::new(device, &architecture.frequencies, sequences.positions())?,
            sequences,
            randomness: None,
        })
    }

    fn context<'a>(&'a self, params: &'a Params) -> LinearContext<'a> {
        LinearContext { params, randomness: self.randomness.as_ref() }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub unit: UnitId,
    attention_norm: RmsNorm,
    /// For the queries, the keys and the values.
    projections: [Projection; 3],
    attention: Attention,
    output: Adaptable,
    mlp_norm: RmsNorm,
    gate: Adaptable,
    up: Adaptable,
    down: Adaptable,
}

/// What a layer's backward needs from its forward.
pub(super) struct Activations {
    pub x: Matrix,
    pub qkv: [Projected; 3],
    attended: Attended,
    middle: Matrix,
    gate: Matrix,
    up: Matrix,
}

impl Layer {
    pub fn new(units: &mut Units, name: &str, model: &Architecture, kind: LayerKind) -> Self {
        let Architecture { width, mlp_width, heads, key_heads, head_width, eps, .. } = *model;
        let unit = units.add_unit(name);
        let norm = |units: &mut Units, part: &str, width| {
            RmsNorm::new(units, unit, &format!("{name}.{part}"), width, eps)
        };
        let linear = |units: &mut Units, part: &str, shape, has_bias: bool| {
            let (weight, bias) =
                (Init::Normal { std: model.init_std }, has_bias.then_some(Init::Constant(0.0)));
            let name = format!("{name}.{part}");
            let base = Linear::with_init(units, unit, &name, shape, weight, bias);
            Adaptable::new(name, base)
        };
        let projection = |units: &mut Units, letter: char, heads: usize| {
            let has_position = letter != 'v';
            Projection {
                linear: linear(
                    units,
                    &format!("self_attn.{letter}_proj"),
                    [width, heads * head_width],
                    model.qkv_bias,
                ),
                norm: (has_position && model.qk_norm).then(|| {
                    norm(units, &format!("self_attn.{letter}_norm"), head_width).per_head()
                }),
                rotates: has_position && kind.rotates,
            }
        };
        Self {
            unit,
            attention_norm: norm(units, "input_layernorm", width),
            projections: [('q', heads), ('k', key_heads), ('v', key_heads)]
                .map(|(letter, heads)| projection(units, letter, heads)),
            attention: kind.attention,
            output: linear(
                units,
                "self_attn.o_proj",
                [heads * head_width, width],
                model.output_bias,
            ),
            mlp_norm: norm(units, "post_attention_layernorm", width),
            gate: linear(units, "mlp.gate_proj", [width, mlp_width], model.mlp_bias),
            up: linear(units, "mlp.up_proj", [width, mlp_width], model.mlp_bias),
            down: linear(units, "mlp.down_proj", [mlp_width, width], model.mlp_bias),
        }
    }

    pub fn linears(&self) -> [&Adaptable; 7] {
        let [query, key, value] = self.projections.each_ref().map(|it| &it.linear);
        [query, key, value, &self.output, &self.gate, &self.up, &self.down]
    }

    pub fn linears_mut(&mut self) -> [&mut Adaptable; 7] {
        let [query, key, value] = self.projections.each_mut().map(|it| &mut it.linear);
        [query, key, value, &mut self.output, &mut self.gate, &mut self.up, &mut self.down]
    }

    /// All of forward but its last product, which backward does not need. `earlier` has the keys and values of the
    /// tokens before those of `x`, when text is generated.
    pub fn activations(
        &self,
        params: &Params,
        x: Matrix,
        at: &Positions,
        earlier: Option<&[Matrix; 2]>,
    ) -> Result<Activations> {
        let normed = self.attention_norm.forward(params, &x)?;
        let [query, key, value] =
            self.projections.each_ref().map(|it| it.forward(params, &normed, at));
        let mut qkv = [query?, key?, value?];
        for (new, earlier) in qkv[1..].iter_mut().zip(earlier.into_iter().flatten()) {
            new.matrix = earlier.stack(&new.matrix)?;
        }
        let attended =
            self.attention.forward(qkv.each_ref().map(|it| &it.matrix), &at.sequences)?;
        let mut middle = self.output.forward(at.context(params), attended.output())?;
        middle.add(&x)?;

        let normed = self.mlp_norm.forward(params, &middle)?;
        let (gate, up) = (
            self.gate.forward(at.context(params), &normed)?,
            self.up.forward(at.context(params), &normed)?,
        );
        Ok(Activations { x, qkv, attended, middle, gate, up })
    }

    /// The rest of forward.
    pub fn result(
        &self,
        params: &Params,
        Activations { middle, gate, up, .. }: &Activations,
        at: &Positions,
    ) -> Result<Matrix> {
        let mut y = self.down.forward(at.context(params), &SwiGlu.forward(gate, up)?)?;
        y.add(middle).map(|()| y)
    }

    /// Writes the parameters' gradients, and returns the gradient of the input.
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        kept: Activations,
        at: &Positions,
        dy: &Matrix,
    ) -> Result<Matrix> {
        let Activations { x, qkv, attended, middle, gate, up } = kept;
        let d_middle = {
            let d_gated =
                self.down.backward(at.context(params), grads, &SwiGlu.forward(&gate, &up)?, dy)?;
            let [d_gate, d_up] = SwiGlu.backward(&gate, &up, &d_gated)?;
            let normed = self.mlp_norm.forward(params, &middle)?;
            let mut d_normed = self.gate.backward(at.context(params), grads, &normed, &d_gate)?;
            self.up.backward_adding(at.context(params), grads, [&normed, &d_up], &mut d_normed)?;
            let mut d_middle = self.mlp_norm.backward(params, grads, &middle, &d_normed)?;
            d_middle.add(dy).map(|()| d_middle)?
        };

        let d_attended =
            self.output.backward(at.context(params), grads, attended.output(), &d_middle)?;
        let inputs = qkv.each_ref().map(|it| &it.matrix);
        let d_qkv = self.attention.backward(inputs, &at.sequences, &attended, &d_attended)?;
        let normed = self.attention_norm.forward(params, &x)?;
        let mut d_normed = Matrix::zeros(x.device(), x.shape())?.into_dtype(x.dtype())?;
        for ((projection, kept), dy) in self.projections.iter().zip(&qkv).zip(d_qkv) {
            let d_projected = projection.backward_to_linear(params, grads, kept, at, dy)?;
            projection.linear.backward_adding(
                at.context(params),
                grads,
                [&normed, &d_projected],
                &mut d_normed,
            )?;
        }
        let mut dx = self.attention_norm.backward(params, grads, &x, &d_normed)?;
        dx.add(&d_middle).map(|()| dx)
    }
}

/// The way from a layer's normalised input to its queries, its keys or its values.
#[derive(Clone, Debug)]
struct Projection {
    linear: Adaptable,
    norm: Option<RmsNorm>,
    rotates: bool,
}

/// The queries, the keys or the values.
pub(super) struct Projected {
    pub matrix: Matrix,
    /// The input of the heads' norm, if there is one.
    before_norm: Option<Matrix>,
}

impl Projection {
    fn forward(&self, params: &Params, x: &Matrix, at: &Positions) -> Result<Projected> {
        let projected = self.linear.forward(at.context(params), x)?;
        let (values, before_norm) = match &self.norm {
            Some(norm) => (norm.forward(params, &projected)?, Some(projected)),
            None => (projected, None),
        };
        Ok(Projected {
            matrix: if self.rotates { at.rotary.forward(values)? } else { values },
            before_norm,
        })
    }

    /// Returns the gradient of the linear layer's output.
    fn backward_to_linear(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        kept: &Projected,
        at: &Positions,
        dy: Matrix,
    ) -> Result<Matrix> {
        let dy = if self.rotates { at.rotary.backward(dy)? } else { dy };
        match self.norm.zip(kept.before_norm.as_ref()) {
            Some((norm, projected)) => norm.backward(params, grads, projected, &dy),
            None => Ok(dy),
        }
    }
}
