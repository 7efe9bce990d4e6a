//! What the drawn programs must have had in them, for the test to mean anything.

use devicemesh::model::GradientSync;

use super::program::{Call, Job, Model, Param, Program, Role, Rule, Strategy, Users};

/// The names of the features that none of the programs has.
pub fn missing(programs: &[Program]) -> Vec<&'static str> {
    let found = Vec::from_iter(programs.iter().flat_map(features));
    let is_missing = |name: &&str| !found.contains(&(name, true));
    let mut missing = Vec::from_iter(found.iter().map(|&(name, _)| name));
    missing.sort_unstable();
    missing.dedup();
    missing.retain(is_missing);
    missing
}

type Features = Vec<(&'static str, bool)>;

fn features(program: &Program) -> Features {
    let mut features = Vec::new();
    for (at, job) in program.jobs.iter().enumerate().filter(|(_, job)| job.ranks() > 1) {
        let shape = |job: &Job| [job.replicas, job.shards, job.tensor_ranks];
        let is_ddp = |job: &Job| matches!(job.strategies[0], Strategy::Ddp { .. });
        let earlier = &program.jobs[at.saturating_sub(1)];
        features.extend([
            ("two models", program.models.len() == 2),
            ("three dimensions", !shape(job).contains(&1)),
            (
                "a resume on another mesh and strategy",
                shape(job) != shape(earlier) && is_ddp(job) != is_ddp(earlier),
            ),
        ]);
        for (index, model) in program.models.iter().enumerate() {
            let calls =
                Vec::from_iter(job.calls.iter().filter(|call| call.0 == index).map(|call| call.1));
            features.extend(
                [of_model(model, job), of_strategy(job.strategies[index], job), of_calls(&calls)]
                    .concat(),
            );
        }
    }
    features
}

fn of_model(model: &Model, job: &Job) -> Features {
    let any = |has: &dyn Fn(&Param) -> bool| model.params.iter().any(has);
    let is_among_trained = |role| {
        any(&|it| {
            it.role == role && any(&|other| other.unit == it.unit && other.optimizer().is_some())
        })
    };
    let has_users =
        |wanted| any(&|it| matches!(it.role, Role::Trained { users, .. } if users == wanted));
    let part = |param: &Param, rank| param.part(rank, job.tensor_ranks).len();
    let is_split_on = |axis| {
        job.tensor_ranks > 1
            && any(&|it| it.len() > 0 && it.split.is_some_and(|split| split.0 == axis))
    };
    let last = job.tensor_ranks - 1;
    vec![
        ("an empty parameter", any(&|it| it.len() == 0)),
        ("a scalar", any(&|it| it.shape.is_empty())),
        ("an empty unit", (0..model.units).any(|unit| !any(&|it| it.unit == unit))),
        ("a unit that is entered twice", model.blocks.len() > model.units),
        ("a tie between units", model.blocks.iter().any(|block| block.len() > 1)),
        ("frozen f32 among trained parameters", is_among_trained(Role::FrozenF32)),
        ("frozen bf16 among trained parameters", is_among_trained(Role::FrozenBf16)),
        ("a split of axis 0", is_split_on(0)),
        ("a split of axis 1", is_split_on(1)),
        ("a split of axis 2", is_split_on(2)),
        ("uneven parts", any(&|it| (1..part(it, 0)).contains(&part(it, last)))),
        ("an empty part", any(&|it| it.len() > 0 && part(it, last) == 0)),
        ("a parameter that some ranks use", has_users(Users::Some) && job.data_ranks() > 1),
        ("a parameter that no rank uses", has_users(Users::None)),
        ("a buffer", model.has_buffer && job.data_ranks() > 1),
        ("divide_by_count", model.divides_by_count && job.data_ranks() > 1),
        ("SGD alone", model.optimizers == [Rule::Sgd]),
        ("AdamW alone", model.optimizers == [Rule::AdamW]),
        ("two rules", model.optimizers.windows(2).any(|pair| pair[0] != pair[1])),
        ("two optimizers of one rule", model.optimizers.windows(2).any(|pair| pair[0] == pair[1])),
    ]
}

fn of_strategy(strategy: Strategy, job: &Job) -> Features {
    let Strategy::Hsdp { shards_optimizer, keeps, prefetch } = strategy else {
        return vec![("DDP", job.data_ranks() > 1), ("HSDP", false)];
    };
    let (is_sharded, is_hybrid) = (job.shards > 1, job.shards > 1 && job.replicas > 1);
    vec![
        ("DDP", false),
        ("HSDP", is_hybrid && !shards_optimizer),
        ("the optimizer sharded over replicas", is_hybrid && shards_optimizer),
        ("AfterForward::Keep", is_sharded && keeps),
        ("prefetch 0", is_sharded && prefetch == 0),
        ("prefetch 1", is_sharded && prefetch == 1),
        ("prefetch 2", is_sharded && prefetch == 2),
    ]
}

fn of_calls(calls: &[Call]) -> Features {
    use Call::*;
    macro_rules! has {
        ($($call:pat),+) => {
            (0..calls.len()).any(|at| matches!(calls[at..], [$($call),+, ..]))
        };
    }
    vec![
        (
            "accumulation at Full",
            has!(Backward { .. }, Forward { .. }) && has!(Sync(GradientSync::Full)),
        ),
        (
            "accumulation at WithinShard",
            has!(Backward { .. }, Forward { .. }) && has!(Sync(GradientSync::WithinShard)),
        ),
        (
            "accumulation at None",
            has!(Backward { .. }, Forward { .. }) && has!(Sync(GradientSync::None)),
        ),
        ("F1 F2 B1 F3 B2 B3", has!(Forward { .. }, Forward { block: 0, .. })),
        ("zero_grad between forward and backward", has!(Forward { .. }, ZeroGrad, Sync(_))),
        (
            "an evaluation between forward and backward",
            has!(Forward { .. }, Evaluate { .. }, Sync(_)),
        ),
        ("finish_backward", has!(FinishBackward)),
        ("a step with a clip", has!(Clip(0.5), Step { .. })),
        ("a step with no clip", has!(Backward { .. }, Step { .. })),
        ("a skipped step", has!(Clip(_), ZeroGrad)),
        ("an average", has!(UpdateAverage, EvaluateAverage { .. })),
        ("a read", has!(Read { .. })),
        ("a write", has!(Write { .. })),
        ("a save", has!(Save { .. })),
    ]
}
