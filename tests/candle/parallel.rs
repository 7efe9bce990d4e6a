//! A candle model with split layers, in a pipeline.

use devicemesh::candle::candle_core::{Module, Result, Tensor};
use devicemesh::candle::candle_nn::{self, VarBuilder};
use devicemesh::candle::{Activations, Blueprint, Linear, RmsNorm, Trainer, ops};
use devicemesh::nn::TensorParallel;
use devicemesh::pipeline::{Pipeline, Task};
use devicemesh::{DataParallel, DeviceMesh, HsdpConfig};

use super::assert_says;
use crate::common::Outcome;
use crate::parallel::{alone, on_sizes};
use crate::training::support::{Strategy, assert_close, descend, fine, noise, weights};

const WIDTH: usize = 5;
const BLOCKS: usize = 4;

/// The column layer is ours, and the row layer is candle's.
struct Mlp(RmsNorm, Linear, candle_nn::Linear);

impl Mlp {
    fn new(vb: VarBuilder<'_>) -> Result<Self> {
        let (norm, up) =
            (RmsNorm::new(WIDTH, 1e-5, vb.pp("norm"))?, Linear::new(WIDTH, 7, vb.pp("up"))?);
        Ok(Self(norm, up, candle_nn::linear(7, WIDTH, vb.pp("down"))?))
    }
}

/// The gradient norms of two steps, and then the weights. The last block is tied to the first.
fn train<S: Strategy<Model: Clone + 'static>>(
    mesh: &DeviceMesh,
    strategy: S,
    activations: Activations,
) -> Outcome<Vec<f32>> {
    let (tensor, pipeline, mut blueprint) =
        (TensorParallel::new(mesh), Pipeline::new(mesh, 2)?, Blueprint::new());
    let mut blocks = Vec::new();
    for index in 0..BLOCKS {
        let block =
            blueprint.block(index.to_string(), move |vb| Mlp::new(vb.pp(index % (BLOCKS - 1))))?;
        let stage = index * pipeline.stages() / BLOCKS;
        blueprint.assign(&pipeline, stage, &block);
        blocks.push((stage, block));
    }
    blueprint.column(&tensor, |name| name.ends_with("up"), 1);
    blueprint.row(&tensor, |name| name.ends_with("down"), 1);
    let model = strategy.with_divisor(100.0).build(mesh, blueprint.units())?;
    let trainer = Trainer::new(&model)?.with_activations(activations);

    // Six microbatches of unequal size are dealt out to the data-parallel ranks.
    let (rank, ranks) = mesh.data_rank();
    let sizes = Vec::from_iter((3..9).skip(rank).step_by(ranks));
    let splits =
        sizes.iter().map(|&rows| tensor.tokens(rows)).collect::<devicemesh::Result<Vec<_>>>()?;
    let input_shape = |task: Task| vec![splits[task.microbatch].rows(), WIDTH];
    let stage = |trainer: &Trainer, task: Task, input: Option<Tensor>| {
        let tokens = &splits[task.microbatch];
        let all = Tensor::from_vec(
            noise(tokens.tokens() * WIDTH, tokens.tokens()),
            (tokens.tokens(), WIDTH),
            trainer.device(),
        )?;
        let mut x =
            input.map_or_else(|| all.narrow(0, tokens.own()[0].start, tokens.rows()), Ok)?;
        for (_, block) in blocks.iter().filter(|(stage, _)| *stage == task.stage) {
            let tokens = tokens.clone();
            x = trainer.run(block, [&x], move |Mlp(norm, up, down), [x]| {
                let hidden = up.forward(&ops::all_gather(&tokens, &norm.forward(x)?)?)?.tanh()?;
                x + ops::reduce_scatter(&tokens, &down.forward(&hidden)?)?
            })?;
        }
        if task.stage + 1 == pipeline.stages() { x.sqr()?.sum_all() } else { Ok(x) }
    };
    let run = |trainer: &Trainer| {
        let losses = trainer.run_pipeline(&pipeline, sizes.len(), input_shape, |task, input| {
            stage(trainer, task, input)
        })?;
        losses.iter().map(Tensor::to_scalar).collect::<Result<Vec<f32>>>()
    };
    let mut figures = Vec::new();
    for _ in 0..2 {
        let (evaluated, trained) = (run(&trainer.evaluating())?, run(&trainer)?);
        assert_eq!(
            trained.len(),
            if pipeline.has(pipeline.stages() - 1) { sizes.len() } else { 0 }
        );
        assert_eq!(evaluated, trained);
        figures.push(model.clip_grad_norm(0.1)?);
        descend(&model)?;
    }
    model.check_replicas()?;
    Ok([figures, weights(&model)?].concat())
}

#[test]
fn stages_and_split_layers_give_the_numbers_of_one_process() {
    on_sizes("pp=2,shard=2,tp=2", |mesh| {
        let expected = train(&alone(mesh)?, fine(), Activations::Keep)?;
        assert_close(&train(mesh, HsdpConfig::default(), Activations::Auto)?, &expected, 1e-5);
        assert_close(&train(mesh, HsdpConfig::default(), Activations::Keep)?, &expected, 1e-5);
        assert_close(&train(mesh, fine(), Activations::Recompute)?, &expected, 1e-5);
        Ok(())
    });
}

#[test]
fn an_all_reduce_has_a_backward_and_a_rank_with_no_token_is_refused() {
    on_sizes("tp=3", |mesh| {
        let mut blueprint = Blueprint::new();
        blueprint.whole(|vb| Linear::new(1, 1, vb))?;
        let trainer = Trainer::new(&fine().build(mesh, blueprint.units())?)?;
        let own =
            devicemesh::candle::candle_core::Var::new(&[mesh.rank() as f32], trainer.device())?;
        let sum = ops::all_reduce(mesh.group("tp")?, &own)?;
        let gradients = (&sum * (1.0 + mesh.rank() as f64))?.sum_all()?.backward()?;
        assert_eq!(
            [sum.to_vec1::<f32>()?, gradients.get(&own).unwrap().to_vec1()?],
            [[3.0], [6.0]]
        );
        assert_says(
            ops::all_gather(&TensorParallel::new(mesh).tokens(2)?, &own),
            "Use at least 3 tokens",
        );
        Ok(())
    });
}

#[test]
fn a_row_bias_trains_alone_and_a_split_head_is_refused() {
    on_sizes("tp=2", |mesh| {
        let (tensor, mut blueprint) = (TensorParallel::new(mesh), Blueprint::new());
        let row = blueprint.block("row", |vb| Linear::new(2, 1, vb.pp("row")))?;
        let head = blueprint.block("head", |vb| Linear::no_bias(1, 4, vb.pp("head")))?;
        blueprint.row(&tensor, |name| name == "row", 1);
        blueprint.column(&tensor, |name| name == "head", 1);
        blueprint.freeze(|name| name != "row.bias");
        let model = fine().build(mesh, blueprint.units())?;
        let (trainer, tokens) = (Trainer::new(&model)?, tensor.tokens(6)?);
        let x = Tensor::new(&[[1.0_f32]; 6], trainer.device())?;
        let y = trainer
            .run(&row, [&x], move |row, [x]| ops::reduce_scatter(&tokens, &row.forward(x)?))?;
        trainer.backward(&y.sum_all()?)?;
        assert_eq!(model.clip_grad_norm(1.0)?, 6.0);

        let targets = Tensor::new(&[0_u32; 6], trainer.device())?;
        let loss =
            trainer.run(&head, [&x], move |head, [x]| ops::head_loss(head, x, &targets, 0.0));
        assert_says(loss, r#"head_loss cannot take "head.weight", which is split"#);
        Ok(())
    });
}
