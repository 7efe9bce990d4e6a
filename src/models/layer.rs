//! One layer of the decoder:
//!
//! ```text
//! middle = x + output(attention(rotary(query(norm(x))), rotary(key(norm(x))), value(norm(x))))
//! y = middle + down(silu(gate(norm(middle))) * up(norm(middle)))
//! ```
//!
//! Forward keeps the results of products and of attention. Backward computes the norms and SwiGLU again, which takes
//! about 1% of its time, and spares a third of the memory.
//!
//! Under tensor parallelism `x`, `middle` and `y` have only a rank's own tokens. Under context parallelism a rank's queries
//! meet the keys and values of all ranks. What is gathered is not kept either, so backward gathers it again.

use super::Architecture;
use super::lora::Adaptable;
use super::positions::Positions;
use crate::error::Result;
use crate::model::{Grads, Init, Params, UnitId, Units};
use crate::nn::{Attended, Linear, Matrix, RmsNorm, SplitHeads, SwiGlu, TensorParallel};

#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub unit: UnitId,
    attention_norm: RmsNorm,
    /// For the queries, the keys and the values.
    projections: [Projection; 3],
    heads: SplitHeads,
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
    pub fn new(
        units: &mut Units,
        model: &Architecture,
        index: usize,
        tensor: &TensorParallel,
    ) -> Result<Self> {
        let (name, kind) = (format!("model.layers.{index}"), model.layers[index]);
        let Architecture { width, mlp_width, heads, key_heads, head_width, eps, .. } = *model;
        let unit = units.add_unit(&name);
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
                is_query: letter == 'q',
            }
        };
        let layer = Self {
            unit,
            attention_norm: norm(units, "input_layernorm", width),
            projections: [('q', heads), ('k', key_heads), ('v', key_heads)]
                .map(|(letter, heads)| projection(units, letter, heads)),
            heads: tensor.heads(kind.attention)?,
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
        };
        let [query, key, value, output, gate, up, down] = layer.linears().map(|linear| linear.base);
        layer.heads.split(units, [query, key, value, output]);
        tensor.column(units, gate, 1);
        tensor.column(units, up, 1);
        tensor.row(units, down, 1);
        Ok(layer)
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
        let normed = at.tensor.gather_owned(self.attention_norm.forward(params, &x)?)?;
        let [query, key, value] =
            self.projections.each_ref().map(|it| it.forward(params, &normed, &self.heads, at));
        let mut qkv = [query?, key?, value?];
        drop(normed);
        for (new, earlier) in qkv[1..].iter_mut().zip(earlier.into_iter().flatten()) {
            new.matrix = earlier.stack(&new.matrix)?;
        }
        let attended = with_all_keys(&qkv, at, |inputs| {
            self.heads.attention().forward(inputs, &at.sequences)
        })?;
        let mut middle =
            at.tensor.reduce_scatter(self.output.forward(at.linear(params), attended.output())?)?;
        middle.add(&x)?;

        let normed = at.tensor.gather_owned(self.mlp_norm.forward(params, &middle)?)?;
        let (gate, up) = (
            self.gate.forward(at.linear(params), &normed)?,
            self.up.forward(at.linear(params), &normed)?,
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
        let mut y = at
            .tensor
            .reduce_scatter(self.down.forward(at.linear(params), &SwiGlu.forward(gate, up)?)?)?;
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
        let (Activations { x, qkv, attended, middle, gate, up }, linear) =
            (kept, at.linear(params));
        let d_middle = {
            let d_gated = self.down.backward(
                linear,
                grads,
                &SwiGlu.forward(&gate, &up)?,
                &*at.tensor.gather(dy)?,
            )?;
            let [d_gate, d_up] = SwiGlu.backward(&gate, &up, &d_gated)?;
            let normed = at.tensor.gather_owned(self.mlp_norm.forward(params, &middle)?)?;
            let mut d_normed = self.gate.backward(linear, grads, &normed, &d_gate)?;
            self.up.backward_adding(linear, grads, [&normed, &d_up], &mut d_normed)?;
            let mut d_middle = self.mlp_norm.backward(
                params,
                grads,
                &middle,
                &at.tensor.reduce_scatter(d_normed)?,
            )?;
            d_middle.add(dy).map(|()| d_middle)?
        };

        let d_attended = self.output.backward(
            linear,
            grads,
            attended.output(),
            &*at.tensor.gather(&d_middle)?,
        )?;
        let [d_queries, d_keys, d_values] = with_all_keys(&qkv, at, |inputs| {
            self.heads.attention().backward(inputs, &at.sequences, &attended, &d_attended)
        })?;
        let d_keys = at.context.reduce_scatter(d_keys)?;
        let d_qkv = [d_queries, d_keys, at.context.reduce_scatter(d_values)?];
        let normed = at.tensor.gather_owned(self.attention_norm.forward(params, &x)?)?;
        let mut d_normed = Matrix::zeros(x.device(), normed.shape())?.into_dtype(x.dtype())?;
        for ((projection, kept), dy) in self.projections.iter().zip(&qkv).zip(d_qkv) {
            let dy = projection.backward_to_heads(params, grads, kept, at, dy)?;
            let d_projected =
                if projection.is_query { dy } else { self.heads.select_backward(dy)? };
            projection.linear.backward_adding(
                linear,
                grads,
                [&normed, &d_projected],
                &mut d_normed,
            )?;
        }
        let mut dx = self.attention_norm.backward(
            params,
            grads,
            &x,
            &at.tensor.reduce_scatter(d_normed)?,
        )?;
        dx.add(&d_middle).map(|()| dx)
    }
}

/// Lends this rank's queries, with the keys and the values of all tokens.
fn with_all_keys<T>(
    [queries, keys, values]: &[Projected; 3],
    at: &Positions,
    attend: impl FnOnce([&Matrix; 3]) -> Result<T>,
) -> Result<T> {
    let keys = at.context.gather(&keys.matrix)?;
    let values = at.context.gather(&values.matrix)?;
    attend([&queries.matrix, &keys, &values])
}

/// The way from a layer's normalised input to its queries, its keys or its values.
#[derive(Clone, Debug)]
struct Projection {
    linear: Adaptable,
    norm: Option<RmsNorm>,
    rotates: bool,
    is_query: bool,
}

/// The queries, the keys or the values.
pub(super) struct Projected {
    pub matrix: Matrix,
    /// The input of the heads' norm, if there is one.
    before_norm: Option<Matrix>,
}

impl Projection {
    fn forward(
        &self,
        params: &Params,
        x: &Matrix,
        heads: &SplitHeads,
        at: &Positions,
    ) -> Result<Projected> {
        let projected = self.linear.forward(at.linear(params), x)?;
        let projected = if self.is_query { projected } else { heads.select(projected)? };
        let (values, before_norm) = match &self.norm {
            Some(norm) => (norm.forward(params, &projected)?, Some(projected)),
            None => (projected, None),
        };
        Ok(Projected {
            matrix: if self.rotates { at.rotary.forward(values)? } else { values },
            before_norm,
        })
    }

    /// Returns the gradient of this rank's heads, before their norm and their rotation.
    fn backward_to_heads(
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
