//! The flags for a run's length, its rate and its optimizer. The `finetune` example takes their defaults.

use clap::{Parser, ValueEnum, value_parser};
use devicemesh::optim::LrSchedule;

use super::Outcome;

#[derive(Parser)]
#[command(about = None, long_about = None)]
pub struct Tuning {
    /// Pass over the data N times, unless --steps is given. Each pass ends with a smaller batch, if need be
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 20))]
    pub epochs: Option<u64>,
    /// How the rate goes on after the warm-up; wsd stays at --lr until its --decay-steps
    #[arg(long, ignore_case = true, default_value = "constant")]
    schedule: Schedule,
    /// The steps in which the rate rises from 0 to --lr
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: u64,
    /// The rate to which a schedule falls [default: 0]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    min_lr: Option<f64>,
    /// The last steps, in which the rate falls under wsd [default: a tenth of all]
    #[arg(long, value_name = "N")]
    decay_steps: Option<u64>,
    /// Muon takes the matrices inside the layers, scaled so that AdamW's rate suits them, and leaves the rest to AdamW
    #[arg(long, default_value = "adamw")]
    pub optimizer: OptimizerKind,
    /// AdamW's two betas [default: 0.9,0.999]
    #[arg(long, value_name = "B1,B2", value_parser = betas)]
    pub betas: Option<[f64; 2]>,
    /// The share of a weight that a step removes, per unit of the rate [default: 0.01]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub weight_decay: Option<f64>,
    /// Spare norms and biases from weight decay
    #[arg(long)]
    pub decay_matrices_only: bool,
    /// The limit of the gradient's norm, or 0 for none
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = non_negative)]
    clip: f64,
    /// For the order of the samples, new weights and dropout
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Schedule {
    Constant,
    Linear,
    Cosine,
    Wsd,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OptimizerKind {
    Adamw,
    Muon,
}

impl Default for Tuning {
    fn default() -> Self {
        Self::parse_from([""])
    }
}

impl Tuning {
    pub fn max_norm(&self) -> f32 {
        if self.clip == 0.0 { f32::INFINITY } else { self.clip as f32 }
    }

    pub fn schedule(&self, lr: f64, steps: u64) -> Outcome<LrSchedule> {
        if self.decay_steps.is_some() && self.schedule != Schedule::Wsd {
            Err("--decay-steps needs --schedule wsd")?;
        }
        let floor = self.min_lr.filter(|&floor| floor > 0.0);
        if floor.is_some() && self.schedule == Schedule::Constant {
            Err("--min-lr needs a --schedule that falls")?;
        }
        let schedule = match self.schedule {
            Schedule::Constant => LrSchedule::constant(lr),
            Schedule::Linear => LrSchedule::linear(lr, steps),
            Schedule::Cosine => LrSchedule::cosine(lr, steps),
            Schedule::Wsd => {
                LrSchedule::warmup_stable_decay(lr, steps, self.decay_steps.unwrap_or(steps / 10))
            }
        };
        let schedule = schedule?.warmup(self.warmup)?;
        Ok(floor.map_or(Ok(schedule), |floor| schedule.floor(floor))?)
    }
}

fn non_negative(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("it must be a number that is at least 0".into())
}

fn betas(text: &str) -> Result<[f64; 2], String> {
    let beta = |text: &str| text.trim().parse().ok().filter(|beta| (0.0..1.0).contains(beta));
    let pair = text.split_once(',').and_then(|(first, second)| Some([beta(first)?, beta(second)?]));
    pair.ok_or("it must be two numbers from 0 to below 1, such as 0.9,0.95".into())
}
