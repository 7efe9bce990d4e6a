//! What rank 0 prints. All ranks make these calls, since the figures come from all of them.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use devicemesh::train::{DataSummary, Dataset, Sample};
use devicemesh::{Buffer, DType, DeviceMesh, Group, Result, launch};

use super::{Outcome, is_first_replica, seven_digits, trained_tokens};

const BAR_WIDTH: usize = 24;
/// The most figures that a rank gives at once.
const FIGURES: usize = 5;

pub struct Report {
    everyone: Group,
    /// How many ranks work on the same samples. Each counts their tokens, and has a part of their loss.
    ranks_of_a_sample: f64,
    /// This rank's figures, and those of all ranks.
    own: Buffer,
    gathered: Buffer,
}

/// What a rank knows of a step.
#[derive(Clone, Copy, Default)]
pub struct OwnStep {
    pub number: u64,
    pub lr: f64,
    /// The sum over its trained tokens.
    pub loss: f64,
    pub trained_tokens: usize,
    pub tokens: usize,
    pub grad_norm: f32,
    pub time: Duration,
    /// For data and for other ranks.
    pub waited: Duration,
}

impl OwnStep {
    /// Adds the tokens of these samples.
    pub fn count(&mut self, microbatches: &[Vec<Sample>]) {
        for samples in microbatches {
            let sequences = samples.iter().flat_map(|sample| &sample.sequences);
            self.tokens += sequences.map(|sequence| sequence.tokens.len()).sum::<usize>();
            self.trained_tokens += trained_tokens(samples);
        }
    }
}

/// A step of all ranks.
pub struct Step {
    pub number: u64,
    pub lr: f64,
    /// NaN if the batch had no trained token.
    pub loss: f64,
    pub grad_norm: f32,
    pub tokens_per_second: f64,
    /// The mean over the ranks.
    pub waiting_share: f64,
    /// The highest of any rank so far.
    pub peak_mib: f64,
}

impl Report {
    pub fn new(mesh: &DeviceMesh) -> Result<Self> {
        Ok(Self {
            everyone: mesh.whole_group()?,
            ranks_of_a_sample: (mesh.size() / mesh.data_rank().1) as f64,
            own: Buffer::zeros(mesh.device(), DType::F64, FIGURES)?,
            gathered: Buffer::zeros(mesh.device(), DType::F64, FIGURES * mesh.size())?,
        })
    }

    /// Whether this is the rank that prints.
    pub fn prints(&self) -> bool {
        self.everyone.rank() == 0
    }

    /// Says what the data of a `flag` has, and what will be lost of it.
    pub fn describe(&self, flag: &str, data: &Dataset) -> Outcome {
        if !self.prints() {
            return Ok(());
        }
        let (DataSummary { tokens, cut, untrained, .. }, samples, seq_len) =
            (data.summary()?, data.samples(), data.seq_len());
        if untrained == samples {
            Err(format!("no sample of {flag} has a trained token within --seq-len {seq_len}"))?;
        }
        if !is_first_replica() {
            return Ok(());
        }
        self.to_stderr(format_args!("{flag} has {samples} samples, with {tokens} tokens\n"));
        if cut > 0 {
            self.warn(format_args!(
                "{cut} of the {samples} samples are longer than --seq-len {seq_len}, and are cut"
            ));
        }
        if untrained > 0 {
            self.warn(format_args!("{untrained} of the {samples} samples have no trained token within --seq-len {seq_len}"));
        }
        Ok(())
    }

    /// Prints a step's line to stdout, and the progress to stderr: as a bar on a terminal, and elsewhere as a line.
    pub fn step(&mut self, own: OwnStep, last: u64) -> Result<Step> {
        let (OwnStep { number, lr, grad_norm, .. }, seconds) = (own, own.time.as_secs_f64());
        let peak = mib(self.everyone.device().memory_peak()?);
        let waiting = (own.waited.as_secs_f64() / seconds).min(1.0);
        let [losses, trained, tokens, waiting, peaks] =
            self.gather([own.loss, own.trained_tokens as f64, own.tokens as f64, waiting, peak])?;
        let [trained, tokens] =
            [trained, tokens].map(|counts| sum(&counts) / self.ranks_of_a_sample);
        let (loss, peak) = (sum(&losses) / trained, peaks.into_iter().fold(0.0, f64::max));
        if trained == 0.0 {
            self.note(format_args!("batch {number} has no trained token, and is skipped"));
        } else {
            let [loss, norm] = [loss, grad_norm.into()].map(seven_digits);
            self.note(format_args!("step {number} loss {loss} grad_norm {norm}"));
        }

        let (rate, left) = (tokens / seconds, (last - number) as f64 * seconds);
        let speed = format!("{number}/{last} in {seconds:.2} s, {rate:.0} tokens/s");
        let outlook = format!("{left:.0} s left, peak {peak:.0} MiB");
        if launch::stderr_is_terminal() {
            let bar = "#".repeat((number as f64 / last as f64 * BAR_WIDTH as f64) as usize);
            self.to_stderr(format_args!("[{bar:-<BAR_WIDTH$}] {speed}, {outlook}\r"));
        } else if self.prints() {
            let now = mib(self.everyone.device().memory_used()?);
            self.to_stderr(format_args!("  {speed}, {now:.0} MiB on rank 0, {outlook}\n"));
        }
        Ok(Step {
            number,
            lr,
            loss,
            grad_norm,
            tokens_per_second: rate,
            waiting_share: sum(&waiting) / waiting.len() as f64,
            peak_mib: peak,
        })
    }

    /// The mean loss of all ranks' tokens. This rank's samples have `count` of them.
    pub fn mean(&mut self, total: f64, count: usize) -> Result<f64> {
        let [totals, counts] = self.gather([total, count as f64])?;
        Ok(sum(&totals) / (sum(&counts) / self.ranks_of_a_sample))
    }

    /// A pre-emption may end the reader of the output first. `println!` would then panic before the save.
    pub fn note(&self, text: fmt::Arguments<'_>) {
        self.erase_bar();
        if self.prints() {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }

    pub fn warn(&self, text: fmt::Arguments<'_>) {
        self.to_stderr(format_args!("warning: {text}\n"));
    }

    pub fn memory(&mut self) -> Result<()> {
        let device = self.everyone.device().clone();
        let [now] = self.gather([mib(device.memory_used()?)])?;
        self.note(format_args!("memory per rank on {}, in MiB: {now:.1?}", device.kind()));
        Ok(())
    }

    /// Each of some figures, from every rank.
    fn gather<const N: usize>(&mut self, figures: [f64; N]) -> Result<[Vec<f64>; N]> {
        let mut own = [0.0; FIGURES];
        own[..N].copy_from_slice(&figures);
        self.own.copy_from(&own)?;
        self.everyone.all_gather(&self.own, &mut self.gathered)?;
        let all = self.gathered.to_vec::<f64>()?;
        Ok(std::array::from_fn(|figure| {
            all.iter().skip(figure).step_by(FIGURES).copied().collect()
        }))
    }

    fn erase_bar(&self) {
        if launch::stderr_is_terminal() {
            self.to_stderr(format_args!("\x1b[K\r"));
        }
    }

    fn to_stderr(&self, text: fmt::Arguments<'_>) {
        if self.prints() {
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

fn sum(figures: &[f64]) -> f64 {
    figures.iter().sum()
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
