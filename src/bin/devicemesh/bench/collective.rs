//! The time of one collective over a range of sizes, with nccl-tests' flags and columns.

use std::io::{self, Write};
use std::iter;
use std::time::Instant;

use clap::value_parser;
use devicemesh::device::{AsViewMut, Element};
use devicemesh::half::{bf16, f16};
use devicemesh::launch::{self, Binding, Exit};
use devicemesh::{Buffer, DeviceKind, Group, ReduceOp, World};
use serde::Serialize;

use super::{Common, MAX_REPEATS, Result, combine, median, size};
use crate::run::BindTo;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
}

#[derive(clap::Args)]
pub struct Args {
    /// Ranks to start
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// The smallest whole buffer, such as 64, 8K or 25MiB; units are powers of 1024
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "64", value_parser = size)]
    minbytes: u64,
    /// The largest [default: 32M, or the smallest if that is larger]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<u64>,
    /// The factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 2, value_parser = value_parser!(u64).range(2..))]
    stepfactor: u64,
    /// Timed calls for each size
    #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=MAX_REPEATS))]
    iters: u32,
    /// Untimed calls before those
    #[arg(short = 'w', long, alias = "warmup_iters", default_value_t = 5)]
    warmup_iters: u32,
    /// The type of the elements; nccl-tests' names work too
    #[arg(short = 'd', long, default_value = "f32")]
    datatype: Type,
    /// Time plain memory, as in a Vec or an ndarray array, and not library buffers
    #[arg(long)]
    plain: bool,
    /// Where each rank's calls run [default: core on the CPU, if there is one for each rank]
    #[arg(long, value_name = "WHAT")]
    bind_to: Option<BindTo>,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Type {
    #[value(alias = "float")]
    F32,
    #[value(alias = "double")]
    F64,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "half")]
    F16,
    #[value(alias = "int32")]
    I32,
    #[value(alias = "int64")]
    I64,
    #[value(alias = "uint8")]
    U8,
}

#[derive(Serialize)]
struct Row {
    collective: Collective,
    ranks: usize,
    /// Of the whole buffer.
    bytes: usize,
    /// Elements, as NCCL counts them: of one slice, if the collective has slices.
    count: usize,
    r#type: String,
    redop: &'static str,
    time_us: f64,
    /// In GB/s.
    algbw: f64,
    busbw: f64,
    wrong: u64,
}

impl Args {
    pub fn run(self, collective: Collective) -> Exit {
        launch::run(self.ranks, |world| match self.datatype {
            Type::F32 => self.sweep(world, collective, |n| n as f32),
            Type::F64 => self.sweep(world, collective, |n| n as f64),
            Type::Bf16 => self.sweep(world, collective, |n| bf16::from_f32(n as f32)),
            Type::F16 => self.sweep(world, collective, |n| f16::from_f32(n as f32)),
            Type::I32 => self.sweep(world, collective, |n| n as i32),
            Type::I64 => self.sweep(world, collective, |n| n as i64),
            Type::U8 => self.sweep(world, collective, |n| n as u8),
        })
    }

    /// Ranks wake each other while they join, so Linux often starts them on one core. It takes
    /// milliseconds to part them, which is longer than all the calls of a small size last.
    fn bind(&self, world: &World) -> Result<()> {
        let bind = |it: Binding| it.bind_this_thread(world.local_rank(), world.local_size());
        match self.bind_to {
            Some(asked) => asked.binding().map_or(Ok(()), bind)?,
            // This is refused if there are too few cores, or a launcher has bound the ranks already.
            None if self.common.device == DeviceKind::Cpu => _ = bind(Binding::Cores),
            None => {}
        }
        Ok(())
    }

    fn sweep<T: Element>(
        &self,
        world: &World,
        collective: Collective,
        number: fn(usize) -> T,
    ) -> Result<()> {
        let (first, last) = (self.minbytes, self.maxbytes.unwrap_or(self.minbytes.max(32 << 20)));
        if first > last {
            Err(format!("-b is {first} bytes, which is more than -e, {last}"))?;
        }
        let group = Group::new(world, self.common.device, 0..world.size())?;
        self.bind(world)?;
        let mut out: Box<dyn Write> =
            if group.rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
        if !self.common.json {
            let memory = if self.plain { "plain memory" } else { "library buffers" };
            writeln!(out, "# {} ranks on {}, {memory}", group.size(), self.common.device)?;
            writeln!(
                out,
                "#       size        count  type  redop        time    algbw    busbw  #wrong"
            )?;
            writeln!(out, "#        (B)   (elements)                     (us)   (GB/s)   (GB/s)")?;
        }
        let sizes = iter::successors(Some(first), |size| {
            size.checked_mul(self.stepfactor).map(|next| next.max(1))
        });
        let mut last_count = None;
        for bytes in sizes.take_while(|&size| size <= last) {
            let case = Case::new(&group, collective, bytes as usize / size_of::<T>(), number);
            // Small sizes can round to the same elements.
            if last_count.replace(case.count) == Some(case.count) {
                continue;
            }
            let row = case.measure(self)?;
            if self.common.json {
                writeln!(out, "{}", serde_json::to_string(&row)?)?;
            } else {
                let Row {
                    bytes, count, r#type: dtype, redop, time_us, algbw, busbw, wrong, ..
                } = &row;
                writeln!(
                    out,
                    "{bytes:12} {count:12} {dtype:>5} {redop:>6} {time_us:11.2} {algbw:8.2} {busbw:8.2} {wrong:7}"
                )?;
            }
            if row.wrong > 0 {
                Err(format!("{} elements of {} bytes were wrong", row.wrong, row.bytes))?;
            }
        }
        Ok(())
    }
}

/// One collective at one size.
struct Case<'a, T> {
    group: &'a Group,
    collective: Collective,
    count: usize,
    number: fn(usize) -> T,
}

/// A rank's input at an index: small, so that sums are exact, and with no short period.
fn pattern(rank: usize, index: usize) -> usize {
    (index + index / 61 + index / 4099 + rank * (1 + index % 2)) % 5
}

impl<'a, T: Element> Case<'a, T> {
    fn new(group: &'a Group, collective: Collective, len: usize, number: fn(usize) -> T) -> Self {
        let count = if collective == Collective::AllReduce { len } else { len / group.size() };
        Self { group, collective, count, number }
    }

    /// The lengths of the input and the output.
    fn lens(&self) -> [usize; 2] {
        match self.collective {
            Collective::AllReduce => [self.count, 0],
            Collective::ReduceScatter => [self.count * self.group.size(), self.count],
            Collective::AllGather => [self.count * self.group.size(), 0],
        }
    }

    fn expected(&self, index: usize) -> T {
        let sum = |index| (0..self.group.size()).map(|rank| pattern(rank, index)).sum();
        (self.number)(match self.collective {
            Collective::AllReduce => sum(index),
            Collective::ReduceScatter => sum(self.group.rank() * self.count + index),
            Collective::AllGather => pattern(index / self.count, index),
        })
    }

    fn measure(&self, args: &Args) -> Result<Row> {
        let (group, ranks) = (self.group, self.group.size());
        let (time_us, result) = if args.plain {
            self.time(args, || {
                Ok((self.operands()?.0.to_vec::<T>()?, vec![(self.number)(0); self.lens()[1]]))
            })?
        } else {
            self.time(args, || self.operands())?
        };
        let wrong = result.iter().enumerate().filter(|&(at, value)| *value != self.expected(at));

        let bytes = self.lens().into_iter().max().unwrap_or(0) * size_of::<T>();
        let time_us = combine(group, ReduceOp::Max, time_us)?;
        let algbw = bytes as f64 / time_us / 1e3;
        let passes = if self.collective == Collective::AllReduce { 2.0 } else { 1.0 };
        Ok(Row {
            collective: self.collective,
            ranks,
            bytes,
            count: self.count,
            r#type: T::DTYPE.to_string(),
            redop: if self.collective == Collective::AllGather { "none" } else { "sum" },
            time_us,
            algbw,
            busbw: algbw * passes * (ranks - 1) as f64 / ranks as f64,
            wrong: combine(group, ReduceOp::Sum, wrong.count() as f64)? as u64,
        })
    }

    fn operands(&self) -> Result<(Buffer, Buffer)> {
        // Buffers come first, because they refuse a size at which a `Vec` would end the process.
        let [input, output] =
            self.lens().map(|len| Buffer::zeros(self.group.device(), T::DTYPE, len));
        let (mut input, output) = (input?, output?);
        let values = (0..input.len()).map(|index| (self.number)(pattern(self.group.rank(), index)));
        input.copy_from(&Vec::from_iter(values))?;
        Ok((input, output))
    }

    /// The median microseconds of back-to-back calls, and the result of one more on fresh operands.
    fn time<M: AsViewMut>(
        &self,
        args: &Args,
        operands: impl Fn() -> Result<(M, M)>,
    ) -> Result<(f64, Vec<T>)> {
        let call = |(input, output): &mut (M, M)| -> Result<f64> {
            let start = Instant::now();
            match self.collective {
                Collective::AllReduce => self.group.all_reduce(input, ReduceOp::Sum)?,
                Collective::ReduceScatter => {
                    self.group.reduce_scatter(input, output, ReduceOp::Sum)?
                }
                Collective::AllGather => self.group.all_gather_in_place(input)?,
            }
            self.group.device().synchronize()?;
            Ok(start.elapsed().as_secs_f64() * 1e6)
        };
        let mut timed = operands()?;
        self.group.device().synchronize()?;
        (0..args.warmup_iters).try_for_each(|_| call(&mut timed).map(drop))?;
        let times = (0..args.iters).map(|_| call(&mut timed)).collect::<Result<_>>()?;
        drop(timed);

        let mut checked = operands()?;
        call(&mut checked)?;
        let result =
            if self.collective == Collective::ReduceScatter { checked.1 } else { checked.0 };
        Ok((median(times), result.as_view()?.to_vec()?))
    }
}
