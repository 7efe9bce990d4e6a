//! Starting and supervising the ranks of a job.
//!
//! A [`Job`] starts a program once for each rank, and is what `devicemesh run` uses. With [`run`],
//! a program does that for itself. Both end in an [`Exit`], which `main` returns.

mod attempt;
mod cause;
mod cluster;
mod end;
mod event;
mod exit;
mod job;
mod monitor;
mod output;
mod parent_death;
mod process;
mod signals;
mod stop;
mod supervisor;
mod threads;
mod worker_group;

use std::env;
use std::io::{self, IsTerminal};

pub use exit::Exit;
pub use job::Job;

use self::worker_group::TERMINAL;
use crate::Error;
use crate::world::{self, World};

/// Runs `main` on every rank, and starts the ranks first if no launcher has.
///
/// With no launcher, this starts the current program `ranks` times with the same arguments, as a
/// [`Job`], so whatever precedes the call happens again in each rank. Under any launcher, `ranks`
/// is ignored and this process joins the job. An error from `main` fails the whole job.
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
        return run_as_rank(main);
    }
    match env::current_exe() {
        Ok(program) => Job::new(program).args(env::args_os().skip(1)).ranks(ranks).run(),
        Err(cause) => Error::system("find this program, to start its ranks", cause).into(),
    }
}

fn run_as_rank(main: impl FnOnce(&World) -> Result<(), Box<dyn std::error::Error>>) -> Exit {
    let (error, launcher_knows) = match World::global().map(World::scoped) {
        Ok(world) => match main(&world) {
            // The last calls may still be under way, and may yet fail.
            Ok(()) => match world.settle() {
                Ok(()) => return Exit::SUCCESS,
                Err(error) => (error, world.cause_reached_launcher()),
            },
            // The job is failed while `world` lives, so that peers hear the cause before they hear
            // the goodbye.
            Err(error) => (fail(&world, error), world.cause_reached_launcher()),
        },
        Err(error) => {
            let told = cause::tell_launcher(&error).is_some();
            (error, told)
        }
    };
    let exit = Exit::from(error);
    if launcher_knows { exit.quietly() } else { exit }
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
