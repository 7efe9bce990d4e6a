//! Meshes over all five dimensions give the numbers of one process.

use devicemesh::mesh::Parallelism;
use devicemesh::models::Lora;
use devicemesh::optim::{Sgd, SgdConfig};
use devicemesh::{DataParallel, DeviceMesh, HsdpConfig, Result};
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::run::Recipe;
use super::{alone, on_sizes};
use crate::common::{cases, device};
use crate::training::support::{Strategy, assert_close, fine, weights};

const TOLERANCE: f32 = 1e-5;

/// What a run shows: its losses and norms, its last weights, and the text that it then generates.
type Shown = (Vec<f32>, Vec<f32>, Vec<u32>);

/// With SGD, since Adam would hide a gradient's wrong scale.
fn train(mesh: &DeviceMesh, recipe: &Recipe, strategy: impl Strategy) -> Result<Shown> {
    let run = recipe.start(mesh, strategy)?;
    let (mut sgd, mut figures) = (Sgd::new(&run.model, 0.05, SgdConfig::default())?, Vec::new());
    for step in 0..2 {
        figures.extend(run.step(step, &mut [&mut sgd])?);
    }
    figures.push(run.validation_loss()?);
    run.model.check_replicas()?;
    Ok((figures, weights(&run.model)?, run.decoder.generate(&run.model, &[3, 1, 4], 2, &[])?))
}

fn compare(sizes: &str, recipe: &Recipe, strategy: impl Strategy) {
    on_sizes(sizes, |mesh| {
        let (figures, weights, text) = train(mesh, recipe, strategy)?;
        if mesh.rank() == 0 {
            let one_batch = Recipe { microbatches: 1, ..recipe.clone() };
            let expected = train(&alone(mesh)?, &one_batch, fine())?;
            assert_close(&figures, &expected.0, TOLERANCE);
            assert_close(&weights, &expected.1, TOLERANCE);
            assert_eq!(text, expected.2);
        }
        Ok(())
    });
}

fn draw(rng: &mut Rng, most_ranks: usize) -> (Parallelism, Recipe) {
    let mut sizes = [1; 5];
    for _ in 0..8 {
        let mut larger = sizes;
        larger[rng.random_range(0..5)] += rng.random_range(1..=3) / 3 + 1;
        if larger.iter().product::<usize>() <= most_ranks {
            sizes = larger;
        }
    }
    let (mesh, interleave) = (Parallelism::from(sizes), rng.random_range(1..=3));
    let key_heads = rng.random_range(1..=4);
    let heads = key_heads * (mesh.tp.div_ceil(key_heads) + rng.random_range(0..3));
    let family = ["llama", "llama", "mistral", "qwen2", "qwen3"][rng.random_range(0..5)];
    let (vocabulary, has_biases) = (rng.random_range(17..60), family == "llama" && rng.random());
    let mut config = json!({
        "model_type": family, "vocab_size": vocabulary, "hidden_size": rng.random_range(7..20),
        "intermediate_size": mesh.tp + rng.random_range(0..20), "head_dim": 2 * rng.random_range(1..4),
        "num_hidden_layers": mesh.pp * if mesh.pp > 1 { interleave } else { 1 } + rng.random_range(0..3),
        "num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": rng.random::<bool>(),
        "attention_bias": has_biases, "mlp_bias": has_biases, "initializer_range": 0.15,
        "pad_token_id": rng.random_range(1..vocabulary),
    });
    if family == "mistral" {
        config["sliding_window"] = rng.random_range(2..12).into();
    }
    // Its norm of a head of two elements magnifies rounding so much that one process can differ from itself by 4e-5.
    if family == "qwen3" && config["head_dim"] == 2 {
        config["head_dim"] = 8.into();
    }
    let mut lora = Lora::new(rng.random_range(1..4));
    (lora.alpha, lora.dropout, lora.targets) = (2.0, 0.2, vec![Lora::ALL_LINEAR.into()]);
    let recipe = Recipe {
        config,
        lora: rng.random_bool(0.25).then_some(lora),
        recomputed: rng.random_range(0..4),
        interleave,
        microbatches: rng.random_range(1..=5),
        batch: [rng.random_range(1..12), rng.random_range(8..40)],
    };
    (mesh, recipe)
}

#[test]
fn any_mesh_gives_the_numbers_of_one_process() {
    let (count, most_ranks) = if device() == "cpu" { (cases(30), 16) } else { (cases(3), 6) };
    for seed in 0..count {
        let (mesh, recipe) = draw(&mut Rng::seed_from_u64(seed.into()), most_ranks);
        // The test runner shows this if the test fails.
        println!("case {seed}: {mesh}, {recipe:?}");
        let (sizes, hsdp) = (mesh.to_string(), HsdpConfig::default());
        match seed % 4 {
            0 => compare(&sizes, &recipe, fine()),
            1 => compare(&sizes, &recipe, hsdp.shard_optimizer_over_replicas(true)),
            _ => compare(&sizes, &recipe, hsdp),
        }
    }
}

#[test]
fn stages_tokens_and_matrices_are_split_at_once() {
    compare(
        "pp=2,cp=2,tp=2",
        &Recipe { interleave: 2, ..Recipe::default() },
        HsdpConfig::default(),
    );
}
