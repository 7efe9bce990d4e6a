//! Builds a mesh, and prints each rank's group along every dimension.

mod common;

use clap::Parser;
use devicemesh::mesh::Shape;
use devicemesh::{DeviceMesh, launch};

/// Print each rank's groups in a mesh
#[derive(Parser)]
struct Args {
    /// The size of each dimension
    #[arg(long, default_value = "2x4")]
    mesh: Shape,
    /// A name for each dimension [default: replicate,shard for two, or else dim0,dim1,...]
    #[arg(long, value_delimiter = ',')]
    names: Option<Vec<String>>,
    #[command(flatten)]
    device: common::DeviceFlag,
}

fn main() -> launch::Exit {
    let Args { mesh: shape, names, device } = Args::parse();
    let names = names.unwrap_or_else(|| match shape.as_ref().len() {
        2 => vec!["replicate".into(), "shard".into()],
        ndim => (0..ndim).map(|dim| format!("dim{dim}")).collect(),
    });
    launch::run(shape.size(), |world| {
        let mesh =
            DeviceMesh::new(device.pick(world)?, shape, names.iter().map(|name| name.trim()))?;
        let groups =
            mesh.groups()?.iter().map(|group| format!("{} {:?}", group.name(), group.ranks()));
        println!("rank {}: {}", mesh.rank(), Vec::from_iter(groups).join(" "));
        Ok(())
    })
}
