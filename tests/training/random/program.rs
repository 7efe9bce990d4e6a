//! A training program as plain data, which both the library and the reference can run.

use std::ops::Range;

use devicemesh::model::GradientSync;

/// Jobs that run one after the other. Each but the first resumes from the latest checkpoints.
#[derive(Clone, Debug)]
pub struct Program {
    pub models: Vec<Model>,
    pub jobs: Vec<Job>,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub units: usize,
    pub params: Vec<Param>,
    /// The units that each block of a forward enters. A unit that comes twice has tied weights.
    pub blocks: Vec<Vec<usize>>,
    pub has_buffer: bool,
    pub divides_by_count: bool,
    pub optimizers: Vec<Rule>,
    pub has_average: bool,
}

#[derive(Clone, Debug)]
pub struct Param {
    pub unit: usize,
    pub shape: Vec<usize>,
    pub role: Role,
    /// The axis along which it is placed over the tensor-parallel ranks, and the size of its blocks.
    pub split: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Trained { optimizer: usize, users: Users },
    FrozenF32,
    FrozenBf16,
}

/// The data-parallel ranks that write a parameter's gradient. `Some` are others in each microbatch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Users {
    All,
    Some,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Sgd,
    AdamW,
}

pub const LR: f64 = 0.1;
pub const WEIGHT_DECAY: f64 = 0.05;
pub const MOMENTUM: f64 = 0.8;
pub const DAMPENING: f64 = 0.25;
pub const BETAS: [f64; 2] = [0.7, 0.9];
/// Large, so that AdamW neither magnifies the rounding of a gradient near zero nor hides a wrong scale.
pub const EPS: f64 = 0.1;
pub const AVERAGE_DECAY: f64 = 0.6;
pub const BUFFER_START: f32 = 0.5;

#[derive(Clone, Debug)]
pub struct Job {
    pub replicas: usize,
    pub shards: usize,
    pub tensor_ranks: usize,
    /// One for each model.
    pub strategies: Vec<Strategy>,
    /// Each with the index of its model.
    pub calls: Vec<(usize, Call)>,
    /// Where the last calls begin: for each model a save or `check_replicas`, and a read of all weights.
    pub ending: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Ddp { bucket_cap: usize },
    Hsdp { shards_optimizer: bool, keeps: bool, prefetch: usize },
}

/// A `batch` is the number of a microbatch, and decides the data of each rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Forward { batch: usize, block: usize },
    Backward { batch: usize, block: usize },
    Count { batch: usize },
    FinishBackward,
    Sync(GradientSync),
    ZeroGrad,
    Clip(f32),
    SetLr { optimizer: usize, lr: f64 },
    SetWeightDecay { param: usize, decay: f64 },
    Step { optimizer: usize },
    UpdateAverage,
    Evaluate { block: usize },
    EvaluateAverage { block: usize },
    Read { param: usize },
    ReadAll,
    Write { param: usize, seed: usize },
    CheckReplicas,
    Save { step: u64 },
    Resume,
}

impl Call {
    pub fn batch(self) -> Option<usize> {
        match self {
            Self::Forward { batch, .. } | Self::Backward { batch, .. } | Self::Count { batch } => {
                Some(batch)
            }
            _ => None,
        }
    }
}

impl Job {
    pub fn data_ranks(&self) -> usize {
        self.replicas * self.shards
    }

    pub fn ranks(&self) -> usize {
        self.data_ranks() * self.tensor_ranks
    }
}

impl Model {
    /// The indices of the parameters that a block is lent.
    pub fn params_of(&self, block: usize) -> Vec<usize> {
        let is_lent = |&param: &usize| self.blocks[block].contains(&self.params[param].unit);
        (0..self.params.len()).filter(is_lent).collect()
    }

    /// A number that depends on each of a block's weights that all tensor-parallel ranks have.
    pub fn activation(&self, block: usize, lent: &[Vec<f64>]) -> f64 {
        let params = self.params_of(block).into_iter().zip(lent);
        let whole = params.filter(|(param, _)| self.params[*param].split.is_none());
        let weights = whole.flat_map(|(_, weights)| weights).enumerate();
        (weights.map(|(index, weight)| weight * noise([index])).sum::<f64>() / 8.0).sin()
    }

    /// Whether a data-parallel rank writes this gradient.
    pub fn writes(&self, param: usize, batch: usize, data_rank: usize) -> bool {
        match self.params[param].role {
            Role::Trained { users: Users::All, .. } => true,
            Role::Trained { users: Users::Some, .. } => noise([param, batch, data_rank]) > 0.4,
            _ => false,
        }
    }
}

impl Param {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn optimizer(&self) -> Option<usize> {
        if let Role::Trained { optimizer, .. } = self.role { Some(optimizer) } else { None }
    }

    /// The row-major indices of the elements that one of `count` tensor-parallel ranks has.
    pub fn part(&self, tensor_rank: usize, count: usize) -> Vec<usize> {
        let Some((axis, block)) = self.split else { return (0..self.len()).collect() };
        let (size, stride) = (self.shape[axis], self.shape[axis + 1..].iter().product::<usize>());
        let mine = dealt(size.div_ceil(block), tensor_rank, count);
        (0..self.len()).filter(|index| mine.contains(&(index / stride % size / block))).collect()
    }
}

/// A player's range of cards, if each gets as many as when they are dealt in turn.
fn dealt(cards: usize, player: usize, players: usize) -> Range<usize> {
    let before = |player| (0..cards).filter(|card| card % players < player).count();
    before(player)..before(player + 1)
}

/// One element of a gradient. It depends on the data, and on the weights of both the forward and the backward.
pub fn gradient(place: [usize; 4], weights: [f64; 2], activations: [f64; 2]) -> f64 {
    noise(place) + 0.3 * weights[0] - 0.2 * weights[1]
        + 0.25 * activations[0]
        + 0.15 * activations[1]
}

/// What a forward makes of the buffer.
pub fn running_mean(buffer: f64, batch: usize, data_rank: usize) -> f64 {
    0.5 * buffer + noise([batch, data_rank])
}

/// Some ranks have none, but never all.
pub fn samples(batch: usize, data_rank: usize, data_ranks: usize) -> usize {
    (batch + 2 * data_rank) % 3 + usize::from(batch % data_ranks == data_rank)
}

/// What a rank passes to `write`. Those of the first rank must win.
pub fn written(len: usize, seed: usize, rank: usize) -> Vec<f32> {
    (0..len).map(|index| noise([seed, rank, index]) as f32).collect()
}

/// A hash between -1 and 1.
fn noise<const N: usize>(keys: [usize; N]) -> f64 {
    let mix = |hash: u64, key| {
        let hash = (hash ^ key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash ^ hash >> 29
    };
    (mix(keys.into_iter().fold(0x2545_f491, mix), 0) >> 11) as f64 / (1_u64 << 52) as f64 - 1.0
}
