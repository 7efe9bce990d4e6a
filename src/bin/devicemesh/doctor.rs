//! `devicemesh doctor`: the library's report on a machine or a job, and a trial of NCCL.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use devicemesh::device::gpu_count;
use devicemesh::launch::{self, Exit};
use devicemesh::mesh::Layout;
use devicemesh::{Buffer, DeviceMesh, ReduceOp, World, doctor};

use crate::{Result, print};

/// The timeout of each call in the trial, unless `DEVICEMESH_TIMEOUT` is set. The whole trial may
/// take twice as long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Enough that NCCL uses the protocol of large buffers.
const ELEMENTS: usize = 1 << 20;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Args {
    /// Instead, report where the ranks of this host's running jobs are; or of the job with this rank's process
    #[arg(long, value_name = "PID", num_args = 0..=1)]
    job: Option<Option<u32>>,
    /// Only start NCCL and sum a buffer: on two ranks, or on all ranks of the launcher that started this
    #[arg(long)]
    nccl: bool,
    /// Do not start NCCL, and put nothing on the GPUs
    #[arg(long)]
    no_nccl: bool,
}

impl Args {
    pub fn run(self) -> Exit {
        if self.nccl && doctor::is_rank() {
            return launch::run(2, sum_on_all_ranks);
        }
        let done = if self.nccl { try_nccl() } else { self.report() };
        done.map_or_else(Exit::from, |()| Exit::SUCCESS)
    }

    fn report(self) -> Result<()> {
        let (report, verdict) = self.job.map_or_else(doctor::examine, doctor::examine_jobs);
        print(report)?;
        verdict?;
        if self.job.is_some() || self.no_nccl || gpu_count().is_err() {
            return Ok(());
        }
        if doctor::is_rank() {
            // Ranks whose report found a fault have ended by now, and a trial would wait for them.
            return print(
                "trial     none under a launcher; `doctor --nccl` sums over all its ranks\n",
            );
        }
        try_nccl()
    }
}

/// A rank's part of the trial.
fn sum_on_all_ranks(world: &World) -> Result<()> {
    let world = world.with_timeout(doctor::timeout_or(TIMEOUT)?);
    let mesh =
        DeviceMesh::from_layout(&world, "cuda", Layout::new([world.size()])?.named(["world"])?)?;
    // Small whole numbers, whose sum is exact in any order.
    let term = |rank: usize, index: usize| 1 + rank % 5 + index % 7;
    let mine = Vec::from_iter((0..ELEMENTS).map(|index| term(world.rank(), index) as f32));
    let mut buffer = Buffer::from_slice(mesh.device(), &mine)?;
    mesh.group(0)?.all_reduce(&mut buffer, ReduceOp::Sum)?;

    let sum = |index| (0..world.size()).map(|rank| term(rank, index)).sum::<usize>() as f32;
    let expected = Vec::from_iter((0..7).map(sum));
    for (index, (got, &expected)) in
        buffer.to_vec::<f32>()?.into_iter().zip(expected.iter().cycle()).enumerate()
    {
        if got != expected {
            Err(format!("NCCL's sum is wrong: element {index} is {got}, and not {expected}"))?;
        }
    }
    // Rank 0 prints success only once all ranks have checked their sums.
    mesh.group(0)?.barrier()?;
    match world.rank() {
        0 => print(format!("trial     NCCL summed {ELEMENTS} x f32 over {} ranks\n", world.size())),
        _ => Ok(()),
    }
}

/// Runs the trial on two ranks. They have a launcher of their own, so that they can be ended even
/// while they are stuck inside the driver.
fn try_nccl() -> Result<()> {
    let (sharing, deadline) = (gpu_count()? == 1, 2 * doctor::timeout_or(TIMEOUT)?);
    let (program, logs) = (env::current_exe()?, tempfile::tempdir()?);
    let errors = logs.path().join("errors");
    let mut launcher = Command::new(&program);
    launcher
        .args(["run", "--standalone", "--nproc-per-node", "2"])
        .args(sharing.then_some("--share-gpu"));
    launcher.arg(&program).args(["doctor", "--nccl"]).stderr(File::create(&errors)?);
    // A user who has set up NCCL's log keeps that setup.
    if env::var_os("NCCL_DEBUG").is_none() {
        launcher.env("NCCL_DEBUG", "WARN").env("NCCL_DEBUG_FILE", logs.path().join("nccl.%p"));
    }
    let status = wait_or_kill(launcher.spawn()?, deadline)?;

    let errors = String::from_utf8_lossy(&fs::read(errors)?).into_owned();
    let (causes, remarks): (Vec<_>, Vec<_>) =
        errors.lines().partition(|line| line.starts_with("error: "));
    for line in remarks.into_iter().map(String::from).chain(warnings(logs.path())?) {
        print(format!("          {line}\n"))?;
    }
    let cause = match (status, causes.last()) {
        (Some(status), _) if status.success() => return Ok(()),
        (Some(_), Some(cause)) => cause.trim_start_matches("error: ").into(),
        (Some(status), None) => format!("their launcher ended with {status}"),
        (None, _) => format!("they had not ended after {deadline:?}"),
    };
    let place = if sharing { "that share the GPU" } else { "with a GPU each" };
    Err(format!("the trial of NCCL on two ranks {place} failed: {cause}").into())
}

/// Returns `None` if the launcher had to be killed. Its ranks die with it.
fn wait_or_kill(mut launcher: Child, deadline: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    while start.elapsed() < deadline {
        if let Some(status) = launcher.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(Duration::from_millis(10));
    }
    launcher.kill().and_then(|()| launcher.wait()).map(|_| None)
}

/// The different warnings in NCCL's logs, without the time and the process that precede each.
fn warnings(logs: &Path) -> io::Result<BTreeSet<String>> {
    let mut warnings = BTreeSet::new();
    for entry in fs::read_dir(logs)? {
        let path = entry?.path();
        if path.file_stem().is_some_and(|stem| stem == "nccl") {
            let log = String::from_utf8_lossy(&fs::read(path)?).into_owned();
            let texts = log.lines().filter_map(|line| line.split_once("NCCL WARN "));
            warnings.extend(texts.map(|(_, text)| format!("NCCL WARN {text}")));
        }
    }
    Ok(warnings)
}
