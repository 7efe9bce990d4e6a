//! How much memory is held, and how many mappings. Each test has a process to itself.

use std::fs;

use devicemesh::ErrorKind::OutOfMemory;
use devicemesh::model::{Init, Units};
use devicemesh::nn::Matrix;
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{Buffer, DType, DataParallel, Device, DeviceMesh, Optimizer, Result};
use memmap2::MmapRaw;

use crate::common::{assert_error, on_processes};
use crate::training::support::{hsdp, mesh, read};

const MIB: usize = 1 << 20;

#[test]
fn small_matrices_that_are_kept_do_not_hold_large_buffers() -> Result<()> {
    on_processes(1, |world| {
        let mesh = mesh(world, &[1])?;
        let (device, mut predictions) = (mesh.device(), Vec::new());
        let before = device.memory_used()?;
        let held = || device.memory_used().map(|now| now.saturating_sub(before) / MIB);
        for _ in 0..50 {
            drop(Matrix::zeros(device, [4096, 1024])?);
            predictions.push(Matrix::from_slice(device, [1, 1024], &[1.0; 1024])?);
        }
        // On the CPU, the process's share of the test program's code varies with the other tests.
        assert!((8..32).contains(&held()?), "{} MiB", held()?);
        let with_idle = device.memory_used()?;
        device.release_idle_memory()?;
        assert!(device.memory_used()? + 12 * MIB < with_idle);
        for prediction in predictions {
            assert_eq!(prediction.norm()?, 32.0);
        }
        Ok(())
    })
}

#[test]
fn many_small_units_need_few_mappings() -> Result<()> {
    on_processes(1, |_| {
        let mut units = Units::new();
        let layers = Vec::from_iter((0..16_500).map(|index| {
            let unit = units.add_unit(index.to_string());
            (unit, units.add_param(unit, index.to_string(), [8], Init::Constant(0.0)))
        }));
        let model = hsdp(&DeviceMesh::new("cpu", [1], ["shard"])?, units)?;
        let mut optimizer = AdamW::new(&model, 0.5, AdamWConfig::default())?;
        for &(unit, param) in layers.iter().rev() {
            model.backward(unit, |_, grads| grads.add_to(param)?.copy_from(&[1.0f32; 8]))?;
        }
        optimizer.step(&model)?;
        assert!(read(&model, layers[16_499].1)?.iter().all(|weight| (weight + 0.5).abs() < 1e-5));
        assert!(fs::read_to_string("/proc/self/maps")?.lines().count() < 1000);
        Ok(())
    })
}

#[test]
fn the_limit_on_mappings_is_named() -> Result<()> {
    let limit: usize =
        fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    if limit > 1 << 20 {
        eprintln!("skipped: this host allows {limit} mappings, which are too many to make");
        return Ok(());
    }
    on_processes(1, |_| {
        let (file, mut mappings) = (tempfile::tempfile()?, Vec::with_capacity(limit));
        file.set_len(1)?;
        while let Ok(mapping) = MmapRaw::map_raw(&file) {
            mappings.push(mapping);
        }
        // So large that it needs a mapping of its own.
        let refused = Buffer::zeros(&Device::CPU, DType::U8, 65 * MIB);
        drop(mappings);
        assert_error(refused, OutOfMemory, "vm.max_map_count");
        Ok(())
    })
}
