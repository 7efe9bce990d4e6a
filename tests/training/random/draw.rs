//! Drawing a correct program.

use devicemesh::model::GradientSync;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::program::{Call, Job, Model, Param, Program, Role, Rule, Strategy, Users};

pub type Rng = rand::rngs::Xoshiro256PlusPlus;

pub const LEVELS: [GradientSync; 3] =
    [GradientSync::Full, GradientSync::WithinShard, GradientSync::None];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there is a choice")
}

/// A program of so many jobs, each of at least `min_ranks`.
pub fn program(rng: &mut Rng, jobs: usize, min_ranks: usize) -> Program {
    let models = Vec::from_iter((0..pick(rng, &[1, 1, 2])).map(|_| model(rng)));
    let mut writer = Writer { rng, models: &models, calls: Vec::new(), counter: 0 };
    let jobs = (0..jobs).map(|job| writer.job(min_ranks, job > 0, job + 1 < jobs)).collect();
    Program { models, jobs }
}

fn model(rng: &mut Rng) -> Model {
    let units = rng.random_range(1..=4);
    let optimizers =
        Vec::from_iter((0..pick(rng, &[1, 2])).map(|_| pick(rng, &[Rule::Sgd, Rule::AdamW])));
    let count = rng.random_range(2..=8);
    let mut params = Vec::from_iter((0..count).map(|_| param(rng, units, optimizers.len())));
    // Each optimizer needs something to train, and only a placed parameter makes one model of the
    // tensor-parallel ranks.
    let first = rng.random_range(0..count);
    for optimizer in 0..optimizers.len() {
        params[(first + optimizer) % count].role = Role::Trained { optimizer, users: Users::All };
    }
    if params.iter().all(|param| param.split.is_none()) {
        (params[0].shape, params[0].split) = (vec![5, 3], Some((0, 1)));
    }

    let mut blocks = Vec::from_iter((0..units).map(|unit| vec![unit]));
    match rng.random_range(0..4) {
        0 => blocks.push(vec![rng.random_range(0..units)]),
        1 if units > 1 => blocks[units - 1].push(rng.random_range(0..units - 1)),
        _ => {}
    }
    let [has_buffer, divides_by_count, has_average] = [0.4, 0.3, 0.5].map(|it| rng.random_bool(it));
    Model { units, params, blocks, has_buffer, divides_by_count, optimizers, has_average }
}

fn param(rng: &mut Rng, units: usize, optimizers: usize) -> Param {
    let axes = pick(rng, &[0, 1, 1, 1, 2, 2, 2, 3]);
    let sizes: &[usize] =
        if axes == 1 { &[0, 1, 2, 7, 13, 37] } else { &[0, 1, 2, 2, 3, 3, 3, 5, 5, 7] };
    let shape = Vec::from_iter((0..axes).map(|_| pick(rng, sizes)));
    let users = pick(rng, &[Users::All, Users::All, Users::Some, Users::Some, Users::None]);
    let trained = Role::Trained { optimizer: rng.random_range(0..optimizers), users };
    let role = pick(rng, &[trained, trained, trained, Role::FrozenF32, Role::FrozenBf16]);
    let split = (axes > 0 && rng.random_bool(0.4))
        .then(|| (rng.random_range(0..axes), pick(rng, &[1, 1, 2])));
    Param { unit: rng.random_range(0..units), shape, role, split }
}

fn strategy(rng: &mut Rng) -> Strategy {
    match rng.random_bool(0.35) {
        true => Strategy::Ddp { bucket_cap: pick(rng, &[1, 100, 1 << 20]) },
        false => Strategy::Hsdp {
            shards_optimizer: rng.random_bool(0.4),
            keeps: rng.random_bool(0.4),
            prefetch: rng.random_range(0..=2),
        },
    }
}

struct Writer<'a> {
    rng: &'a mut Rng,
    models: &'a [Model],
    calls: Vec<(usize, Call)>,
    /// Numbers the microbatches, the writes and the saves.
    counter: usize,
}

impl Writer<'_> {
    fn job(&mut self, min_ranks: usize, resumes: bool, must_save: bool) -> Job {
        let [replicas, shards, tensor_ranks] = loop {
            let shape = [&[1, 1, 2, 2, 3][..], &[1, 1, 2, 2, 3, 4], &[1, 1, 2, 3]]
                .map(|sizes| pick(self.rng, sizes));
            if (min_ranks..=8).contains(&shape.iter().product()) {
                break shape;
            }
        };
        let models = 0..self.models.len();
        let strategies = models.clone().map(|_| strategy(self.rng)).collect();
        if resumes {
            self.calls.extend(models.clone().map(|model| (model, Call::Resume)));
        }
        for _ in 0..self.rng.random_range(2..=3) {
            // Two models train in turn, or both have their backwards before either steps.
            let in_turn = self.rng.random_bool(0.5);
            for model in models.clone() {
                self.microbatches(model);
                if in_turn {
                    self.step(model);
                }
            }
            models.clone().filter(|_| !in_turn).for_each(|model| self.step(model));
        }
        let ending = self.calls.len();
        for model in models {
            let has_saved = self
                .calls
                .iter()
                .any(|call| matches!(call, (of, Call::Save { .. }) if *of == model));
            let saves = must_save && !has_saved || self.rng.random_bool(0.5);
            let last = if saves { self.save() } else { Call::CheckReplicas };
            self.calls.extend([(model, last), (model, Call::ReadAll)]);
        }
        Job {
            replicas,
            shards,
            tensor_ranks,
            strategies,
            calls: std::mem::take(&mut self.calls),
            ending,
        }
    }

    fn microbatches(&mut self, model: usize) {
        let count = pick(self.rng, &[1, 1, 2, 3]);
        let batches = Vec::from_iter((0..count).map(|_| self.next()));
        if let [first, second, third] = batches[..]
            && self.rng.random_bool(0.7)
        {
            self.forward(model, first);
            self.forward(model, second);
            self.backward(model, first);
            self.forward(model, third);
            self.backward(model, second);
            return self.backward(model, third);
        }
        for batch in batches {
            self.forward(model, batch);
            self.backward(model, batch);
            self.maybe(0.15, model, Call::FinishBackward);
            self.maybe_touch_weights(0.1, model);
        }
    }

    fn forward(&mut self, model: usize, batch: usize) {
        let blocks = 0..self.models[model].blocks.len();
        self.calls.extend(blocks.map(|block| (model, Call::Forward { batch, block })));
        self.maybe(0.1, model, Call::ZeroGrad);
        self.maybe_look(0.1, model);
    }

    fn backward(&mut self, model: usize, batch: usize) {
        let (described, level) = (&self.models[model], pick(self.rng, &LEVELS));
        self.calls.push((model, Call::Sync(level)));
        let blocks = (0..described.blocks.len()).rev();
        self.calls.extend(blocks.map(|block| (model, Call::Backward { batch, block })));
        self.calls.extend(described.divides_by_count.then_some((model, Call::Count { batch })));
    }

    fn step(&mut self, model: usize) {
        let (described, limit) = (&self.models[model], pick(self.rng, &[0.5, 2.0, f32::INFINITY]));
        self.maybe(0.5, model, Call::Clip(limit));
        self.maybe_touch_weights(0.1, model);
        if self.rng.random_bool(0.2) {
            self.calls.push((model, Call::ZeroGrad));
        } else {
            for optimizer in 0..described.optimizers.len() {
                let lr = pick(self.rng, &[0.05, 0.2]);
                self.maybe(0.3, model, Call::SetLr { optimizer, lr });
                self.calls.push((model, Call::Step { optimizer }));
            }
            self.maybe(if described.has_average { 0.8 } else { 0.0 }, model, Call::UpdateAverage);
        }
        let (param, save) = (self.rng.random_range(0..described.params.len()), self.save());
        self.maybe(0.1, model, Call::SetWeightDecay { param, decay: 0.2 });
        self.maybe(0.2, model, Call::ZeroGrad);
        self.maybe_touch_weights(0.5, model);
        self.maybe(0.05, model, Call::CheckReplicas);
        self.maybe(0.1, model, save);
        self.maybe(0.1, model, Call::Resume);
    }

    /// A call that may come between a forward and its backward.
    fn maybe_look(&mut self, chance: f64, model: usize) {
        let (param, block) = self.param_and_block(model);
        let call = pick(self.rng, &[Call::Read { param }, Call::Evaluate { block }]);
        self.maybe(chance, model, call);
    }

    fn maybe_touch_weights(&mut self, chance: f64, model: usize) {
        let ((param, block), seed) = (self.param_and_block(model), self.next());
        self.maybe(chance / 2.0, model, Call::Write { param, seed });
        self.maybe_look(chance, model);
        if self.models[model].has_average {
            self.maybe(chance, model, Call::EvaluateAverage { block });
        }
    }

    fn param_and_block(&mut self, model: usize) -> (usize, usize) {
        let Model { params, blocks, .. } = &self.models[model];
        (self.rng.random_range(0..params.len()), self.rng.random_range(0..blocks.len()))
    }

    fn maybe(&mut self, chance: f64, model: usize, call: Call) {
        self.calls.extend(self.rng.random_bool(chance).then_some((model, call)));
    }

    fn save(&mut self) -> Call {
        Call::Save { step: self.next() as u64 }
    }

    fn next(&mut self) -> usize {
        self.counter += 1;
        self.counter
    }
}
