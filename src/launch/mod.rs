//! Starting and supervising the ranks of a job.
//!
//! A [`Job`] starts a program once for each rank, and is what `devicemesh run` uses. With [`run`],
//! a program does that for itself. Both end in an [`Exit`], which `main` returns.

mod attempt;
mod binding;
mod cause;
mod cluster;
mod elastic;
mod end;
mod event;
mod exit;
mod job;
mod keeper;
mod monitor;
mod output;
mod parent_death;
mod process;
mod signals;
mod stop;
mod supervisor;
mod threads;
#[doc(hidden)]
pub mod torchrun;
mod worker_group;

use std::env;
use std::io::{self, IsTerminal, Write};

pub use binding::Binding;
pub use exit::Exit;
pub use job::Job;

pub(crate) use self::signals::preemption_signals;
use self::worker_group::TERMINAL;
use crate::world::store::Notice;
use crate::world::{self, World};
use crate::{Error, ErrorKind, trace};

/// Runs `main` on every rank, and starts the ranks first if no launcher has.
///
/// With no launcher, this starts the current program `ranks` times with the same arguments, as a
/// [`Job`], so whatever precedes the call happens again in each rank. Under any launcher, `ranks`
/// is ignored and this process joins the job. An error from `main` fails the whole job.
///
/// torchrun's `PET_*` variables are heeded, so on each pod of a Kubeflow job this starts that pod's
/// ranks, and all are one job.
///
/// ```standalone_crate
/// use devicemesh::launch;
///
/// fn main() -> launch::Exit {
///     launch::run(4, |world| {
///         assert_eq!(world.size(), 4);
///         Ok(())
///     })
/// }
/// ```
pub fn run(
    ranks: usize,
    main: impl FnOnce(&World) -> Result<(), Box<dyn std::error::Error>>,
) -> Exit {
    if world::launched() {
        return run_as_rank(main).with_warning(trace::unreported_failure());
    }
    this_program()
        .and_then(|job| torchrun::heed_variables(job.ranks(ranks)))
        .map_or_else(Exit::from, Job::run)
}

/// As [`run`], for an [elastic](crate::elastic) run of so many `replicas`, each a job of so many `ranks`.
///
/// A replica that fails is started again, and stderr is told who left, why, and who came back.
pub fn run_elastic(
    replicas: usize,
    ranks: usize,
    main: impl FnOnce(&World) -> Result<(), Box<dyn std::error::Error>>,
) -> Exit {
    if world::launched() {
        return run(ranks, main);
    }
    let job =
        this_program().map(|job| job.ranks(replicas.saturating_mul(ranks)).replicas(replicas));
    let tell = |line: &str| _ = io::stderr().write_all(format!("{line}\n").as_bytes());
    job.and_then(|job| torchrun::heed_variables(job.on_news(tell)))
        .map_or_else(Exit::from, Job::run)
}

fn this_program() -> Result<Job, Error> {
    let program = env::current_exe()
        .map_err(|cause| Error::system("find this program, to start its ranks", cause))?;
    Ok(Job::new(program).args(env::args_os().skip(1)))
}

fn run_as_rank(main: impl FnOnce(&World) -> Result<(), Box<dyn std::error::Error>>) -> Exit {
    let (error, launcher_knows) = match World::global().map(World::scoped) {
        Ok(world) => match conclude(&world, main(&world)) {
            Ok(None) => return Exit::SUCCESS,
            Ok(Some(unfinished)) => {
                let told = Notice::Unfinished.leave(&unfinished);
                (unfinished, told)
            }
            Err(error) => (error, world.cause_reached_launcher()),
        },
        Err(error) => {
            let told = cause::tell_launcher(&error).is_some();
            (error, told)
        }
    };
    let exit = Exit::from(error);
    if launcher_knows { exit.quietly() } else { exit }
}

/// The job's failure, if any, given what `main` returned. A run that is only unfinished has not
/// failed, and its error comes back as `Ok(Some(..))`.
fn conclude(
    world: &World,
    returned: Result<(), Box<dyn std::error::Error>>,
) -> Result<Option<Error>, Error> {
    let unfinished = match returned {
        Ok(()) => None,
        Err(error) => match error.downcast_ref::<Error>() {
            Some(ours) if ours.kind() == ErrorKind::Preempted => Some(ours.clone()),
            // The job is failed while `world` lives, so that peers hear the cause before they hear
            // the goodbye.
            _ => return Err(fail(world, error)),
        },
    };
    // The last calls may still be under way, and may yet fail.
    world.settle().map(|()| unfinished)
}

/// Fails the job with the error of `main`. This rank gets the blame, unless the error blames a rank
/// already, as a checkpoint's may.
fn fail(world: &World, error: Box<dyn std::error::Error>) -> Error {
    match error.downcast_ref::<Error>().filter(|ours| ours.rank().is_some()) {
        Some(ours) => world.fail(ours.clone()),
        None => world.abort(error),
    }
}

/// Whether this process's stderr ends up on a terminal, directly or through our launcher.
///
/// If so, text that ends in a lone `\r` is a status line, such as a progress bar: the launcher
/// keeps it below the lines of all ranks until the next one replaces it. A bare `\r` removes it.
pub fn stderr_is_terminal() -> bool {
    io::stderr().is_terminal() || env::var_os(TERMINAL).is_some_and(|value| value == "1")
}
