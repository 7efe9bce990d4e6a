//! What a program must give: whole tensors in `f64`, one rank after the other, and nothing of the library.

use std::collections::BTreeMap;

use devicemesh::half::bf16;

use super::program::*;

/// The values of each parameter.
pub type Tensors = Vec<Vec<f64>>;

/// One model, on all ranks.
pub struct Reference<'a> {
    model: &'a Model,
    state: Checkpoint,
    weight_decays: Vec<f64>,
    ranks: Vec<DataRank>,
    tensor_ranks: usize,
    clip: f64,
    /// By their steps.
    pub checkpoints: BTreeMap<u64, Checkpoint>,
}

#[derive(Clone)]
pub struct Checkpoint {
    pub weights: Tensors,
    pub average: Option<Tensors>,
    moments: [Tensors; 2],
    steps: Vec<i32>,
    rates: Vec<f64>,
    buffer: f64,
}

/// What one data-parallel rank has for itself.
#[derive(Clone, Default)]
struct DataRank {
    /// The weights that each microbatch's forward saw in each block.
    forwards: BTreeMap<(usize, usize), Tensors>,
    gradients: BTreeMap<usize, Vec<f64>>,
    samples: usize,
    buffer: f64,
}

impl<'a> Reference<'a> {
    pub fn new(model: &'a Model, weights: Tensors) -> Self {
        let zeros = Vec::from_iter(weights.iter().map(|values| vec![0.0; values.len()]));
        let state = Checkpoint {
            weights,
            average: None,
            moments: [zeros.clone(), zeros],
            steps: vec![0; model.params.len()],
            rates: vec![LR; model.optimizers.len()],
            buffer: BUFFER_START.into(),
        };
        let (weight_decays, ranks, checkpoints) = Default::default();
        Self { model, state, weight_decays, ranks, tensor_ranks: 1, clip: 1.0, checkpoints }
    }

    pub fn begin(&mut self, job: &Job) {
        let rank = DataRank { buffer: BUFFER_START.into(), ..DataRank::default() };
        (self.ranks, self.tensor_ranks) = (vec![rank; job.data_ranks()], job.tensor_ranks);
        self.weight_decays = vec![WEIGHT_DECAY; self.model.params.len()];
    }

    /// The part of a call that concerns one data-parallel rank alone.
    pub fn run_on_rank(&mut self, call: Call, data_rank: usize) {
        let (model, data_ranks) = (self.model, self.ranks.len());
        let lent = |block| {
            Vec::from_iter(
                model.params_of(block).into_iter().map(|it| self.state.weights[it].clone()),
            )
        };
        let rank = &mut self.ranks[data_rank];
        match call {
            Call::Forward { batch, block } => {
                rank.forwards.insert((batch, block), lent(block));
                rank.buffer = running_mean(rank.buffer, batch, data_rank);
            }
            Call::Backward { batch, block } => {
                let now = lent(block);
                let then = rank.forwards.get(&(batch, block)).unwrap_or(&now);
                let activations = [then, &now].map(|lent| model.activation(block, lent));
                for (at, param) in model.params_of(block).into_iter().enumerate() {
                    if model.writes(param, batch, data_rank) {
                        let sums = rank.gradients.entry(param).or_insert(vec![0.0; now[at].len()]);
                        for (index, sum) in sums.iter_mut().enumerate() {
                            let weights = [then[at][index], now[at][index]];
                            *sum +=
                                gradient([batch, data_rank, param, index], weights, activations);
                        }
                    }
                }
            }
            Call::Count { batch } => rank.samples += samples(batch, data_rank, data_ranks),
            Call::ZeroGrad => (rank.gradients, rank.samples) = Default::default(),
            _ => {}
        }
    }

    /// The part of a call that concerns all ranks.
    pub fn run_together(&mut self, call: Call) {
        let state = &mut self.state;
        match call {
            Call::ZeroGrad => self.clip = 1.0,
            Call::Clip(limit) => self.clip = (f64::from(limit) / (self.norm() + 1e-6)).min(1.0),
            Call::SetLr { optimizer, lr } => state.rates[optimizer] = lr,
            Call::SetWeightDecay { param, decay } => self.weight_decays[param] = decay,
            Call::Step { optimizer } => self.step(optimizer),
            Call::UpdateAverage => {
                let average = state.average.get_or_insert_with(|| state.weights.clone());
                for (average, weight) in
                    average.iter_mut().flatten().zip(state.weights.iter().flatten())
                {
                    *average = AVERAGE_DECAY * *average + (1.0 - AVERAGE_DECAY) * weight;
                }
            }
            Call::Write { param, seed } => {
                let described = &self.model.params[param];
                let stored = |value| match described.role {
                    Role::FrozenBf16 => bf16::from_f32(value).to_f64(),
                    _ => f64::from(value),
                };
                state.weights[param] =
                    written(described.len(), seed, 0).into_iter().map(stored).collect();
                // A frozen parameter has no average, and stands for itself.
                if let (Some(average), None) = (&mut state.average, described.optimizer()) {
                    average[param].clone_from(&state.weights[param]);
                }
            }
            Call::Save { step } => {
                self.checkpoints
                    .insert(step, Checkpoint { buffer: self.ranks[0].buffer, ..state.clone() });
            }
            Call::Resume => {
                if let Some((_, latest)) = self.checkpoints.last_key_value() {
                    *state = latest.clone();
                    self.ranks.fill(DataRank { buffer: latest.buffer, ..DataRank::default() });
                }
            }
            _ => {}
        }
    }

    /// What a rank sees in the call that has just run.
    pub fn seen(&self, call: Call, rank: usize) -> Vec<f64> {
        let Checkpoint { weights, average, .. } = &self.state;
        let lent = |tensors: &Tensors, block| {
            let part = |param: usize| {
                let indices =
                    self.model.params[param].part(rank % self.tensor_ranks, self.tensor_ranks);
                indices.into_iter().map(move |index| tensors[param][index])
            };
            Vec::from_iter(self.model.params_of(block).into_iter().flat_map(part))
        };
        match call {
            Call::Forward { block, .. } => {
                let buffer =
                    self.model.has_buffer.then_some(self.ranks[rank / self.tensor_ranks].buffer);
                lent(weights, block).into_iter().chain(buffer).collect()
            }
            Call::Backward { block, .. } | Call::Evaluate { block } => lent(weights, block),
            Call::EvaluateAverage { block } => lent(average.as_ref().unwrap_or(weights), block),
            Call::Clip(_) => vec![self.norm()],
            Call::Read { param } => weights[param].clone(),
            Call::ReadAll => weights.concat(),
            _ => Vec::new(),
        }
    }

    /// `None` if no rank has written it.
    fn mean_gradient(&self, param: usize) -> Option<Vec<f64>> {
        let divisor = match self.model.divides_by_count {
            true => self.ranks.iter().map(|rank| rank.samples).sum(),
            false => self.ranks.len(),
        };
        let terms = Vec::from_iter(self.ranks.iter().filter_map(|rank| rank.gradients.get(&param)));
        let mean =
            |index: usize| terms.iter().map(|term| term[index]).sum::<f64>() / divisor as f64;
        Some((0..terms.first()?.len()).map(mean).collect())
    }

    fn norm(&self) -> f64 {
        let gradients = (0..self.model.params.len()).filter_map(|param| self.mean_gradient(param));
        gradients.flatten().map(|value| value * value).sum::<f64>().sqrt()
    }

    fn step(&mut self, optimizer: usize) {
        for (param, described) in self.model.params.iter().enumerate() {
            if described.optimizer() == Some(optimizer)
                && let Some(gradient) = self.mean_gradient(param)
            {
                self.update(optimizer, param, &gradient);
            }
        }
        if optimizer + 1 == self.model.optimizers.len() {
            let had_data = |rank: &&DataRank| {
                !rank.gradients.is_empty() && (rank.samples > 0 || !self.model.divides_by_count)
            };
            let buffer = self.ranks.iter().find(had_data).unwrap_or(&self.ranks[0]).buffer;
            self.ranks.fill(DataRank { buffer, ..DataRank::default() });
            self.clip = 1.0;
        }
    }

    /// The rules of `torch.optim.SGD` and `torch.optim.AdamW`.
    fn update(&mut self, optimizer: usize, param: usize, gradient: &[f64]) {
        let Checkpoint { weights, moments: [first, second], steps, rates, .. } = &mut self.state;
        steps[param] += 1;
        let (step, lr, decay) = (steps[param], rates[optimizer], self.weight_decays[param]);
        for (index, weight) in weights[param].iter_mut().enumerate() {
            let (first, second) = (&mut first[param][index], &mut second[param][index]);
            let gradient = gradient[index] * self.clip;
            match self.model.optimizers[optimizer] {
                Rule::Sgd => {
                    let intake = if step == 1 { 1.0 } else { 1.0 - DAMPENING };
                    *first = MOMENTUM * *first + intake * (gradient + decay * *weight);
                    *weight -= lr * *first;
                }
                Rule::AdamW => {
                    *first = BETAS[0] * *first + (1.0 - BETAS[0]) * gradient;
                    *second = BETAS[1] * *second + (1.0 - BETAS[1]) * gradient * gradient;
                    let [bias1, bias2] = BETAS.map(|beta| 1.0 - beta.powi(step));
                    *weight -=
                        lr * (decay * *weight + *first / bias1 / ((*second / bias2).sqrt() + EPS));
                }
            }
        }
    }
}
