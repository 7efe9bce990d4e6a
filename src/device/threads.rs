//! The threads on which a rank's CPU kernels run.
//!
//! The calling thread works too, so a rank with one thread starts none. No kernel's result depends on their number.

use std::env;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::available_parallelism;

use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use rustix::process::getppid;
use rustix::thread::sched_getaffinity;

use crate::error::{Result, error};
use crate::os::process::Process;

/// The variable that gives a rank's number of threads, or [`AUTO`].
pub(crate) const THREADS: &str = "DEVICEMESH_THREADS";
/// Gives a rank its share of the cores.
const AUTO: &str = "auto";
/// Without that variable, the first of these that holds a number counts.
const OTHER_VARIABLES: [&str; 2] = ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"];
const MOST: usize = 1024;

/// Zero until it is first set or asked for.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Sets the number of threads for a rank whose host has `ranks` of them.
pub(crate) fn share_cores(ranks: usize) -> Result<()> {
    static REQUESTED: Lazy<Result<Option<usize>>> = Lazy::new(requested);
    COUNT.store(REQUESTED.clone()?.unwrap_or_else(|| share_of_cores(ranks)), Relaxed);
    Ok(())
}

/// The threads that a kernel may use.
pub(crate) fn count() -> usize {
    if COUNT.load(Relaxed) == 0 && share_cores(1).is_err() {
        // Making a mesh reports the error.
        return 1;
    }
    COUNT.load(Relaxed)
}

/// What this process's variables ask for, as a value of [`THREADS`]. A launcher passes it on, since the defaults that it
/// gives the other variables would pass for a user's choice.
pub(crate) fn setting() -> String {
    // Other libraries' variables have forms of their own, and it is for those libraries to refuse one.
    let others = OTHER_VARIABLES
        .iter()
        .filter_map(|name| env::var(name).ok())
        .filter(|text| number(text).is_some());
    let own = env::var(THREADS).ok().filter(|text| !text.is_empty());
    own.into_iter().chain(others).next().unwrap_or(AUTO.into())
}

fn number(text: &str) -> Option<usize> {
    text.trim().parse().ok().filter(|count| (1..=MOST).contains(count))
}

fn requested() -> Result<Option<usize>> {
    match &*setting() {
        AUTO => Ok(None),
        text => number(text).map(Some).ok_or_else(|| {
            error!(Environment, "{THREADS} must be {AUTO} or from 1 to {MOST}, not {text:?}")
        }),
    }
}

/// A launcher may have bound this rank to some of its own cores. Then fewer ranks share those.
fn share_of_cores(ranks: usize) -> usize {
    let cores_of = |process| sched_getaffinity(process).map_or(1, |cores| cores.count() as usize);
    let sharers = (ranks * cores_of(None)).div_ceil(cores_of(getppid()).max(cores_of(None)));
    (available_parallelism().map_or(1, NonZero::get) / sharers.max(1)).max(1)
}

/// Calls `work` with each task, on whichever thread is free first, and returns when all are done.
pub(crate) fn for_each<T>(
    tasks: impl IntoIterator<Item = T, IntoIter: Send>,
    work: impl Fn(T) + Sync,
) {
    let tasks = tasks.into_iter();
    let most_tasks = tasks.size_hint().1.unwrap_or(usize::MAX);
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().next();
    on_several(count().min(most_tasks), &|| {
        while let Some(task) = next() {
            work(task);
        }
    });
}

/// Runs `work` on up to `threads` threads at once, of which this is one.
fn on_several(threads: usize, work: &(dyn Fn() + Sync)) {
    match (threads > 1).then(pool).flatten() {
        Some(pool) => pool.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| work()));
            work();
        }),
        None => work(),
    }
}

/// The other threads. There are none in a forked child, or if the system refuses them.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceCell<(Process, Option<ThreadPool>)> = OnceCell::new();
    let (process, pool) = POOL.get_or_init(|| {
        let builder = ThreadPoolBuilder::new().num_threads(count().max(2) - 1);
        let pool = builder.thread_name(|index| format!("kernels-{index}")).build();
        let refused = |cause: &_| tracing::warn!("this rank computes on one thread: {cause}");
        (Process::current(), pool.inspect_err(refused).ok())
    });
    pool.as_ref().filter(|_| process.is_current())
}

/// The elements of an operand that make a task of [`by_rows`], which takes some tens of microseconds.
const TASK: usize = 64 << 10;

/// Calls `kernel` on consecutive rows of its operands, with the index of the first of those rows. Each operand has
/// `rows` rows, of a width of its own.
pub(crate) fn by_rows<T: Send + Sync, const OUTPUTS: usize, const INPUTS: usize>(
    rows: usize,
    outputs: [&mut [T]; OUTPUTS],
    inputs: [&[T]; INPUTS],
    kernel: impl Fn(usize, [&mut [T]; OUTPUTS], [&[T]; INPUTS]) + Sync,
) {
    let longest = outputs.iter().map(|output| output.len()).max().unwrap_or(0);
    if longest == 0 {
        return;
    }
    let step = TASK.div_ceil(longest / rows);
    let length = move |len: usize| (len / rows * step).max(1);
    let mut outputs = outputs.map(|output| output.chunks_mut(length(output.len())));
    let mut inputs = inputs.map(|input| input.chunks(length(input.len())));
    let tasks = (0..rows).step_by(step).map(move |first| {
        let outputs = outputs.each_mut().map(|chunks| chunks.next().unwrap_or_default());
        (first, outputs, inputs.each_mut().map(|chunks| chunks.next().unwrap_or_default()))
    });
    for_each(tasks, |(first, outputs, inputs)| kernel(first, outputs, inputs));
}

/// Calls `kernel` on pieces of two operands of one length.
pub(crate) fn by_pieces<To: Send, From: Sync>(
    to: &mut [To],
    from: &[From],
    kernel: impl Fn(&mut [To], &[From]) + Sync,
) {
    for_each(to.chunks_mut(TASK).zip(from.chunks(TASK)), |(to, from)| kernel(to, from));
}
