//! Momentum, orthogonalised by a Newton-Schulz iteration.

use super::fused::non_negative;
use super::{MatrixPiece, MatrixRule, WholeMatrix};
use crate::device::kernels::{self, SgdStep};
use crate::device::{View, ViewMut};
use crate::error::{Result, ensure};
use crate::model::Param;
use crate::nn::Matrix;

/// Muon, as `torch.optim.Muon`, but with the iteration in `f32`. It is for the matrices inside a model's blocks;
/// embeddings, the head and vectors belong to [`AdamW`](super::AdamW).
///
/// ```
/// use devicemesh::optim::{AdamW, AdamWConfig, Muon, MuonConfig};
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DataParallel, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
/// # let (mesh, mut units) = (DeviceMesh::new("cpu", [1], ["shard"])?, Units::new());
/// # let unit = units.add_unit("block");
/// let weight = units.add_param(unit, "weight", [4, 4], Init::Normal { std: 0.02 });
/// let bias = units.add_param(unit, "bias", [4], Init::Constant(0.0));
/// let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
///
/// let mut muon = Muon::new(&model, [weight], 0.02, MuonConfig::default())?;
/// let mut adamw = AdamW::for_params(&model, muon.other_params(), 3e-4, AdamWConfig::default())?;
/// # model.backward(unit, |_, grads| grads.add_to(bias)?.copy_from(&[1.0_f32; 4]))?;
/// muon.step(&model)?;
/// adamw.step(&model)?;
/// assert!(model.read(bias)?.sum() < 0.0);
/// # Ok::<(), devicemesh::Error>(())
/// ```
pub type Muon = WholeMatrix<MuonConfig>;

/// The settings of [`Muon`], with PyTorch's defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MuonConfig {
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    ns_coefficients: [f64; 3],
    ns_steps: u32,
    eps: f64,
    adjust_lr: AdjustLr,
}

/// The factor on [`Muon`]'s update of a matrix of r rows and c columns: PyTorch's `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AdjustLr {
    /// √max(1, r/c)
    #[default]
    Original,
    /// 0.2 √max(r, c), with which AdamW's rate and decay carry over.
    MatchRmsAdamW,
    /// √(r/c)
    SpectralUnclamped,
}

impl Default for MuonConfig {
    fn default() -> Self {
        Self {
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: [3.4445, -4.775, 2.0315],
            ns_steps: 5,
            eps: 1e-7,
            adjust_lr: AdjustLr::Original,
        }
    }
}

impl MuonConfig {
    /// The share of a weight that a step removes, per unit of learning rate; by default 0.1.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The decay of the gradient's running mean; by default 0.95.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether to use Nesterov's momentum, which is the default.
    #[must_use]
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// The polynomial of the iteration, aX + bXXᵀX + c(XXᵀ)²X; by default 3.4445, -4.775 and 2.0315.
    #[must_use]
    pub fn ns_coefficients(self, a: f64, b: f64, c: f64) -> Self {
        Self { ns_coefficients: [a, b, c], ..self }
    }

    /// How often the iteration runs, below 100; by default 5.
    #[must_use]
    pub fn ns_steps(self, ns_steps: u32) -> Self {
        Self { ns_steps, ..self }
    }

    /// The least norm by which a matrix is divided before the iteration; by default 1e-7.
    #[must_use]
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// How the update is scaled to the matrix's shape.
    #[must_use]
    pub fn adjust_lr(self, adjust_lr: AdjustLr) -> Self {
        Self { adjust_lr, ..self }
    }
}

impl MatrixRule for MuonConfig {
    const NAME: &str = "Muon";
    const SLOTS: &[&str] = &["momentum_buffer"];

    fn check(&self) -> Result<String> {
        let Self { momentum, ns_coefficients, ns_steps, eps, .. } = *self;
        ensure!(
            (0.0..1.0).contains(&momentum),
            "momentum must be at least 0 and below 1, not {momentum}"
        );
        ensure!(
            ns_coefficients.iter().all(|coefficient| coefficient.is_finite()),
            "ns_coefficients must be finite, not {ns_coefficients:?}"
        );
        ensure!(ns_steps < 100, "ns_steps must be below 100, not {ns_steps}");
        ensure!(eps > 0.0 && (eps as f32).is_normal(), "eps must be positive in f32, not {eps}");
        non_negative("weight_decay", self.weight_decay).map(|()| format!("{self:?}"))
    }

    /// With g = (1 - μ) gradient: B ← μB + g, and the input is g + μB, or B. That is SGD with momentum, stepping
    /// from zero at a rate of -1.
    fn prepare(&mut self, mut piece: MatrixPiece<'_>, mut input: ViewMut<'_>) -> Result<()> {
        let step = SgdStep {
            gradient_scale: piece.gradient_scale * (1.0 - self.momentum) as f32,
            lr: -1.0,
            weight_decay: 0.0,
            momentum: self.momentum as f32,
            intake: 1.0,
            nesterov: self.nesterov,
        };
        kernels::zero(input.view_mut())?;
        kernels::sgd(input, piece.gradient, piece.slots.pop(), step, None)
    }

    fn transform(&mut self, _: &Param, mut x: Matrix) -> Result<Matrix> {
        let [a, b, c] = self.ns_coefficients.map(|coefficient| coefficient as f32);
        x.scale(x.norm()?.max(self.eps).recip() as f32)?;
        // A tall matrix is worked on as its transpose would be, so that the Gram matrix is the smaller one.
        let is_tall = x.shape()[0] > x.shape()[1];
        for _ in 0..self.ns_steps {
            let gram =
                if is_tall { Matrix::product(x.t(), &x) } else { Matrix::product(&x, x.t()) }?;
            let mut polynomial = Matrix::product(&gram, &gram)?;
            polynomial.scale(c)?;
            polynomial.add(&scaled(gram, b)?)?;
            let mut next = scaled(x.try_clone()?, a)?;
            if is_tall {
                next.add_product(&x, &polynomial)
            } else {
                next.add_product(&polynomial, &x)
            }?;
            x = next;
        }
        Ok(x)
    }

    /// W ← W - lr (factor X + decay W)
    fn apply(&mut self, piece: MatrixPiece<'_>, result: View<'_>) -> Result<()> {
        let [rows, columns] = [0, 1].map(|axis| piece.param.global_shape()[axis] as f64);
        let factor = match self.adjust_lr {
            AdjustLr::Original => (rows / columns).max(1.0).sqrt(),
            AdjustLr::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
            AdjustLr::SpectralUnclamped => (rows / columns).sqrt(),
        };
        let step = SgdStep::plain(piece.lr as f32, factor as f32, self.weight_decay as f32);
        kernels::sgd(piece.weights, result, None, step, None)
    }
}

fn scaled(mut matrix: Matrix, factor: f32) -> Result<Matrix> {
    matrix.scale(factor).map(|()| matrix)
}
