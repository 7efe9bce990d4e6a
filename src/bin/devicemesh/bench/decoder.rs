//! A training step of the decoder, against the rate at which the device multiplies the model's own matrices.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use clap::value_parser;
use devicemesh::launch::{self, Exit};
use devicemesh::models::{Architecture, Decoder, DecoderConfig, PackedBatch};
use devicemesh::nn::{Factor, Matrix};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DType, DataParallel, Device, DeviceMesh, Hsdp, HsdpConfig, Optimizer};
use serde_json::json;

use super::{Common, MAX_REPEATS, Result, median};

/// The sizes of Llama 3.2 1B.
const LLAMA_1B: &str = r#"{"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true}"#;
const ROUNDS: usize = 5;
/// Enough products in a round that a GPU's latency for the first hardly counts.
const PRODUCTS_IN_A_ROUND: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with a config.json; no weights are read [default: the sizes of Llama 3.2 1B]
    #[arg(long, value_name = "FOLDER")]
    model: Option<PathBuf>,
    /// The length of the one sequence of a step
    #[arg(long, default_value_t = 2048, value_parser = value_parser!(u32).range(1..=1 << 20))]
    tokens: u32,
    /// Timed steps, after one that is not. With 0, only the products are timed
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(0..=MAX_REPEATS))]
    steps: u32,
    /// Compute in bf16
    #[arg(long)]
    bf16: bool,
    #[command(flatten)]
    common: Common,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(1, |_| self.measure())
    }

    fn measure(&self) -> Result<()> {
        let config = self
            .model
            .as_ref()
            .map_or_else(|| DecoderConfig::from_json(LLAMA_1B), DecoderConfig::open)?;
        let (mesh, architecture) =
            (DeviceMesh::new(self.common.device, [1], ["shard"])?, config.architecture());
        let product_rate = self.product_rate(mesh.device(), architecture)? / 1e9;
        let (mut figures, mut line) = (
            json!({ "product_gflops": product_rate }),
            format!("products {product_rate:.1} GFLOP/s"),
        );
        if self.steps > 0 {
            mesh.device().release_idle_memory()?;
            let seconds = self.step_time(&mesh, &config)?;
            let (rate, peak) =
                (self.step_flops(architecture) / seconds / 1e9, mesh.device().memory_peak()? >> 20);
            let (step_ms, share) = (1e3 * seconds, rate / product_rate);
            figures = json!({ "product_gflops": product_rate, "step_ms": step_ms, "gflops": rate, "of_products": share, "peak_mib": peak });
            line += &format!(
                "\nstep {step_ms:.1} ms, {rate:.1} GFLOP/s, {:.0}% of the products' rate, peak {peak} MiB",
                100.0 * share
            );
        }
        Ok(writeln!(io::stdout(), "{}", if self.common.json { figures.to_string() } else { line })?)
    }

    fn dtype(&self) -> DType {
        if self.bf16 { DType::BF16 } else { DType::F32 }
    }

    /// The operations in a second over the three products of each of a layer's matrices.
    fn product_rate(&self, device: &Device, architecture: &Architecture) -> Result<f64> {
        let matrix = |shape @ [rows, columns]: [usize; 2]| {
            // A GPU multiplies equal values with less power, and so at a higher clock.
            let values = Vec::from_iter(
                (0..rows * columns).map(|index| (index % 1009) as f32 / 504.0 - 1.0),
            );
            Matrix::from_slice(device, shape, &values)?.into_dtype(self.dtype())
        };
        let (tokens, mut flops, mut seconds) = (self.tokens as usize, 0.0, 0.0);
        for [inputs, outputs] in matrices_of_a_layer(architecture) {
            let (x, weight, dy) =
                (matrix([tokens, inputs])?, matrix([outputs, inputs])?, matrix([tokens, outputs])?);
            let products: [[Factor<'_>; 2]; 3] = [
                [(&x).into(), weight.t()],
                [(&dy).into(), (&weight).into()],
                [dy.t(), (&x).into()],
            ];
            let round = |_| -> Result<f64> {
                let start = Instant::now();
                for [left, right] in products.repeat(PRODUCTS_IN_A_ROUND) {
                    Matrix::product(left, right)?;
                }
                device.synchronize()?;
                Ok(start.elapsed().as_secs_f64())
            };
            seconds += median((0..ROUNDS).map(round).collect::<Result<_>>()?);
            flops += (6 * PRODUCTS_IN_A_ROUND * tokens) as f64 * (inputs * outputs) as f64;
        }
        Ok(flops / seconds)
    }

    /// The median seconds of forward, backward, the clip and AdamW.
    fn step_time(&self, mesh: &DeviceMesh, config: &DecoderConfig) -> Result<f64> {
        let (decoder, units) = Decoder::new(mesh, config)?;
        let model = Hsdp::new(
            mesh,
            units,
            HsdpConfig::default().param_dtype(self.dtype()).divide_by_count(),
        )?;
        let mut optimizer = AdamW::new(&model, 1e-4, AdamWConfig::default())?;
        let vocabulary = config.architecture().vocabulary as u64;
        let tokens = (0..=u64::from(self.tokens)).map(|index| (index * index % vocabulary) as u32);
        let batch = PackedBatch::from_iter([Vec::from_iter(tokens)]);
        let (mut losses, mut seconds) = (Vec::new(), Vec::new());
        for _ in 0..=self.steps {
            let start = Instant::now();
            let loss = decoder.learn(&model, &batch)?;
            model.clip_grad_norm_deferred(1.0)?;
            optimizer.step(&model)?;
            losses.push(loss.sum()?);
            seconds.push(start.elapsed().as_secs_f64());
        }
        match losses[losses.len() - 1] < losses[0] {
            true => Ok(median(seconds.split_off(1))),
            false => Err(format!("the loss did not fall: {losses:?}").into()),
        }
    }

    /// As it is usually counted: 6 for each weight of a matrix and token, and the causal half of attention.
    fn step_flops(&self, architecture: &Architecture) -> f64 {
        let Architecture { vocabulary, width, heads, head_width, .. } = *architecture;
        let of_a_layer: usize = matrices_of_a_layer(architecture)
            .iter()
            .map(|[inputs, outputs]| inputs * outputs)
            .sum();
        let (tokens, layers) = (f64::from(self.tokens), architecture.layers.len() as f64);
        6.0 * tokens
            * (layers * (of_a_layer as f64 + tokens * (heads * head_width) as f64)
                + (vocabulary * width) as f64)
    }
}

/// The inputs and outputs of each.
fn matrices_of_a_layer(architecture: &Architecture) -> [[usize; 2]; 7] {
    let Architecture { width, mlp_width, heads, key_heads, head_width, .. } = *architecture;
    let (queries, keys) = (heads * head_width, key_heads * head_width);
    [
        [width, queries],
        [width, keys],
        [width, keys],
        [queries, width],
        [width, mlp_width],
        [width, mlp_width],
        [mlp_width, width],
    ]
}
