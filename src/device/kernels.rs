//! The library's kernels. Each checks its operands, then runs where they are.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::threads::by_pieces;
use super::{DType, View, ViewMut, cpu, on_gpu, threads};
use crate::error::{Result, ensure};

/// How random numbers become initial values.
#[derive(Clone, Copy)]
pub(crate) enum Distribution {
    Constant(f32),
    Uniform { bound: f32 },
    Normal { std: f32 },
}

/// The scalars of one AdamW step, worked out once on the host.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AdamWStep {
    pub gradient_scale: f32,
    /// 1 - lr * weight_decay
    pub decay: f32,
    pub one_minus_beta1: f32,
    pub beta2: f32,
    pub one_minus_beta2: f32,
    /// lr / (1 - beta1 ^ t)
    pub step_size: f32,
    /// 1 / sqrt(1 - beta2 ^ t)
    pub correction: f32,
    pub eps: f32,
}

/// The scalars of one SGD step.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SgdStep {
    pub gradient_scale: f32,
    pub lr: f32,
    pub weight_decay: f32,
    pub momentum: f32,
    /// The share of the gradient that is added to the velocity: 1 - dampening, or 1 in the first step.
    pub intake: f32,
    pub nesterov: bool,
}

impl SgdStep {
    /// `weights -= lr * (gradient_scale * gradient + weight_decay * weights)`
    pub fn plain(lr: f32, gradient_scale: f32, weight_decay: f32) -> Self {
        Self { gradient_scale, lr, weight_decay, momentum: 0.0, intake: 1.0, nesterov: false }
    }
}

/// The statistics of a step's gradients. Kernels take them as the first elements of an `f64` view.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct GradientStats {
    /// The true norm before the last clip.
    pub norm: f64,
    /// The true gradients are this times the stored ones. NaN means that the step must be skipped.
    pub scale: f64,
    pub samples: f64,
    /// The sum of the stored gradients' squares.
    pub squares: f64,
}

impl GradientStats {
    pub const LEN: usize = size_of::<Self>() / size_of::<f64>();

    fn of(view: ViewMut<'_>) -> Result<&mut Self> {
        let values = view.slice(0..Self::LEN)?.into_slice::<f64>()?;
        Ok(&mut bytemuck::cast_slice_mut(values)[0])
    }
}

pub(crate) fn alike(first: View<'_>, others: &[View<'_>]) -> Result<()> {
    for other in others {
        let same = first.len() == other.len() && first.dtype() == other.dtype();
        ensure!(same, "expected {first}, but got {other}");
    }
    Ok(())
}

pub(crate) fn copy(to: ViewMut<'_>, from: View<'_>) -> Result<()> {
    alike(to.view(), &[from])?;
    on_gpu!(to.view(), stream => super::cuda::copy(to, from, stream));
    on_gpu!(from, stream => super::cuda::copy(to, from, stream));
    to.into_host_bytes()?.copy_from_slice(from.host_bytes()?);
    Ok(())
}

pub(crate) fn zero(data: ViewMut<'_>) -> Result<()> {
    on_gpu!(data.view(), stream => stream.zero(stream.operand(data.view())?));
    data.into_host_bytes()?.fill(0);
    Ok(())
}

/// Fills `data` with the random values of the sequence `key`, from index `first` on. Each depends on `key`
/// and its index alone.
pub(crate) fn draw(
    data: ViewMut<'_>,
    distribution: Distribution,
    key: u64,
    first: usize,
) -> Result<()> {
    on_gpu!(data.view(), stream => stream.draw(data, distribution, key, first));
    cpu::draw(data.into_slice()?, distribution, key, first as u64);
    Ok(())
}

pub(crate) fn add(sum: ViewMut<'_>, term: View<'_>) -> Result<()> {
    alike(sum.view(), &[term])?;
    on_gpu!(term, stream => stream.add(sum, term));
    match term.dtype() {
        DType::BF16 => by_pieces(sum.into_slice()?, term.as_slice()?, cpu::add_bf16),
        _ => by_pieces(sum.into_slice()?, term.as_slice()?, cpu::add),
    }
    Ok(())
}

pub(crate) fn scale(data: ViewMut<'_>, factor: f32) -> Result<()> {
    on_gpu!(data.view(), stream => stream.scale(data, factor));
    match data.dtype() {
        DType::BF16 => cpu::scale_bf16(data.into_slice()?, factor),
        _ => cpu::scale(data.into_slice()?, factor),
    }
    Ok(())
}

/// `to = from / divisor`, from `f32` to a 16-bit float or back.
pub(crate) fn cast(to: ViewMut<'_>, from: View<'_>, divisor: f32) -> Result<()> {
    ensure!(to.len() == from.len(), "cannot cast {from} to {}", to.view());
    on_gpu!(from, stream => stream.cast((stream.operand(to.view())?, to.dtype()), (stream.operand(from)?, from.dtype()), divisor.into()));
    match (to.dtype(), from.dtype()) {
        (DType::BF16, _) => by_pieces(to.into_slice::<bf16>()?, from.as_slice()?, |to, from| {
            cpu::narrow(to, from, divisor)
        }),
        (DType::F16, _) => by_pieces(to.into_slice::<f16>()?, from.as_slice()?, |to, from| {
            cpu::narrow(to, from, divisor)
        }),
        (_, DType::BF16) => by_pieces(to.into_slice()?, from.as_slice::<bf16>()?, |to, from| {
            cpu::widen(to, from, divisor)
        }),
        _ => by_pieces(to.into_slice()?, from.as_slice::<f16>()?, |to, from| {
            cpu::widen(to, from, divisor)
        }),
    }
    Ok(())
}

/// Adds the squares of f32 `values` to the first element of the f64 `total`.
pub(crate) fn add_squares(total: ViewMut<'_>, values: View<'_>) -> Result<()> {
    on_gpu!(values, stream => stream.add_squares(total, values));
    total.slice(0..1)?.into_slice::<f64>()?[0] += cpu::sum_of_squares(values.as_slice()?);
    Ok(())
}

/// Sets the scale of [`GradientStats`] to one over their samples.
pub(crate) fn average_over_samples(stats: ViewMut<'_>) -> Result<()> {
    on_gpu!(stats.view(), stream => stream.average_over_samples(stats));
    let stats = GradientStats::of(stats)?;
    stats.scale = stats.samples.recip();
    Ok(())
}

/// Sets the norm of [`GradientStats`], and lowers their scale so that it comes to at most `max_norm`.
/// If the norm is not finite, the scale becomes NaN, whatever `max_norm` is.
pub(crate) fn clip(stats: ViewMut<'_>, max_norm: f32) -> Result<()> {
    on_gpu!(stats.view(), stream => stream.clip(stats, max_norm));
    cpu::clip(GradientStats::of(stats)?, max_norm);
    Ok(())
}

/// Finds the pieces of an f32 `gradient` that hold an infinity or a NaN.
///
/// `stats` begins with [`GradientStats`], and nothing is read or written if their `squares` are finite.
/// `pieces` holds i64 triples `(start, end, slot)`, and `stats[slot]` becomes 1 if `gradient[start..end]`
/// has such a value. A triple is ignored unless its range is in `gradient` and its slot is in the rest of `stats`.
#[allow(dead_code)]
pub(crate) fn mark_non_finite(
    stats: ViewMut<'_>,
    gradient: View<'_>,
    pieces: View<'_>,
) -> Result<()> {
    ensure!(stats.len() >= GradientStats::LEN, "{} are too few for statistics", stats.view());
    ensure!(pieces.len().is_multiple_of(3), "{pieces} are not triples");
    on_gpu!(gradient, stream => stream.mark_non_finite(stats, gradient, pieces));
    let pieces = pieces.as_slice::<i64>()?.as_chunks().0;
    cpu::mark_non_finite(stats.into_slice()?, gradient.as_slice()?, pieces);
    Ok(())
}

/// The gradients' scale for an optimizer on the CPU, or `None` if the update must be skipped.
fn scale_on_host(given: f32, stored: Option<View<'_>>) -> Result<Option<f32>> {
    let Some(stored) = stored else { return Ok(Some(given)) };
    let scale = stored.slice(0..1)?.as_slice::<f64>()?[0];
    Ok((!scale.is_nan()).then_some(scale as f32))
}

/// A `stored_scale` is one `f64` on the weights' device, which replaces the step's `gradient_scale`. If it
/// is NaN, neither the weights nor the state change.
pub(crate) fn adamw(
    weights: ViewMut<'_>,
    gradient: View<'_>,
    mean: ViewMut<'_>,
    variance: ViewMut<'_>,
    mut step: AdamWStep,
    stored_scale: Option<View<'_>>,
) -> Result<()> {
    alike(gradient, &[weights.view(), mean.view(), variance.view()])?;
    on_gpu!(gradient, stream => stream.adamw(weights, gradient, mean, variance, step, stored_scale));
    let Some(scale) = scale_on_host(step.gradient_scale, stored_scale)? else { return Ok(()) };
    step.gradient_scale = scale;
    let state = [weights.into_slice()?, mean.into_slice()?, variance.into_slice()?];
    threads::by_rows(gradient.len(), state, [gradient.as_slice()?], |_, state, [gradient]| {
        let [weights, mean, variance] = state;
        cpu::adamw(weights, gradient, mean, variance, step);
    });
    Ok(())
}

/// `stored_scale` is as for [`adamw`].
pub(crate) fn sgd(
    weights: ViewMut<'_>,
    gradient: View<'_>,
    velocity: Option<ViewMut<'_>>,
    mut step: SgdStep,
    stored_scale: Option<View<'_>>,
) -> Result<()> {
    alike(gradient, &[weights.view(), velocity.as_ref().map_or(gradient, ViewMut::view)])?;
    on_gpu!(gradient, stream => stream.sgd(weights, gradient, velocity, step, stored_scale));
    let Some(scale) = scale_on_host(step.gradient_scale, stored_scale)? else { return Ok(()) };
    step.gradient_scale = scale;
    let velocity = velocity.map(ViewMut::into_slice).transpose()?;
    cpu::sgd(weights.into_slice()?, gradient.as_slice()?, velocity, step);
    Ok(())
}
