//! Loads a safetensors file into the shards of a mesh, and exports it in a chosen type.

mod common;

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Parser;
use devicemesh::checkpoint::{Export, Pretrained};
use devicemesh::mesh::{Layout, Shape};
use devicemesh::model::{Init, Units};
use devicemesh::{DType, DataParallel, DeviceMesh, Hsdp, HsdpConfig, launch};
use safetensors::tensor::Metadata;

/// Load a safetensors file into the shards of a mesh, and export it
#[derive(Parser)]
struct Args {
    file: PathBuf,
    /// A new folder
    out: PathBuf,
    /// Replicas x shards
    #[arg(long, default_value = "2x2")]
    mesh: Shape,
    /// Export in bf16, and not in f32
    #[arg(long)]
    bf16: bool,
    #[command(flatten)]
    device: common::DeviceFlag,
}

/// A real model declares its own parameters. This one has whatever the file has, a unit for each.
fn describe(path: &Path) -> Result<Units, Box<dyn Error>> {
    let (mut file, mut len, mut header) = (File::open(path)?, [0; 8], Vec::new());
    file.read_exact(&mut len)?;
    file.take(u64::from_le_bytes(len).min(100_000_000)).read_to_end(&mut header)?;
    let (header, mut units) = (serde_json::from_slice::<Metadata>(&header)?, Units::new());
    for name in header.offset_keys() {
        let unit = units.add_unit(&name);
        units.add_param(
            unit,
            &name,
            &header.info(&name).ok_or("no such tensor")?.shape,
            Init::Constant(0.0),
        );
    }
    Ok(units)
}

fn main() -> launch::Exit {
    let Args { file, out, mesh, bf16, device } = Args::parse();
    launch::run(mesh.size(), |world| {
        let units = describe(&file)
            .map_err(|cause| format!("cannot read the header of {file:?}: {cause}"))?;
        let mesh = DeviceMesh::from_layout(world, device.pick(world)?, Layout::new(&mesh)?)?;
        let model = Hsdp::new(&mesh, units, HsdpConfig::default())?;
        Pretrained::new(&file).load(&model)?;
        model.check_replicas()?;
        Export::new(&out, if bf16 { DType::BF16 } else { DType::F32 }).save(&model)?;
        if mesh.rank() == 0 {
            println!("{} tensors are in {out:?}", model.units().params().len());
        }
        Ok(())
    })
}
