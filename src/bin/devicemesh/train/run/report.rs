//! What rank 0 prints. All ranks make these calls, since the figures come from all of them.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use devicemesh::{Buffer, DType, DeviceMesh, Group, Result, launch};

const BAR_WIDTH: usize = 24;

pub struct Report {
    everyone: Group,
    last_step: u64,
    /// This rank's two figures, and those of all ranks.
    own: Buffer,
    gathered: Buffer,
}

/// What a rank knows of a step.
pub struct Step {
    pub number: u64,
    /// This rank's part of the mean loss.
    pub loss: f64,
    pub grad_norm: f32,
    /// The tokens of all ranks.
    pub tokens: usize,
    pub time: Duration,
}

impl Report {
    pub fn new(mesh: &DeviceMesh, last_step: u64) -> Result<Self> {
        Ok(Self {
            everyone: mesh.flatten(0..mesh.ndim())?.group(0)?.clone(),
            last_step,
            own: Buffer::zeros(mesh.device(), DType::F64, 2)?,
            gathered: Buffer::zeros(mesh.device(), DType::F64, 2 * mesh.size())?,
        })
    }

    /// Prints a step's line to stdout, and the progress to stderr: as a bar on a terminal, and elsewhere as a line.
    pub fn step(&mut self, Step { number, loss, grad_norm, tokens, time }: Step) -> Result<()> {
        let [losses, peaks] = self.gather([loss, mib(self.everyone.device().memory_peak()?)])?;
        let [loss, norm] = [losses.iter().sum(), grad_norm.into()].map(seven_digits);
        self.note(format_args!("step {number} loss {loss} grad_norm {norm}"));

        let (last, seconds) = (self.last_step, time.as_secs_f64());
        let (rate, left) = (tokens as f64 / seconds, (last - number) as f64 * seconds);
        let peak = peaks.into_iter().fold(0.0, f64::max);
        let speed = format!("{number}/{last} in {seconds:.2} s, {rate:.0} tokens/s");
        let outlook = format!("{left:.0} s left, peak {peak:.0} MiB");
        if launch::stderr_is_terminal() {
            let bar = "#".repeat((number as f64 / last as f64 * BAR_WIDTH as f64) as usize);
            self.to_stderr(format_args!("[{bar:-<BAR_WIDTH$}] {speed}, {outlook}\r"));
        } else if self.everyone.rank() == 0 {
            let now = mib(self.everyone.device().memory_used()?);
            self.to_stderr(format_args!("  {speed}, {now:.0} MiB on rank 0, {outlook}\n"));
        }
        Ok(())
    }

    /// A pre-emption may end the reader of the output first. `println!` would then panic before the save.
    pub fn note(&self, text: fmt::Arguments<'_>) {
        self.erase_bar();
        if self.everyone.rank() == 0 {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }

    pub fn warn(&self, text: fmt::Arguments<'_>) {
        self.to_stderr(format_args!("warning: {text}\n"));
    }

    pub fn memory(&mut self) -> Result<()> {
        let device = self.everyone.device().clone();
        let [now, _] = self.gather([mib(device.memory_used()?), 0.0])?;
        self.note(format_args!("memory per rank on {}, in MiB: {now:.1?}", device.kind()));
        Ok(())
    }

    /// Each of two figures, from every rank.
    fn gather(&mut self, own: [f64; 2]) -> Result<[Vec<f64>; 2]> {
        self.own.copy_from(&own)?;
        self.everyone.all_gather(&self.own, &mut self.gathered)?;
        let all = self.gathered.to_vec::<f64>()?;
        Ok([0, 1].map(|figure| all.iter().skip(figure).step_by(2).copied().collect()))
    }

    fn erase_bar(&self) {
        if launch::stderr_is_terminal() {
            self.to_stderr(format_args!("\x1b[K\r"));
        }
    }

    fn to_stderr(&self, text: fmt::Arguments<'_>) {
        if self.everyone.rank() == 0 {
            // In one write, so that the launcher never sees half a bar.
            let _ = io::stderr().write_all(text.to_string().as_bytes());
        }
    }
}

/// An error that ends the run is not printed over the bar.
impl Drop for Report {
    fn drop(&mut self) {
        self.erase_bar();
    }
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

fn seven_digits(value: f64) -> String {
    let decimals = (6.0 - value.log10().floor()).clamp(0.0, 24.0) as usize;
    format!("{value:.decimals$}")
}
