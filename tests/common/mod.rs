//! Running a test's closure on several ranks, as threads or as real processes.
//!
//! A rank process is this test binary, started again for the one test. So all that a test does
//! before it starts processes happens again in each of them. A test may start several jobs: a rank
//! of a later one skips the earlier ones, and is given the results that they had.

#![cfg_attr(
    not(all(feature = "cli", feature = "train")),
    allow(dead_code, reason = "the binary's tests use the rest")
)]

pub mod command;
pub mod llama;
pub mod meshes;
pub mod process;

use std::cell::RefCell;
use std::fmt::Debug;
use std::process::{ExitCode, Termination};
use std::time::Duration;
use std::{env, fs, thread};

use devicemesh::launch::{self, Job};
use devicemesh::{ErrorKind, Result, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a rank's closure returns.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Long enough for a busy machine, and short enough that a bug fails a test instead of hanging it.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// In a rank process, the file with the results of its test's earlier jobs.
const EARLIER: &str = "DEVICEMESH_TEST_EARLIER";

/// The device under test: `DEVICEMESH_TEST_DEVICE`, or the CPU.
pub fn device() -> String {
    env::var("DEVICEMESH_TEST_DEVICE").unwrap_or("cpu".into())
}

/// How many cases a property test runs: `quick` times `DEVICEMESH_TEST_SCALE`.
pub fn cases(quick: u32) -> u32 {
    let scale = |text: String| text.parse().expect("DEVICEMESH_TEST_SCALE is a number");
    (f64::from(quick) * env::var("DEVICEMESH_TEST_SCALE").map_or(1.0, scale)).ceil() as u32
}

/// Runs `main` on threads, where it must succeed, and returns what each rank returned.
pub fn on_threads<T: Send>(ranks: usize, main: impl Fn(&World) -> Outcome<T> + Sync) -> Vec<T> {
    let rank = |world: World| {
        main(&world.with_timeout(TIMEOUT)).unwrap_or_else(|error| panic!("{}", world.abort(error)))
    };
    World::on_threads(ranks, rank).unwrap()
}

/// Runs `main` in real processes under the launcher, and returns the job's first cause of failure.
pub fn on_processes(ranks: usize, main: impl FnOnce(&World) -> Outcome) -> Result<()> {
    job(ranks, main).result
}

/// How a job of processes ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub result: Result<()>,
    /// What each rank wrote to stderr. An error of its closure is there as `returned: <error>`.
    pub stderr: Vec<String>,
}

/// As [`on_processes`], with what the ranks said.
pub fn job(ranks: usize, main: impl FnOnce(&World) -> Outcome) -> Report {
    job_with(&[], ranks, main)
}

/// As [`job`], with further variables, each as `NAME=value`.
pub fn job_with(variables: &[&str], ranks: usize, main: impl FnOnce(&World) -> Outcome) -> Report {
    let start = |command: &[&str]| {
        let logs = tempfile::tempdir().unwrap();
        let timeout = env::var("DEVICEMESH_TIMEOUT").unwrap_or(TIMEOUT.as_secs().to_string());
        let job = Job::new("env")
            .args([format!("DEVICEMESH_TIMEOUT={timeout}")])
            .args(variables)
            .args(command);
        let gpus = env::var("DEVICEMESH_TEST_GPUS").map_or(ranks, |count| count.parse().unwrap());
        let job = if gpus < ranks { job.share_gpu() } else { job };
        let result = job.ranks(ranks).log_dir(logs.path()).show_only([]).run().into_result();
        let read = |rank, stream| {
            fs::read_to_string(logs.path().join(format!("attempt_0/{rank}/{stream}.log"))).unwrap()
        };
        let stderr = Vec::from_iter((0..ranks).map(|rank| read(rank, "stderr")));
        // The test runner shows this if the test fails.
        for (rank, text) in stderr.iter().enumerate() {
            text.lines().for_each(|line| eprintln!("[rank {rank}] {line}"));
        }
        (0..ranks).for_each(|rank| assert_ran(&read(rank, "stdout")));
        Report { result, stderr }
    };
    rerun(start, main)
}

/// For [`job_with`]: one way for each transport that the device has without a launcher of its own.
pub fn transports() -> &'static [&'static str] {
    &["DEVICEMESH_TRANSPORT=builtin", "DEVICEMESH_TRANSPORT=tcp"]
        [..if device() == "cpu" { 2 } else { 1 }]
}

/// Calls `start` with the arguments that make `env` run `main` as a rank. In such a process, this
/// runs `main` instead and never returns.
pub fn rerun<T: Serialize + DeserializeOwned>(
    start: impl FnOnce(&[&str]) -> T,
    main: impl FnOnce(&World) -> Outcome,
) -> T {
    thread_local!(static RESULTS: RefCell<Vec<Value>> = RefCell::default());
    let result = if let Some(path) = env::var_os(EARLIER) {
        let earlier: Vec<Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        match earlier.get(RESULTS.with_borrow(Vec::len)) {
            Some(result) => T::deserialize(result).unwrap(),
            None => be_a_rank(main),
        }
    } else {
        let earlier = tempfile::NamedTempFile::new().unwrap();
        RESULTS.with_borrow(|results| serde_json::to_writer(&earlier, results)).unwrap();
        let variable = format!("{EARLIER}={}", earlier.path().display());
        let (program, test) = (env::current_exe().unwrap(), thread::current());
        let (program, test) = (program.to_str().unwrap(), test.name().unwrap());
        start(&[&variable, program, test, "--exact", "--nocapture", "--include-ignored"])
    };
    RESULTS.with_borrow_mut(|results| results.push(serde_json::to_value(&result).unwrap()));
    result
}

/// Whether this process is a rank that [`rerun`] started.
pub fn is_a_rank() -> bool {
    env::var_os(EARLIER).is_some()
}

pub const RAN: &str = "this process is a rank";

fn be_a_rank(main: impl FnOnce(&World) -> Outcome) -> ! {
    println!("{RAN}");
    let exit = launch::run(1, |world| main(world).inspect_err(|e| eprintln!("returned: {e}")));
    std::process::exit((exit.report() != ExitCode::SUCCESS).into())
}

/// A test binary whose filter matches no test succeeds, so success alone proves nothing.
#[track_caller]
pub fn assert_ran(stdout: &str) {
    assert!(stdout.contains(RAN), "a rank did not reach its closure; it printed:\n{stdout}");
}

/// Asserts that `result` is an error of this kind, whose message has these words.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.expect_err(words);
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    assert_eq!(error.kind(), kind, "{error}");
}
