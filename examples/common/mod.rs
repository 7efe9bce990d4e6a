//! The flag that every example takes.

use devicemesh::{DeviceKind, Result, World};

#[derive(clap::Args)]
pub struct DeviceFlag {
    /// cpu or cuda [default: cuda if there is a GPU for every rank]
    #[arg(long)]
    device: Option<DeviceKind>,
}

impl DeviceFlag {
    /// The device that was asked for, or else the best one, which rank 0 announces.
    pub fn pick(&self, world: &World) -> Result<DeviceKind> {
        if let Some(device) = self.device {
            return Ok(device);
        }
        let best = world.best_device()?;
        let is_first_replica = std::env::var_os("DEVICEMESH_REPLICA").is_none_or(|it| it == "0");
        if world.rank() == 0 && is_first_replica {
            eprintln!("using device {best}; choose with --device");
        }
        Ok(best)
    }
}
