//! The flag that every example takes.

use devicemesh::{DeviceKind, World};

#[derive(clap::Args)]
pub struct DeviceFlag {
    /// cpu or cuda [default: cuda if there is a GPU for every rank]
    #[arg(long)]
    device: Option<DeviceKind>,
}

impl DeviceFlag {
    /// The device that was asked for, or else the best one, which rank 0 announces.
    pub fn pick(&self, world: &World) -> DeviceKind {
        self.device.unwrap_or_else(|| {
            let best = DeviceKind::best_for(world.local_size());
            if world.rank() == 0 {
                eprintln!("using device {best}; choose with --device");
            }
            best
        })
    }
}
