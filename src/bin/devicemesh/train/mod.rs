//! `devicemesh train`: the library's decoder in the training run of `run`.

mod run;

use std::path::PathBuf;

use devicemesh::device::gpu_count;
use devicemesh::launch::Exit;
use devicemesh::mesh::Shape;
use devicemesh::models::{Decoder, PackedBatch};
use devicemesh::{DataParallel, DeviceKind, DeviceMesh};

use self::run::{Flags, Network, Outcome, Run};

/// The ranks with no `--mesh`, no launcher and no GPU.
const CPU_RANKS: usize = 2;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A UTF-8 text file
    #[arg(long, alias = "text", value_name = "FILE")]
    data: PathBuf,
    /// Replicas x shards. DDP makes replicas of all ranks [default: the launcher's ranks, else all GPUs, else 1x2]
    #[arg(long, value_name = "RxS")]
    mesh: Option<Shape>,
    #[command(flatten)]
    flags: Flags,
    /// As --recompute, for only the first N layers
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "recompute")]
    recompute_layers: usize,
}

impl Args {
    pub fn run(self) -> Exit {
        let ranks = match (&self.mesh, self.flags.device) {
            (Some(shape), _) => shape.size(),
            (None, Some(DeviceKind::Cpu)) => CPU_RANKS,
            (None, _) => gpu_count().unwrap_or(CPU_RANKS),
        };
        let recomputed = if self.flags.recompute { usize::MAX } else { self.recompute_layers };
        let run = Run { flags: &self.flags, text: &self.data, mesh: self.mesh.as_ref() };
        run.launch(ranks, |mesh: &DeviceMesh, config| {
            let (decoder, units) = Decoder::new(mesh, config)?;
            Ok((decoder.recompute(recomputed), units))
        })
    }
}

impl Network for Decoder {
    fn learner<Model: DataParallel + Clone + 'static>(
        &self,
        model: &Model,
    ) -> Outcome<impl Fn(&[&[u32]]) -> Outcome<f64>> {
        Ok(|windows: &[&[u32]]| Ok(self.learn(model, &PackedBatch::from_iter(windows))?.sum()?))
    }
}
