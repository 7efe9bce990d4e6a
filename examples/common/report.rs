//! What rank 0 prints. All ranks make these calls, since the figures come from all of them.

use std::fmt;
use std::io::{self, Write};

use devicemesh::{Buffer, DType, DeviceMesh, Group, ReduceOp, Result};

pub struct Report {
    everyone: Group,
    loss: Buffer,
}

impl Report {
    pub fn new(mesh: &DeviceMesh) -> Result<Self> {
        let everyone = mesh.flatten(0..mesh.ndim())?.group(0)?.clone();
        Ok(Self { everyone, loss: Buffer::zeros(mesh.device(), DType::F64, 1)? })
    }

    /// Prints the mean of the ranks' losses.
    pub fn step(&mut self, step: u64, loss: f64, grad_norm: f32) -> Result<()> {
        self.loss.copy_from(&[loss])?;
        self.everyone.all_reduce(&mut self.loss, ReduceOp::Avg)?;
        let [loss, norm] = [self.loss.to_vec()?[0], grad_norm.into()].map(seven_digits);
        self.note(format_args!("step {step} loss {loss} grad_norm {norm}"));
        Ok(())
    }

    /// A pre-emption may end the reader of the output first. `println!` would then panic before the save.
    pub fn note(&self, text: fmt::Arguments<'_>) {
        if self.everyone.rank() == 0 {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }

    pub fn memory(&self) -> Result<()> {
        let device = self.everyone.device();
        let mine =
            Buffer::from_slice(device, &[device.memory_used()? as f64 / f64::from(1 << 20)])?;
        let mut all = Buffer::zeros(device, DType::F64, self.everyone.size())?;
        self.everyone.all_gather(&mine, &mut all)?;
        let all = all.to_vec::<f64>()?;
        self.note(format_args!("memory per rank on {}, in MiB: {all:.1?}", device.kind()));
        Ok(())
    }
}

fn seven_digits(value: f64) -> String {
    let decimals = (6.0 - value.log10().floor()).clamp(0.0, 24.0) as usize;
    format!("{value:.decimals$}")
}
