//! A run that trains a language model on a text: its flags, its loop, its checkpoints and its output.
//!
//! The `finetune` example has this module too, with a model that is written in candle. So it uses nothing else of the
//! binary.

mod flags;
mod imported;
mod report;
mod training;

use std::error::Error;
use std::io::{self, Write};
use std::path::Path;

use devicemesh::launch::{self, Exit};
use devicemesh::mesh::Shape;
use devicemesh::model::Units;
use devicemesh::models::DecoderConfig;
use devicemesh::train::ModelFolder;
use devicemesh::{DataParallel, Ddp, DdpConfig, DeviceMesh, Hsdp, HsdpConfig, World};

pub use self::flags::Flags;
use self::flags::Strategy;
use self::training::Training;

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The computing half of a model. A strategy has the other half, its weights.
pub trait Network {
    /// A function that takes a rank's windows, of which there may be none, through forward and backward. That function
    /// counts the predicted tokens, and returns the sum of their losses.
    fn learner<Model: DataParallel + Clone + 'static>(
        &self,
        model: &Model,
    ) -> Outcome<impl Fn(&[&[u32]]) -> Outcome<f64>>;
}

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub flags: &'a Flags,
    pub text: &'a Path,
    /// With none, each host is a replica that is sharded over its ranks.
    pub mesh: Option<&'a Shape>,
}

impl Run<'_> {
    /// Trains what `describe` makes of the model's config, on as many `ranks` unless a launcher has started them.
    pub fn launch<N: Network>(
        self,
        ranks: usize,
        describe: impl FnOnce(&DeviceMesh, &DecoderConfig) -> Outcome<(N, Units)>,
    ) -> Exit {
        // Before there are ranks, so that none waits for a download.
        let announce = |name: &str| _ = writeln!(io::stderr(), "fetching {name}");
        let opened = ModelFolder::open(&self.flags.model);
        let folder = match opened.and_then(|folder| folder.fetch_weights(announce).map(|()| folder))
        {
            Ok(folder) => folder,
            Err(cause) => return cause.into(),
        };
        launch::run(ranks, |world| {
            let (mesh, dtype) = (self.make_mesh(world)?, self.flags.dtype());
            let training = Training::prepare(&mesh, self, &folder)?;
            let (network, units) = describe(&mesh, folder.config())?;
            match self.flags.strategy {
                Strategy::Hsdp => {
                    let config = HsdpConfig::default().param_dtype(dtype).divide_by_count();
                    training.run(&network, &Hsdp::new(&mesh, units, config)?)
                }
                Strategy::Ddp => {
                    let config = DdpConfig::default().param_dtype(dtype).divide_by_count();
                    training.run(&network, &Ddp::new(&mesh, units, config)?)
                }
            }
        })
    }

    fn make_mesh(self, world: &World) -> Outcome<DeviceMesh> {
        const NAMES: [&str; 2] = ["replicate", "shard"];
        let device = self.flags.device.map_or_else(|| world.best_device(), Ok)?;
        if self.flags.device.is_none() && world.rank() == 0 {
            let _ = writeln!(io::stderr(), "using device {device}; choose with --device");
        }
        let Some(shape) = self.mesh else { return Ok(DeviceMesh::over_hosts(device, NAMES)?) };
        match shape.as_ref().len() {
            dimensions @ (1 | 2) => Ok(DeviceMesh::new(device, shape, &NAMES[2 - dimensions..])?),
            _ => Err(format!("--mesh takes replicas x shards, such as 2x4, not {shape}"))?,
        }
    }
}
