//! A seeded training run of a small decoder, which must be the same on every mesh.

use devicemesh::model::Param;
use devicemesh::models::{Decoder, DecoderConfig, Lora, PackedBatch, Staging};
use devicemesh::nn::TokenLosses;
use devicemesh::{Buffer, DataParallel, DeviceMesh, Group, Optimizer, ReduceOp, Result};
use rand::rngs::Xoshiro256PlusPlus as Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::training::support::{Strategy, noise};

#[derive(Clone, Debug)]
pub struct Recipe {
    pub config: Value,
    pub lora: Option<Lora>,
    pub recomputed: usize,
    pub interleave: usize,
    pub microbatches: usize,
    /// The sequences of a step, and the most tokens in one.
    pub batch: [usize; 2],
}

impl Default for Recipe {
    fn default() -> Self {
        let config = json!({
            "model_type": "llama", "vocab_size": 37, "hidden_size": 14, "intermediate_size": 19, "num_hidden_layers": 5,
            "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 4, "tie_word_embeddings": true,
            "attention_bias": true, "mlp_bias": true, "initializer_range": 0.2, "pad_token_id": 30,
        });
        Self { config, lora: None, recomputed: 0, interleave: 1, microbatches: 3, batch: [7, 23] }
    }
}

pub struct Run<M> {
    pub decoder: Decoder,
    pub model: M,
    recipe: Recipe,
    mesh: DeviceMesh,
    everyone: Group,
}

impl Recipe {
    pub fn start<S: Strategy>(&self, mesh: &DeviceMesh, strategy: S) -> Result<Run<S::Model>> {
        let mut staging = Staging::default();
        staging.interleave = self.interleave;
        let config = DecoderConfig::from_json(&self.config.to_string())?;
        let (mut decoder, mut units) = Decoder::staged(mesh, &config, staging)?;
        if let Some(lora) = &self.lora {
            decoder = decoder.with_lora(&mut units, lora)?;
        }
        let model = strategy.with_count().build(mesh, units)?;
        // Zeros would hide a bias that is added twice, and a wrong gradient of an adapter's first half.
        let starts_at_zero =
            |param: &&Param| param.name().ends_with(".bias") || param.name().contains("lora_B");
        for (seed, param) in model.units().params().iter().filter(starts_at_zero).enumerate() {
            let values =
                noise(param.part().global_len(), seed).into_iter().map(|value| 0.1 * value);
            model.write(param.id(), Vec::from_iter(values).as_slice().into())?;
        }
        let (decoder, everyone) = (decoder.recompute(self.recomputed), mesh.whole_group()?);
        Ok(Run { decoder, model, recipe: self.clone(), mesh: mesh.clone(), everyone })
    }
}

impl<M: DataParallel> Run<M> {
    /// Returns the mean loss and the gradient norm.
    pub fn step(&self, number: u64, optimizers: &mut [&mut dyn Optimizer]) -> Result<[f32; 2]> {
        let (batches, trained) = self.batches(number);
        let loss = self.total(self.decoder.learn_microbatches(&self.model, &batches)?)? / trained;
        let norm = self.model.clip_grad_norm(f32::INFINITY)?;
        optimizers.iter_mut().try_for_each(|optimizer| optimizer.step(&self.model))?;
        Ok([loss as f32, norm])
    }

    pub fn validation_loss(&self) -> Result<f32> {
        let (batches, trained) = self.batches(u64::MAX);
        Ok((self.total(self.decoder.evaluate_microbatches(&self.model, &batches)?)? / trained)
            as f32)
    }

    /// This rank's microbatches, which differ in size and may be empty, and the trained tokens of all ranks.
    fn batches(&self, step: u64) -> (Vec<PackedBatch>, f64) {
        let (Recipe { batch: [sequences, longest], microbatches, config, .. }, mut rng) =
            (self.recipe.clone(), Rng::seed_from_u64(step));
        let ((rank, ranks), vocabulary) =
            (self.mesh.data_rank(), config["vocab_size"].as_u64().unwrap() as u32);
        let (mut batches, mut trained) = (vec![PackedBatch::new(); microbatches], 0);
        for number in 0..sequences {
            let len = if number == 0 { longest } else { rng.random_range(0..=longest) };
            // A sequence that started with the padding would start with zeros, whose gradient each norm blows up.
            let tokens = Vec::from_iter(
                (0..len).map(|index| rng.random_range(0..vocabulary) * u32::from(index > 0)),
            );
            let is_trained = |index: usize| !(index + number).is_multiple_of(4);
            trained += (1..len).filter(|&index| is_trained(index)).count();
            if number % ranks == rank {
                batches[number / ranks % microbatches].push_numbered(number, &tokens, is_trained);
            }
        }
        (batches, trained as f64)
    }

    fn total(&self, losses: Vec<TokenLosses>) -> Result<f64> {
        let own: f64 = losses.iter().map(TokenLosses::sum).sum::<Result<_>>()?;
        let mut total = Buffer::from_slice(self.mesh.device(), &[own])?;
        self.everyone.all_reduce(&mut total, ReduceOp::Sum)?;
        Ok(total.to_vec()?[0])
    }
}
