//! Trains a convolutional network of candle's stock modules, unchanged, with DDP. It learns whether
//! the stripe in a noisy picture is horizontal or vertical.

mod common;

use clap::Parser;
use devicemesh::candle::candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use devicemesh::candle::candle_nn::{self, BatchNorm, Conv2d, Linear, VarBuilder, loss};
use devicemesh::candle::{Blueprint, Trainer};
use devicemesh::data::{Sampler, SamplerConfig};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{Ddp, DdpConfig, DeviceMesh, Optimizer, launch};

const RANKS: usize = 2;
const SIDE: usize = 8;
const PICTURES: usize = 1000;

/// Train a small convolutional network with DDP
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    device: common::DeviceFlag,
}

struct Net {
    conv: Conv2d,
    norm: BatchNorm,
    head: Linear,
}

impl Net {
    fn new(vb: VarBuilder<'_>) -> Result<Self> {
        Ok(Self {
            conv: candle_nn::conv2d_no_bias(1, 8, 3, Default::default(), vb.pp("conv"))?,
            norm: candle_nn::batch_norm(8, 1e-5, vb.pp("norm"))?,
            head: candle_nn::linear(8, 2, vb.pp("head"))?,
        })
    }
}

impl ModuleT for Net {
    fn forward_t(&self, pictures: &Tensor, train: bool) -> Result<Tensor> {
        let features = self.norm.forward_t(&self.conv.forward(pictures)?, train)?.relu()?;
        self.head.forward(&features.mean((2, 3))?)
    }
}

/// The pictures with these indices, and their classes.
fn pictures(numbers: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
    let picture = |&number: &usize| {
        (0..SIDE * SIDE).map(move |pixel| {
            let on_stripe = [pixel / SIDE, pixel % SIDE][number % 2] == number / 2 % SIDE;
            f32::from(on_stripe) + 0.3 * (((number + 1) * (pixel * pixel + 7)) as f32).sin()
        })
    };
    let pixels = Tensor::from_iter(numbers.iter().flat_map(picture), device)?;
    let classes = Tensor::from_iter(numbers.iter().map(|number| (number % 2) as u32), device)?;
    Ok((pixels.reshape(((), 1, SIDE, SIDE))?, classes))
}

fn main() -> launch::Exit {
    let Args { device } = Args::parse();
    launch::run(RANKS, |world| {
        let mesh = DeviceMesh::new(device.pick(world)?, [world.size()], ["replicate"])?;
        let mut blueprint = Blueprint::new();
        let net = blueprint.whole(Net::new)?;
        let model = Ddp::new(&mesh, blueprint.units(), DdpConfig::default())?;
        let trainer = Trainer::new(&model)?;
        let mut optimizer = AdamW::new(&model, 0.02, AdamWConfig::default())?;

        for batch in Sampler::new(&mesh, PICTURES, 64, SamplerConfig::default())?.take(60) {
            let (x, classes) = pictures(&batch.indices, trainer.device())?;
            let scores = trainer.forward_t(&net, &x)?;
            trainer.backward(&loss::cross_entropy(&scores, &classes)?)?;
            optimizer.step(&model)?;
        }

        let (x, classes) = pictures(&Vec::from_iter(PICTURES..PICTURES + 200), trainer.device())?;
        let scores = trainer.evaluating().forward_t(&net, &x)?;
        let right = scores.argmax(1)?.eq(&classes)?.to_dtype(DType::U32)?.sum_all()?;
        if mesh.rank() == 0 {
            println!("{} of 200 new pictures are right", right.to_scalar::<u32>()?);
        }
        Ok(())
    })
}
