//! `devicemesh bench`

mod checkpoint;
mod collective;
mod coordinator;
mod decoder;
mod elastic;
mod kernels;
mod mlp;
mod optimizer;
mod step;

use devicemesh::launch::Exit;
use devicemesh::{Buffer, DeviceKind, Group, ReduceOp};

use self::collective::Collective;
use crate::Result;

/// The most calls or steps that are timed; each one's time is kept.
const MAX_REPEATS: i64 = 10_000_000;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// Sum a buffer over all ranks, in place
    AllReduce(collective::Args),
    /// Sum a buffer over all ranks, and leave each with one slice
    ReduceScatter(collective::Args),
    /// Fill a buffer with one slice from each rank, in place
    AllGather(collective::Args),
    /// Forward, backward and AdamW of a multi-layer perceptron
    Step(step::Args),
    /// A line of JSON for each step that each replica of an elastic run makes with that perceptron
    Elastic(elastic::Args),
    /// A training step of the decoder on one device, against the rate of its matrix products
    Decoder(decoder::Args),
    /// The memory of a real model's training state, and the time of its optimizer
    Optimizer(optimizer::Args),
    /// Saving and loading a checkpoint, against a plain durable copy of as many bytes
    Checkpoint(checkpoint::Args),
    /// The optimizers and other kernels on one device, against its memory's bandwidth
    Kernels(kernels::Args),
    /// What meetings and the checks of a step cost rank 0, with thousands of simulated ranks
    Coordinator(coordinator::Args),
}

#[derive(clap::Args)]
struct Common {
    /// cpu or cuda
    #[arg(long, default_value = "cpu")]
    device: DeviceKind,
    /// Print one line of JSON for each result
    #[arg(long)]
    json: bool,
}

impl Benchmark {
    pub fn run(self) -> Exit {
        match self {
            Self::AllReduce(args) => args.run(Collective::AllReduce),
            Self::ReduceScatter(args) => args.run(Collective::ReduceScatter),
            Self::AllGather(args) => args.run(Collective::AllGather),
            Self::Step(args) => args.run(),
            Self::Elastic(args) => args.run(),
            Self::Decoder(args) => args.run(),
            Self::Optimizer(args) => args.run(),
            Self::Checkpoint(args) => args.run(),
            Self::Kernels(args) => args.run(),
            Self::Coordinator(args) => args.run(),
        }
    }
}

fn size(text: &str) -> std::result::Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// One figure from each rank's.
fn combine(everyone: &Group, op: ReduceOp, figure: f64) -> Result<f64> {
    let mut buffer = Buffer::from_slice(everyone.device(), &[figure])?;
    everyone.all_reduce(&mut buffer, op)?;
    Ok(buffer.to_vec()?[0])
}
