//! The kernels' bandwidth, compared with that of a plain copy, which is the most that the memory allows.

use std::io::{self, Write};
use std::time::Instant;

use clap::value_parser;
use devicemesh::launch::{self, Exit};
use devicemesh::model::{Init, Units};
use devicemesh::nn::{Activation, Embedding, Linear, Matrix, Tokens};
use devicemesh::optim::{AdamW, AdamWConfig, Sgd, SgdConfig};
use devicemesh::{
    Buffer, DType, DataParallel, DeviceKind, DeviceMesh, Hsdp, HsdpConfig, Optimizer,
};
use serde_json::json;

use super::{Common, Result, median};

/// The rows of each operand, as if they were a batch's tokens.
const ROWS: usize = 8192;
const ROUNDS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// The size of each operand; it should be far larger than any cache
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..=4096))]
    mib: u16,
    /// Fail if an elementwise kernel reaches less than this share of a copy's bandwidth
    #[arg(long, value_name = "PERCENT")]
    at_least: Option<u32>,
    #[command(flatten)]
    common: Common,
}

impl Args {
    pub fn run(self) -> Exit {
        launch::run(1, |_| self.measure())
    }

    fn measure(&self) -> Result<()> {
        let mesh = DeviceMesh::new(self.common.device, [1], ["shard"])?;
        let columns = (usize::from(self.mib) << 18) / ROWS;
        let mut bench = Bench { mesh, columns, json: self.common.json, rates: Vec::new() };
        let ones = bench.ones(columns)?;
        bench.arithmetic(&ones)?;
        bench.step(&ones)?;
        bench.casts(&ones)?;
        bench.activation(&ones)?;
        let elementwise = 1..bench.rates.len();
        bench.sums_of_rows(&ones)?;

        let Some(least) = self.at_least else { return Ok(()) };
        let slow = Vec::from_iter(bench.rates[elementwise].iter().filter_map(|rate| {
            let percent = 100.0 * rate.gb_per_s / bench.rates[0].gb_per_s;
            (percent < least.into()).then(|| format!("{} ({percent:.1}%)", rate.kernel))
        }));
        if !slow.is_empty() {
            return Err(format!("below {least}% of a copy's bandwidth: {}", slow.join(", ")).into());
        }
        Ok(())
    }
}

struct Bench {
    mesh: DeviceMesh,
    columns: usize,
    json: bool,
    /// The rates so far. The first is that of the plain copy.
    rates: Vec<Rate>,
}

struct Rate {
    kernel: &'static str,
    gb_per_s: f64,
}

impl Bench {
    /// Times a kernel and prints its rate. `bytes` is what it reads and writes for each element of an operand.
    fn time<T>(
        &mut self,
        kernel: &'static str,
        bytes: usize,
        mut launch: impl FnMut() -> devicemesh::Result<T>,
    ) -> Result<()> {
        let device = self.mesh.device();
        // Enough launches that the latency of the first, and the wait for the last, hardly count.
        let launches = if device.kind() == DeviceKind::Cpu { 2 } else { 8 };
        // The first launch allocates.
        launch()?;
        device.synchronize()?;
        let round = |_| -> Result<f64> {
            let start = Instant::now();
            (0..launches).try_for_each(|_| launch().map(drop))?;
            device.synchronize()?;
            Ok(start.elapsed().as_secs_f64())
        };
        let seconds = median((0..ROUNDS).map(round).collect::<Result<_>>()?);
        let gb_per_s = (launches * bytes * ROWS * self.columns) as f64 / seconds / 1e9;
        self.rates.push(Rate { kernel, gb_per_s });
        let share = gb_per_s / self.rates[0].gb_per_s;
        let line = match self.json {
            true => json!({ "kernel": kernel, "gb_per_s": gb_per_s, "of_copy": share }).to_string(),
            false => format!("{kernel:29} {gb_per_s:8.1} GB/s {:5.0}% of a copy's", 100.0 * share),
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }

    fn ones(&self, columns: usize) -> Result<Matrix> {
        Ok(Matrix::from_slice(self.mesh.device(), [ROWS, columns], &vec![1.0; ROWS * columns])?)
    }

    fn arithmetic(&mut self, ones: &Matrix) -> Result<()> {
        let mut copy = Buffer::zeros(self.mesh.device(), DType::F32, ROWS * self.columns)?;
        let mut sum = self.ones(self.columns)?;
        self.time("copy", 8, || copy.copy_from(ones))?;
        self.time("scale", 8, || sum.scale(-1.0))?;
        self.time("add", 12, || sum.add(ones))
    }

    /// The kernels between one backward and the next. A model of one rank makes no collective, and the host
    /// waits for nothing.
    fn step(&mut self, ones: &Matrix) -> Result<()> {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let param = units.add_param(unit, "weight", [ROWS, self.columns], Init::Constant(1.0));
        let model = Hsdp::new(&self.mesh, units, HsdpConfig::default())?;
        model.backward(unit, |_, grads| grads.overwrite(param)?.0.copy_from(ones))?;
        model.zero_grad()?;
        // This backward writes nothing. It gets the same gradient buffer again, which still holds the ones.
        let backward = || model.backward(unit, |_, grads| grads.overwrite(param).map(drop));
        self.time("sum of squares", 4, || {
            backward()?;
            model.clip_grad_norm_deferred(1.0)?;
            model.zero_grad()
        })?;
        let mut sgd = Sgd::new(&model, 1e-3, SgdConfig::default().momentum(0.9))?;
        self.time("sgd", 20, || backward().and_then(|()| sgd.step(&model)))?;
        let mut adamw = AdamW::new(&model, 1e-3, AdamWConfig::default())?;
        self.time("adamw", 28, || backward().and_then(|()| adamw.step(&model)))
    }

    fn casts(&mut self, ones: &Matrix) -> Result<()> {
        let narrow = ones.to_dtype(DType::BF16)?;
        self.time("f32 to bf16", 6, || ones.to_dtype(DType::BF16))?;
        self.time("bf16 to f32", 6, || narrow.to_dtype(DType::F32))
    }

    fn activation(&mut self, ones: &Matrix) -> Result<()> {
        self.time("silu", 8, || Activation::Silu.forward(ones))
    }

    fn sums_of_rows(&mut self, dy: &Matrix) -> Result<()> {
        let mut units = Units::new();
        let unit = units.add_unit("only");
        let linear = Linear::new(&mut units, unit, "linear", 1, self.columns);
        units.freeze(linear.weight());
        let shape = [ROWS, self.columns];
        let table = Embedding::new(&mut units, unit, "table", shape, Init::Constant(1.0));
        let (model, x) = (Hsdp::new(&self.mesh, units, HsdpConfig::default())?, self.ones(1)?);
        self.time("bias gradient", 4, || {
            model.backward(unit, |_, grads| linear.backward_params(grads, &x, dy))
        })?;
        // An odd stride visits each row of the table once.
        for (kernel, bytes, stride) in
            [("embedding gradient", 12, 2731), ("embedding gradient, one token", 4, 0)]
        {
            let tokens = Tokens::new(self.mesh.device(), (0..ROWS).map(|row| row * stride % ROWS))?;
            self.time(kernel, bytes, || {
                model.backward(unit, |_, grads| table.backward(grads, &tokens, dy))
            })?;
        }
        Ok(())
    }
}
