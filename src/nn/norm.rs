//! RMS norm and layer norm. Their CUDA twins are in `norm.cu`.
//!
//! Backward works a row's mean and scale out again, which costs less than keeping them.

use super::convert::{Converted, in_f32};
#[cfg(feature = "cuda")]
use super::cuda;
use super::sum_tree::CHUNK;
use super::{Matrix, kernels, math};
use crate::device::kernels::alike;
use crate::device::{DType, View, ViewMut, on_gpu, threads, vectorised};
use crate::error::{Result, ensure};
use crate::model::{Grads, Init, ParamId, Params, UnitId, Units, Write};

/// Divides each row by its root mean square, and multiplies it by a weight, as `torch.nn.RMSNorm`.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    norm: Normalization,
    weight: ParamId,
    per_head: bool,
}

impl RmsNorm {
    /// Declares `{name}.weight`, of `width` ones. `eps` is added to the mean square.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, width: usize, eps: f32) -> Self {
        let weight = units.add_param(unit, format!("{name}.weight"), [width], Init::Constant(1.0));
        Self { norm: Normalization { width, eps, centred: false }, weight, per_head: false }
    }

    /// The same layer for rows that hold several heads of its width, each of which it normalises alone.
    #[must_use]
    pub fn per_head(self) -> Self {
        Self { per_head: true, ..self }
    }

    /// The weight's id.
    pub fn weight(&self) -> ParamId {
        self.weight
    }

    /// Normalises each row.
    pub fn forward(&self, params: &Params, x: &Matrix) -> Result<Matrix> {
        let mut y = self.expect_input(x).and_then(|()| x.blank_like())?;
        self.norm.forward(y.view_mut(), x.view(), params.get(self.weight)?, None).map(|()| y)
    }

    /// Writes the weight's gradient, and returns the gradient of `x`.
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
    ) -> Result<Matrix> {
        self.expect_input(x)?;
        self.norm.backward_of_layer(params, grads, self.weight, x, dy)
    }

    fn expect_input(&self, x: &Matrix) -> Result<()> {
        let [rows, columns] = x.shape();
        if !self.per_head {
            return x.expect([rows, self.norm.width], "the input of an RMS norm");
        }
        let width = self.norm.width;
        ensure!(columns.is_multiple_of(width), "{x:?} does not have whole heads of width {width}");
        Ok(())
    }
}

/// Gives each row the mean 0 and the variance 1, then a weight and a bias, as `torch.nn.LayerNorm`.
#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    norm: Normalization,
    weight: ParamId,
    bias: ParamId,
}

impl LayerNorm {
    /// Declares `{name}.weight`, of `width` ones, and `{name}.bias`, of zeros. `eps` is added to the variance.
    pub fn new(units: &mut Units, unit: UnitId, name: &str, width: usize, eps: f32) -> Self {
        Self {
            norm: Normalization { width, eps, centred: true },
            weight: units.add_param(unit, format!("{name}.weight"), [width], Init::Constant(1.0)),
            bias: units.add_param(unit, format!("{name}.bias"), [width], Init::Constant(0.0)),
        }
    }

    /// The weight's id.
    pub fn weight(&self) -> ParamId {
        self.weight
    }

    /// The bias's id.
    pub fn bias(&self) -> ParamId {
        self.bias
    }

    /// Normalises each row.
    pub fn forward(&self, params: &Params, x: &Matrix) -> Result<Matrix> {
        let mut y = self.expect_input(x).and_then(|()| x.blank_like())?;
        let (weight, bias) = (params.get(self.weight)?, params.get(self.bias)?);
        self.norm.forward(y.view_mut(), x.view(), weight, Some(bias)).map(|()| y)
    }

    /// Writes the parameters' gradients, and returns the gradient of `x`.
    pub fn backward(
        &self,
        params: &Params,
        grads: &mut Grads<'_>,
        x: &Matrix,
        dy: &Matrix,
    ) -> Result<Matrix> {
        self.expect_input(x)?;
        let dx = self.norm.backward_of_layer(params, grads, self.weight, x, dy)?;
        if grads.wants(self.bias)? {
            kernels::add_rows(grads.add_to(self.bias)?, dy.into())?;
        }
        Ok(dx)
    }

    fn expect_input(&self, x: &Matrix) -> Result<()> {
        x.expect([x.shape()[0], self.norm.width], "the input of a layer norm")
    }
}

/// What both norms compute, on flat operands. Each `width` elements are a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Normalization {
    pub width: usize,
    pub eps: f32,
    /// Whether the row's mean is subtracted.
    pub centred: bool,
}

impl Normalization {
    pub fn forward(
        self,
        y: ViewMut<'_>,
        x: View<'_>,
        weight: View<'_>,
        bias: Option<View<'_>>,
    ) -> Result<()> {
        let (rows, weight) = (self.rows(x, &[y.view()])?, self.widened(weight)?);
        let bias = bias.map(|bias| self.widened(bias)).transpose()?;
        let (weight, bias) = (weight.view(), bias.as_ref().map(Converted::view));
        on_gpu!(x, stream => cuda::norm(stream, self, y, x, weight, bias));
        let (weight, bias) = (weight.as_slice()?, bias.map(View::as_slice).transpose()?);
        in_f32(([y], Write::Fill), [x], |y, x| {
            threads::by_rows(rows, y, x, |_, [y], [x]| normalise(self, y, x, weight, bias));
            Ok(())
        })
    }

    /// Writes `dx`, and adds to the `f32` gradient of the weight if there is one.
    pub fn backward(
        self,
        dx: ViewMut<'_>,
        d_weight: Option<ViewMut<'_>>,
        inputs @ [x, dy]: [View<'_>; 2],
        weight: View<'_>,
    ) -> Result<()> {
        let (rows, weight) = (self.rows(x, &[dx.view(), dy])?, self.widened(weight)?);
        // A row for each chunk of rows, as the first level of the tree that sums the weight's gradient.
        let mut sums = Matrix::blank(&x.device(), DType::F32, [rows.div_ceil(CHUNK), self.width])?;
        self.backward_by_chunks(dx, sums.view_mut(), inputs, weight.view())?;
        d_weight.map_or(Ok(()), |d_weight| kernels::add_rows(d_weight, (&sums).into()))
    }

    fn backward_by_chunks(
        self,
        dx: ViewMut<'_>,
        sums: ViewMut<'_>,
        inputs: [View<'_>; 2],
        weight: View<'_>,
    ) -> Result<()> {
        on_gpu!(weight, stream => cuda::norm_backward(stream, self, dx, sums, inputs, weight));
        let (weight, chunk) = (weight.as_slice()?, CHUNK * self.width);
        in_f32(([dx, sums], Write::Fill), inputs, |[dx, sums], [x, dy]| {
            let outputs = dx.chunks_mut(chunk).zip(sums.chunks_mut(self.width));
            let tasks = outputs.zip(x.chunks(chunk).zip(dy.chunks(chunk)));
            threads::for_each(tasks, |((dx, sum), (x, dy))| {
                normalise_backward(self, dx, sum, x, dy, weight);
            });
            Ok(())
        })
    }

    fn backward_of_layer(
        self,
        params: &Params,
        grads: &mut Grads<'_>,
        weight: ParamId,
        x: &Matrix,
        dy: &Matrix,
    ) -> Result<Matrix> {
        dy.expect_like(x, "the gradient of a norm's output")?;
        let (mut dx, values) = (x.blank_like()?, params.get(weight)?);
        let d_weight = if grads.wants(weight)? { Some(grads.add_to(weight)?) } else { None };
        self.backward(dx.view_mut(), d_weight, [x.view(), dy.view()], values).map(|()| dx)
    }

    /// Checks the operands, and counts their rows.
    fn rows(self, x: View<'_>, others: &[View<'_>]) -> Result<usize> {
        let Self { width, eps, .. } = self;
        ensure!(eps >= 0.0, "a norm's eps must be at least 0, not {eps}");
        ensure!(width > 0 && x.len().is_multiple_of(width), "{x} do not make rows of {width}");
        alike(x, others).map(|()| x.len() / width)
    }

    fn widened(self, parameter: View<'_>) -> Result<Converted<'_>> {
        kernels::holds(parameter, [1, self.width])?;
        Converted::new(parameter, DType::F32)
    }

    /// A row is normalised as `(x - mean) * scale`.
    #[inline(always)]
    fn mean_and_scale(self, x: &[f32]) -> (f32, f32) {
        let mean = if self.centred { math::sum([x], |[x]| x) / self.width as f32 } else { 0.0 };
        let squares = math::sum([x], |[x]| (x - mean) * (x - mean));
        (mean, (squares / self.width as f32 + self.eps).sqrt().recip())
    }
}

vectorised! {
    fn normalise(norm: Normalization, y: &mut [f32], x: &[f32], weight: &[f32], bias: Option<&[f32]>) {
        for (y, x) in y.chunks_exact_mut(norm.width).zip(x.chunks_exact(norm.width)) {
            let (mean, scale) = norm.mean_and_scale(x);
            for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
                *y = (x - mean) * scale * weight;
            }
            for (y, bias) in y.iter_mut().zip(bias.unwrap_or_default()) {
                *y += bias;
            }
        }
    }

    /// Sets `d_weight` to the sum over these rows.
    fn normalise_backward(norm: Normalization, dx: &mut [f32], d_weight: &mut [f32], x: &[f32], dy: &[f32], weight: &[f32]) {
        let Normalization { width, centred, .. } = norm;
        d_weight.fill(0.0);
        for (dx, (x, dy)) in dx.chunks_exact_mut(width).zip(x.chunks_exact(width).zip(dy.chunks_exact(width))) {
            let (mean, scale) = norm.mean_and_scale(x);
            // The parts of the gradient that would only change the row's mean and its length.
            let shift = if centred { math::sum([dy, weight], |[dy, weight]| dy * weight) / width as f32 } else { 0.0 };
            let stretch = math::sum([dy, weight, x], |[dy, weight, x]| dy * weight * (x - mean)) * scale / width as f32;
            for ((((dx, d_weight), x), dy), weight) in dx.iter_mut().zip(&mut *d_weight).zip(x).zip(dy).zip(weight) {
                let normalised = (x - mean) * scale;
                *dx = (dy * weight - shift - normalised * stretch) * scale;
                *d_weight += dy * normalised;
            }
        }
    }
}
