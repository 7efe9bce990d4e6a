//! What a step on the CPU takes of the process: threads, page faults and memory.

use std::fs;

use devicemesh::mesh::Layout;
use devicemesh::models::{Decoder, PackedBatch};
use devicemesh::optim::{AdamW, AdamWConfig};
use devicemesh::{DataParallel, Device, DeviceMesh, Hsdp, HsdpConfig, Optimizer, World};
use sha2::{Digest, Sha256};

use super::{small, story};
use crate::common::{Outcome, job_with};
use crate::training::support::weights;

struct Run {
    decoder: Decoder,
    model: Hsdp,
    optimizer: AdamW,
}

impl Run {
    fn new(world: &World, width: usize) -> Outcome<Self> {
        let mesh = DeviceMesh::from_layout(world, "cpu", Layout::new([world.size()])?)?;
        let (decoder, units) = Decoder::new(&mesh, &small(width)?)?;
        let model = Hsdp::new(&mesh, units, HsdpConfig::default().divide_by_count())?;
        Ok(Self { decoder, optimizer: AdamW::new(&model, 1e-3, AdamWConfig::default())?, model })
    }

    fn step(&mut self, tokens: usize) -> Outcome {
        let batch =
            PackedBatch::from_iter([Vec::from_iter(story().into_iter().cycle().take(tokens))]);
        self.decoder.learn(&self.model, &batch)?;
        self.model.clip_grad_norm(1.0)?;
        Ok(self.optimizer.step(&self.model)?)
    }
}

fn kernel_threads() -> Outcome<usize> {
    let names = fs::read_dir("/proc/self/task")?
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
    Ok(names.filter(|name| name.starts_with("kernels-")).count())
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let [one, three] = [1, 3].map(|threads| {
        let report = job_with(&[&format!("DEVICEMESH_THREADS={threads}")], 1, |world| {
            let mut run = Run::new(world, 192)?;
            run.step(400)?;
            assert_eq!(kernel_threads()?, threads - 1);
            eprintln!("{:?}", Sha256::digest(bytemuck::cast_slice(&weights(&run.model)?)));
            Ok(())
        });
        report.result.map(|()| report.stderr).unwrap()
    });
    assert_eq!(one, three);
}

#[test]
fn a_bad_number_of_threads_is_named() {
    let report = job_with(&["DEVICEMESH_THREADS=many"], 1, |world| Run::new(world, 8).map(drop));
    let error = report.result.unwrap_err().to_string();
    assert!(
        error.contains(r#"DEVICEMESH_THREADS must be auto or from 1 to 1024, not "many""#),
        "{error}"
    );
}

#[test]
fn a_steady_step_takes_no_page_fault_for_its_activations() {
    let report = job_with(&["DEVICEMESH_THREADS=1"], 1, |world| {
        let faults = || -> Outcome<u64> {
            let stat = fs::read_to_string("/proc/thread-self/stat")?;
            Ok(stat.rsplit(')').next().unwrap().split(' ').nth(8).unwrap().parse()?)
        };
        let (mut run, start) = (Run::new(world, 128)?, faults()?);
        (0..3).try_for_each(|_| run.step(400))?;
        let warm = faults()?;
        (0..3).try_for_each(|_| run.step(400))?;
        let (first, steady) = (warm - start, faults()? - warm);
        assert!(
            first > 1000 && steady < 10,
            "{first} faults in the first steps, and {steady} in the next"
        );
        Ok(())
    });
    report.result.unwrap();
}

#[test]
fn memory_grows_in_step_with_the_length_and_recomputing_saves_some() {
    let [short, long, recomputed] = [(200, 0), (2000, 0), (2000, 2)].map(|(tokens, layers)| {
        let report = job_with(&["DEVICEMESH_THREADS=1"], 1, |world| {
            let mut run = Run::new(world, 64)?;
            run.decoder = run.decoder.clone().recompute(layers);
            run.step(2)?;
            let before = Device::CPU.memory_peak()?;
            run.step(tokens)?;
            eprintln!("{}", Device::CPU.memory_peak()? - before);
            Ok(())
        });
        report.result.map(|()| report.stderr[0].trim().parse::<f64>().unwrap()).unwrap()
    });
    // One head's scores alone would take 16 MB.
    assert!(
        long < 11.0 * short && recomputed < 0.85 * long,
        "{short}, {long} and {recomputed} bytes"
    );
}
