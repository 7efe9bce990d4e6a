//! The learning rate as a function of the step.

use std::f64::consts::PI;

use crate::error::{Result, ensure};

/// A schedule of the learning rate: an optional linear [warm-up](Self::warmup) to a peak, and then a rate
/// that stays there or decays to a [floor](Self::floor).
///
/// **Steps count from 0:** [`lr(n)`](Self::lr) is the rate of the update that follows `n` others. So a run of
/// `total_steps` updates, which include the warm-up, uses `lr(0)` to `lr(total_steps - 1)`. A warm-up starts
/// with a rate of 0, and `lr(warmup_steps)` is the peak. From `lr(total_steps)` on, the rate is the floor.
///
/// Within a run, these are the rates of the `transformers` function that each constructor names. A schedule has no
/// state, so a resumed run needs only its step. It gives the same bits on every host.
///
/// ```
/// use devicemesh::optim::{AdamW, AdamWConfig, LrSchedule};
/// # use devicemesh::model::{Init, Units};
/// # use devicemesh::{DeviceMesh, Hsdp, HsdpConfig};
/// # let mut units = Units::new();
/// # let unit = units.add_unit("only");
/// # units.add_param(unit, "weight", [1], Init::Constant(0.0));
/// # let model = Hsdp::new(&DeviceMesh::new("cpu", [1], ["shard"])?, units, HsdpConfig::default())?;
///
/// let schedule = LrSchedule::cosine(4e-4, 1000)?.warmup(100)?.floor(4e-5)?;
/// assert_eq!([0, 50, 100, 1000].map(|step| schedule.lr(step)), [0.0, 2e-4, 4e-4, 4e-5]);
///
/// let mut optimizer = AdamW::new(&model, schedule.lr(0), AdamWConfig::default())?;
/// for step in 0..1000 {
///     optimizer.set_lr(schedule.lr(step))?;
///     // Forward, backward, and the optimizer's step.
/// }
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LrSchedule {
    peak: f64,
    floor: f64,
    warmup_steps: u64,
    curve: Curve,
}

/// What follows the warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Curve {
    Constant,
    Linear { total_steps: u64 },
    Cosine { total_steps: u64 },
    WarmupStableDecay { total_steps: u64, decay_steps: u64 },
}

impl LrSchedule {
    /// The rate stays at `lr`, as in `get_constant_schedule_with_warmup`.
    pub fn constant(lr: f64) -> Result<Self> {
        Self::new(lr, Curve::Constant)
    }

    /// The rate falls from `peak` in a straight line, as in `get_linear_schedule_with_warmup`.
    pub fn linear(peak: f64, total_steps: u64) -> Result<Self> {
        Self::new(peak, Curve::Linear { total_steps })
    }

    /// The rate falls from `peak` along half a cosine wave, as in `get_cosine_schedule_with_warmup`, and with
    /// a floor as in `get_cosine_with_min_lr_schedule_with_warmup`. Unlike those, it never rises again.
    pub fn cosine(peak: f64, total_steps: u64) -> Result<Self> {
        Self::new(peak, Curve::Cosine { total_steps })
    }

    /// The rate stays at `peak`, and falls along half a cosine wave in the last `decay_steps`, as in
    /// `get_wsd_schedule`. As there, the warm-up of this schedule starts at the floor, and not at 0.
    pub fn warmup_stable_decay(peak: f64, total_steps: u64, decay_steps: u64) -> Result<Self> {
        ensure!(
            decay_steps <= total_steps,
            "decay_steps is {decay_steps}, which is more than the {total_steps} total_steps"
        );
        Self::new(peak, Curve::WarmupStableDecay { total_steps, decay_steps })
    }

    fn new(peak: f64, curve: Curve) -> Result<Self> {
        ensure!(
            peak.is_finite() && peak >= 0.0,
            "a schedule's peak learning rate must be finite and at least 0, not {peak}"
        );
        let schedule = Self { peak, floor: 0.0, warmup_steps: 0, curve };
        ensure!(schedule.total_steps() != Some(0), "a schedule's total_steps must be at least 1");
        Ok(schedule)
    }

    /// Makes the first `steps` rise to the peak in a straight line. By default there are none.
    pub fn warmup(self, steps: u64) -> Result<Self> {
        match self.curve {
            Curve::Constant => {}
            Curve::Linear { total_steps } | Curve::Cosine { total_steps } => {
                ensure!(
                    steps <= total_steps,
                    "a warmup of {steps} steps does not fit in {total_steps} total_steps"
                );
            }
            Curve::WarmupStableDecay { total_steps, decay_steps } => {
                ensure!(
                    steps <= total_steps - decay_steps,
                    "a warmup of {steps} steps and {decay_steps} decay_steps do not fit in {total_steps} total_steps"
                );
            }
        }
        Ok(Self { warmup_steps: steps, ..self })
    }

    /// Makes the decay end at the rate `lr`, which is 0 by default.
    pub fn floor(self, lr: f64) -> Result<Self> {
        ensure!(
            self.curve != Curve::Constant,
            "a constant schedule does not decay, so it has no floor"
        );
        ensure!(
            (0.0..=self.peak).contains(&lr),
            "a schedule's floor must be between 0 and its peak of {}, not {lr}",
            self.peak
        );
        Ok(Self { floor: lr, ..self })
    }

    /// The rate of the update that follows `step` others.
    pub fn lr(&self, step: u64) -> f64 {
        let warmup_steps = self.warmup_steps;
        let up_from = |low: f64, share: f64| low * (1.0 - share) + self.peak * share;
        // How far `step` has come from `start` to `end`.
        let progress = |start: u64, end: u64| (step - start) as f64 / (end - start) as f64;
        if step < warmup_steps {
            let starts_at_floor = matches!(self.curve, Curve::WarmupStableDecay { .. });
            let first = if starts_at_floor { self.floor } else { 0.0 };
            return up_from(first, progress(0, warmup_steps));
        }
        if self.total_steps().is_some_and(|total_steps| step >= total_steps) {
            return self.floor;
        }
        let share = match self.curve {
            Curve::Constant => 1.0,
            Curve::Linear { total_steps } => 1.0 - progress(warmup_steps, total_steps),
            Curve::Cosine { total_steps } => half_cosine(progress(warmup_steps, total_steps)),
            Curve::WarmupStableDecay { total_steps, decay_steps } => {
                let start = total_steps - decay_steps;
                if step < start { 1.0 } else { half_cosine(progress(start, total_steps)) }
            }
        };
        up_from(self.floor, share)
    }

    fn total_steps(&self) -> Option<u64> {
        match self.curve {
            Curve::Constant => None,
            Curve::Linear { total_steps }
            | Curve::Cosine { total_steps }
            | Curve::WarmupStableDecay { total_steps, .. } => Some(total_steps),
        }
    }
}

/// Falls from 1 to 0 as `progress` goes from 0 to 1.
fn half_cosine(progress: f64) -> f64 {
    // Ranks must have equal rates. The system's cosine can differ between hosts; libm's cannot.
    0.5 * (1.0 + libm::cos(PI * progress))
}
