//! What rank 0 prints. All ranks make these calls, since the figures come from all of them.

use std::fmt;

use devicemesh::nn::Loss;
use devicemesh::{Buffer, DType, DeviceMesh, Group, ReduceOp, Result, launch};

const EVERY: u64 = 20;

/// With its count, shorter than a step's line, which can then overwrite it.
const BAR: usize = 20;

pub struct Report {
    everyone: Group,
    steps: u64,
    shows_bar: bool,
    loss: Buffer,
}

impl Report {
    pub fn new(mesh: &DeviceMesh, steps: u64) -> Result<Self> {
        let everyone = mesh.flatten(0..mesh.ndim())?.group(0)?.clone();
        let shows_bar = mesh.rank() == 0 && launch::stderr_is_terminal();
        Ok(Self { everyone, steps, shows_bar, loss: Buffer::zeros(mesh.device(), DType::F64, 1)? })
    }

    pub fn step(&mut self, step: u64, loss: &Loss, grad_norm: f32) -> Result<()> {
        if step == 1 || step == self.steps || step.is_multiple_of(EVERY) {
            self.loss.copy_from(&[loss.value()?])?;
            self.everyone.all_reduce(&mut self.loss, ReduceOp::Avg)?;
            if self.everyone.rank() == 0 {
                let [loss, norm] = [self.loss.to_vec()?[0], grad_norm.into()].map(seven_digits);
                println!("step {step} loss {loss} grad_norm {norm}");
            }
        }
        if self.shows_bar {
            let done = "#".repeat((BAR as f64 * step as f64 / self.steps as f64) as usize);
            // One piece, which the launcher keeps below the other lines.
            let bar = format!("[{done:.<BAR$}] {step}/{}\r", self.steps);
            eprint!("{}", if step < self.steps { &bar } else { "\r" });
        }
        Ok(())
    }

    pub fn note(&self, text: fmt::Arguments<'_>) {
        if self.everyone.rank() == 0 {
            println!("{text}");
        }
    }

    pub fn finish(self, sample: &[u8]) -> Result<()> {
        let device = self.everyone.device();
        let mine =
            Buffer::from_slice(device, &[device.memory_used()? as f64 / f64::from(1 << 20)])?;
        let mut all = Buffer::zeros(device, DType::F64, self.everyone.size())?;
        self.everyone.all_gather(&mine, &mut all)?;
        if self.everyone.rank() == 0 {
            println!("memory per rank on {}, in MiB: {:.1?}", device.kind(), all.to_vec::<f64>()?);
            // Quoted, so that no byte of it can steer the terminal.
            println!("sample: {:?}", String::from_utf8_lossy(sample));
        }
        Ok(())
    }
}

fn seven_digits(value: f64) -> String {
    let decimals = (6.0 - value.log10().floor()).clamp(0.0, 24.0) as usize;
    format!("{value:.decimals$}")
}
