//! The ways in which one rank strays from a program.

use std::ops::Range;

use rand::RngExt;
use rand::seq::IteratorRandom;

use super::draw::{LEVELS, Rng, pick};
use super::program::{Call, Job, Model};

macro_rules! kinds {
    ($($kind:ident),+ $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Kind { $($kind),+ }

        pub const KINDS: &[Kind] = &[$(Kind::$kind),+];
    };
}

kinds! {
    SkipsZeroGrad, AddsZeroGrad, SkipsBackward, AddsBackward, SkipsMicrobatch, AddsMicrobatch, SkipsCount,
    SkipsClip, AddsClip, SkipsStep, AddsStep, StepsWhereOthersSkip, SkipsWhereOthersStep,
    OtherRate, OtherLimit, OtherConfig, OtherSync, SwapsUnits, SwapsModels, SwapsOptimizers,
    AddsRead, AddsEvaluation, AddsWrite, SkipsWrite, AddsSave, SkipsSave, AddsResume, AddsCheck,
    AddsAverageUpdate, SkipsAverageUpdate, AddsAverageEvaluation,
}

/// One rank leaves out some of a job's calls, and makes others ahead of the call `at`.
#[derive(Debug)]
pub struct Deviation {
    pub kind: Kind,
    pub rank: usize,
    pub skipped: Vec<usize>,
    pub at: usize,
    pub added: Vec<(usize, Call)>,
}

impl Kind {
    /// Whether the rank changes what it contributes to the sum of the gradients, as ranks with uneven data may.
    pub fn changes_own_gradients(self) -> bool {
        use Kind::*;
        matches!(
            self,
            SkipsZeroGrad
                | AddsZeroGrad
                | SkipsBackward
                | AddsBackward
                | SkipsMicrobatch
                | AddsMicrobatch
                | SkipsCount
        )
    }
}

impl Deviation {
    /// `None` if the job has no place for it. The job's ending stays as it is.
    pub fn draw(rng: &mut Rng, kind: Kind, models: &[Model], job: &Job) -> Option<Self> {
        /// No program has a microbatch or a save of this number.
        const UNUSED: usize = 1000;

        let (calls, rank) = (&job.calls[..job.ending], rng.random_range(0..job.ranks()));
        let model = rng.random_range(0..models.len());
        let described = &models[model];
        let param = rng.random_range(0..described.params.len());
        let block = rng.random_range(0..described.blocks.len());
        let optimizer = rng.random_range(0..described.optimizers.len());
        let (anywhere, level) = (rng.random_range(0..=calls.len()), pick(rng, &LEVELS));
        let steps = Vec::from_iter(
            (0..described.optimizers.len()).map(|optimizer| Call::Step { optimizer }),
        );

        let mut find = |is_wanted: &dyn Fn(Call) -> bool| {
            (0..calls.len())
                .filter(|&at| calls[at].0 == model && is_wanted(calls[at].1))
                .choose(rng)
        };
        let replace = |skipped: Range<usize>, added: &[Call]| {
            let added = added.iter().map(|&call| (model, call)).collect();
            Some(Self { kind, rank, at: skipped.end, skipped: skipped.collect(), added })
        };
        let add = |at: usize, added: &[Call]| replace(at..at, added);
        let skip = |at: usize| replace(at..at + 1, &[]);
        let postpone = |skipped: Range<usize>, at: usize| {
            Some(Self {
                kind,
                rank,
                at,
                added: calls[skipped.clone()].into(),
                skipped: skipped.collect(),
            })
        };
        let is_backward = |call| matches!(call, Call::Backward { .. });
        let ends_backward = |call| matches!(call, Call::Backward { block: 0, .. });
        let is_clip = |call| matches!(call, Call::Clip(_));
        let first_step = |call| call == steps[0];
        let last_step =
            |first: usize| (first..calls.len()).find(|&at| Some(&calls[at].1) == steps.last());

        match kind {
            Kind::SkipsZeroGrad => skip(find(&|call| call == Call::ZeroGrad)?),
            Kind::AddsZeroGrad => add(anywhere, &[Call::ZeroGrad]),
            Kind::SkipsBackward => skip(find(&is_backward)?),
            Kind::AddsBackward => {
                add(find(&is_backward)? + 1, &[Call::Backward { batch: UNUSED, block }])
            }
            Kind::SkipsMicrobatch => {
                let batch = calls[find(&is_backward)?].1.batch();
                let skipped = (0..calls.len()).filter(|&at| calls[at].1.batch() == batch).collect();
                Some(Self { kind, rank, skipped, at: 0, added: Vec::new() })
            }
            Kind::AddsMicrobatch => {
                let (batch, blocks) = (UNUSED, 0..described.blocks.len());
                let forward = blocks.clone().map(|block| Call::Forward { batch, block });
                let backward = blocks.rev().map(|block| Call::Backward { batch, block });
                add(find(&ends_backward)? + 1, &Vec::from_iter(forward.chain(backward)))
            }
            Kind::SkipsCount => skip(find(&|call| matches!(call, Call::Count { .. }))?),
            Kind::SkipsClip => skip(find(&is_clip)?),
            Kind::AddsClip => {
                add(find(&first_step)?, &[Call::Clip([0.25, f32::INFINITY][anywhere % 2])])
            }
            Kind::SkipsStep => skip(find(&|call| matches!(call, Call::Step { .. }))?),
            Kind::AddsStep => add(find(&ends_backward)? + 1, &steps),
            Kind::StepsWhereOthersSkip => {
                let at = find(&|call| call == Call::ZeroGrad)?;
                let (_, before) = *calls[..at].iter().rfind(|(of, _)| *of == model)?;
                replace(at..at + 1, &steps).filter(|_| is_clip(before) || ends_backward(before))
            }
            Kind::SkipsWhereOthersStep => {
                let first = find(&first_step)?;
                replace(first..last_step(first)? + 1, &[Call::ZeroGrad])
            }
            Kind::OtherRate => {
                add(find(&|call| call == steps[optimizer])?, &[Call::SetLr { optimizer, lr: 0.15 }])
            }
            Kind::OtherLimit => {
                let at = find(&is_clip)?;
                replace(at..at + 1, &[Call::Clip(0.25)])
            }
            Kind::OtherConfig => {
                described.params[param].optimizer()?;
                add(find(&first_step)?, &[Call::SetWeightDecay { param, decay: 0.5 }])
            }
            Kind::OtherSync => {
                let at = find(&|call| matches!(call, Call::Sync(other) if other != level))?;
                replace(at..at + 1, &[Call::Sync(level)])
            }
            Kind::SwapsUnits => {
                let at = find(&|call| {
                    matches!(
                        call,
                        Call::Forward { block: 1.., .. } | Call::Backward { block: 1.., .. }
                    )
                })?;
                let first = if is_backward(calls[at].1) { at } else { at - 1 };
                postpone(first..first + 1, first + 2)
            }
            Kind::SwapsModels => {
                let runs = Vec::from_iter(calls.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len));
                let first = (0..runs.len() - 1).choose(rng)?;
                let start = runs[..first].iter().sum::<usize>();
                postpone(start..start + runs[first], start + runs[first] + runs[first + 1])
            }
            Kind::SwapsOptimizers => {
                let first = find(&first_step).filter(|_| steps.len() > 1)?;
                postpone(first..first + 1, last_step(first)? + 1)
            }
            Kind::AddsRead => add(anywhere, &[Call::Read { param }]),
            Kind::AddsEvaluation => add(anywhere, &[Call::Evaluate { block }]),
            Kind::AddsWrite => add(anywhere, &[Call::Write { param, seed: UNUSED }]),
            Kind::SkipsWrite => skip(find(&|call| matches!(call, Call::Write { .. }))?),
            Kind::AddsSave => add(anywhere, &[Call::Save { step: UNUSED as u64 }]),
            Kind::SkipsSave => skip(find(&|call| matches!(call, Call::Save { .. }))?),
            Kind::AddsResume => add(anywhere, &[Call::Resume]),
            Kind::AddsCheck => add(anywhere, &[Call::CheckReplicas]),
            Kind::AddsAverageUpdate => {
                add(anywhere, &[Call::UpdateAverage]).filter(|_| described.has_average)
            }
            Kind::SkipsAverageUpdate => skip(find(&|call| call == Call::UpdateAverage)?),
            Kind::AddsAverageEvaluation => {
                add(anywhere, &[Call::EvaluateAverage { block }]).filter(|_| described.has_average)
            }
        }
    }

    /// The calls of the rank that strays.
    pub fn calls(&self, job: &Job) -> Vec<(usize, Call)> {
        let mut calls = Vec::new();
        for (at, &call) in job.calls.iter().enumerate() {
            if at == self.at {
                calls.extend(&self.added);
            }
            if !self.skipped.contains(&at) {
                calls.push(call);
            }
        }
        calls
    }
}
