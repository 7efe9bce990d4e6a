//! `devicemesh run` as a user meets it, with shell scripts for ranks.

mod binding;
mod pauses;
mod preemption;
mod torchrun;

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::common::command::{Ended, run, stderr_on_a_terminal};
use crate::common::process::{assert_gone, eventually};

const BINARY: &str = env!("CARGO_BIN_EXE_devicemesh");

/// A rank that has a child, says both their ids, and then stays.
const PARENT_AND_CHILD: &str = "sleep 60 & echo $$ $!; wait";

fn launcher(flags: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.arg("run").args(flags.split_whitespace());
    command
}

fn job(flags: &str, script: &str) -> Command {
    let mut command = launcher(flags);
    command.args(["sh", "-c", script]);
    command
}

/// `job`, started by a shell after `setup`.
fn after(setup: &str, job: &Command) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}; exec \"$0\" \"$@\""), BINARY]).args(job.get_args());
    command
}

/// A launcher in the background, which a failing test does not leave behind.
struct Running {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }

    fn read_lines(&mut self, count: usize) -> String {
        let lines = self.stdout.as_mut().unwrap().lines().take(count);
        lines.map(|line| line.unwrap() + "\n").collect()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The exit status and stderr. What is left of stdout stays unread.
    fn wait(&mut self) -> (Option<i32>, String) {
        eventually("the launcher ends", || self.child.try_wait().unwrap().is_some());
        let mut stderr = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        (self.child.wait().unwrap().code(), stderr)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

mod flags {
    use super::*;

    #[test]
    fn ranks_get_torchruns_variables() {
        let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK \
                      $MASTER_ADDR $TORCHELASTIC_USE_AGENT_STORE $OMP_NUM_THREADS";
        let ended = run(job("--nproc-per-node 2", script).env_remove("OMP_NUM_THREADS"));
        assert_eq!(ended.lines(), ["0 0 2 2 0 127.0.0.1 True 1", "1 1 2 2 0 127.0.0.1 True 1"]);
        let mut asked = job("", "echo $OMP_NUM_THREADS $DEVICEMESH_THREADS");
        let ended = run(asked
            .env("OMP_NUM_THREADS", "3")
            .env_remove("RAYON_NUM_THREADS")
            .env_remove("DEVICEMESH_THREADS"));
        assert_eq!(ended.lines(), ["3 3"]);
    }

    #[test]
    fn every_flag_has_both_spellings() {
        let logs = tempfile::tempdir().unwrap();
        for joint in ["-", "_"] {
            let flags = "--nnodes=1:1 --node~rank 0 --nproc~per~node=3 --master~addr 127.0.0.1 \
                         --master~port 0 --rdzv~id=100 --rdzv~endpoint=localhost --no~python \
                         --rdzv~backend c10d --max~restarts 2 --local~ranks~filter 0,2 --log~dir .";
            let script = "echo $RANK $MASTER_ADDR $TORCHELASTIC_RUN_ID $TORCHELASTIC_MAX_RESTARTS";
            let ended = run(job(&flags.replace('~', joint), script).current_dir(&logs));
            assert_eq!(ended.lines(), ["0 localhost 100 2", "2 localhost 100 2"]);
            let hidden = fs::read_to_string(logs.path().join("attempt_0/1/stdout.log")).unwrap();
            assert_eq!(hidden, "1 localhost 100 2\n");
        }
    }

    #[test]
    fn a_port_in_use_is_named_and_works_once_it_is_free() {
        let owner = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = owner.local_addr().unwrap().port().to_string();
        let flags =
            format!("--nnodes=1 --nproc_per_node=8 --rdzv_id=100 --rdzv_endpoint=localhost:{port}");
        let ended = run(&mut job(&flags, "echo $MASTER_PORT"));
        ended.assert_error(&format!("port {port} on localhost is already in use"));
        assert_eq!(run(&mut job(&format!("{flags} --standalone"), "echo")).lines().len(), 8);
        drop(owner);
        assert_eq!(run(&mut job(&flags, "echo $MASTER_PORT")).lines(), [&port; 8]);
    }

    #[test]
    fn two_default_jobs_run_at_once() {
        let mut first = Running::start(&mut job("", "echo $MASTER_PORT; exec sleep 60"));
        let port = first.read_lines(1);
        assert_ne!(run(&mut job("", "echo $MASTER_PORT")).lines(), [port.trim()]);
    }

    #[test]
    fn flags_after_the_program_are_its_own() {
        let ended = run(&mut launcher("echo --nproc-per-node 2 --help -- -x"));
        assert_eq!(ended.lines(), ["--nproc-per-node 2 --help -- -x"]);
    }

    #[test]
    fn cpu_means_a_rank_for_each_core() {
        let cores = std::thread::available_parallelism().unwrap().get();
        assert_eq!(run(&mut launcher("--nproc-per-node cpu echo")).lines().len(), cores);
    }

    #[test]
    fn what_cannot_be_done_is_refused_in_words() {
        for (flags, words) in [
            ("--nproc-per-node 0 true", "cannot start 0 ranks"),
            ("--nproc-per-node 1025 true", "a host runs 1 to 1024"),
            ("--nnodes 0:4 true", "MIN from 1 to MAX"),
            ("--nnodes 0 true", "a job has 1 to 16384 hosts"),
            ("--nnodes 2 --standalone true", "--standalone is for one host"),
            ("--nnodes 2 --master-port 0 true", "hosts cannot meet on port 0"),
            ("--node-rank 1 true", "there is no node 1"),
            ("--local-ranks-filter 1 true", "cannot show rank 1"),
            ("--log-dir /dev/full true", "cannot create /dev/full/attempt_0/0/stdout.log"),
            ("--no-such-flag true", "unexpected argument"),
            ("--nproc-per-node 4 --max-restarts 1 ./absent", "cannot start \"./absent\""),
        ] {
            run(&mut launcher(flags)).assert_error(words);
        }
    }

    #[test]
    fn sixty_four_ranks_fit_in_1024_open_files() {
        let logs = tempfile::tempdir().unwrap();
        let job = launcher("--nproc-per-node 64 --log-dir . echo");
        assert_eq!(run(after("ulimit -n 1024", &job).current_dir(&logs)).lines().len(), 64);
        run(after("ulimit -n 64", &job).current_dir(&logs)).assert_error("`ulimit -n`");
    }

    #[test]
    fn the_limit_on_processes_is_named_wherever_it_is_reached() {
        // Root is exempt, and the limit counts all of a user's processes, so only root can test this
        // with a user that has none.
        if !rustix::process::geteuid().is_root() {
            return;
        }
        let user = format!("--reuid={}", 1_000_000 + std::process::id());
        for limit in 1..=12 {
            let mut command = Command::new("setpriv");
            // That user may be unable to reach the program by its path.
            command.stdin(fs::File::open(BINARY).unwrap());
            command.args([&user, "prlimit", &format!("--nproc={limit}"), "/proc/self/fd/0"]);
            run(command.args("run --nproc-per-node 8 sleep 60".split(' ')))
                .assert_error(&format!("{limit} processes and threads of this user (`ulimit -u`)"));
        }
    }
}

mod output {
    use super::*;

    #[test]
    fn lines_written_in_pieces_never_mix() {
        let script = "for line in $(seq 200); do
                          for piece in 1 2 3 4 5 6 7 8; do printf $RANK; printf e$RANK >&2; done
                          echo; echo >&2
                      done";
        let ended = run(&mut job("--nproc-per-node 8", script));
        for (text, prefix) in [(&ended.stdout, ""), (&ended.stderr, "e")] {
            assert_eq!(text.lines().count(), 8 * 200);
            for rank in 0..8 {
                let whole = format!("{prefix}{rank}").repeat(8);
                assert_eq!(text.lines().filter(|line| *line == whole).count(), 200);
            }
        }
    }

    #[test]
    fn bytes_are_unchanged_and_a_last_line_is_completed() {
        let output = job("", r"printf 'a\377\r\n\nb\rc'; printf 'd\re' >&2").output().unwrap();
        assert_eq!(output.stdout, b"a\xff\r\n\nb\rc\n");
        assert_eq!(output.stderr, b"d\re\n");
    }

    #[test]
    fn lines_too_long_to_hold_lose_nothing_and_do_not_mix() {
        let script = r"head -c 9000000 /dev/zero | tr '\0' $RANK";
        assert!(run(&mut job("", script)).stdout == "0".repeat(9_000_000) + "\n");
        let ended = run(&mut job("--nproc-per-node 2", script));
        assert!(ended.lines().concat() == "0".repeat(9_000_000) + &"1".repeat(9_000_000));
        assert!(ended.lines().iter().all(|line| !(line.contains('0') && line.contains('1'))));
    }

    #[test]
    fn a_closed_stdout_ends_the_job_quietly() {
        let mut running = Running::start(&mut job("--nproc-per-node 2", "exec yes $$"));
        let pid = running.read_lines(1);
        running.stdout = None;
        assert_eq!(running.wait(), (Some(141), String::new()));
        assert_gone(&pid, 1);
    }

    #[test]
    fn a_full_disk_is_an_error() {
        let full = fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
        run(launcher("yes").stdout(full)).assert_error("cannot write to stdout");
    }

    #[test]
    fn a_status_line_stays_below_other_lines_on_a_terminal() {
        let script = r"printf 'half\rterminal=%s\n' $DEVICEMESH_STDERR_IS_TERMINAL >&2";
        assert_eq!(run(&mut job("", script)).stderr, "half\rterminal=0\n");

        let drawn_and_erased = "\x1b[?7lhalf\x1b[?7h\r\x1b[K";
        let expected = format!("{drawn_and_erased}terminal=1\r\n{drawn_and_erased}");
        assert_eq!(stderr_on_a_terminal(job("", script)), expected);
    }
}

mod signals {
    use super::*;

    #[test]
    fn a_signal_ends_all_ranks_and_their_children() {
        for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
            let flags = "--nproc-per-node 3 --max-restarts 1";
            let mut running = Running::start(&mut job(flags, PARENT_AND_CHILD));
            let pids = running.read_lines(3);
            running.signal(signal);
            let message = format!("error: the job was stopped by SIG{name}\n");
            assert_eq!(running.wait(), (Some(128 + signal.as_raw()), message));
            assert_gone(&pids, 6);
        }
    }

    #[test]
    fn a_rank_hears_the_signal_and_is_killed_if_it_stays() {
        let script = "trap 'echo heard; exec sleep 60' TERM; sleep 60 & echo $$; wait";
        let mut running = Running::start(&mut job("", script));
        let pid = running.read_lines(1);
        running.signal(Signal::TERM);
        assert_eq!(running.read_lines(1), "heard\n");
        assert_eq!(running.wait().0, Some(143));
        assert_gone(&pid, 1);
    }

    #[test]
    fn a_reader_that_stalls_does_not_hold_up_ctrl_c() {
        let script = r"echo; head -c 1000000 /dev/zero; echo; exec sleep 60";
        let mut running = Running::start(&mut job("", script));
        running.read_lines(1);
        // The line has begun to arrive, and is far more than the pipe holds.
        running.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        running.signal(Signal::INT);
        assert_eq!(running.wait().0, Some(130));
    }

    #[test]
    fn a_job_under_nohup_outlives_its_terminal() {
        let job = job("", "kill -HUP $PPID; sleep 0.2; echo alive");
        assert_eq!(run(&mut after("trap '' HUP", &job)).lines(), ["alive"]);
    }

    #[test]
    fn ranks_die_with_a_killed_launcher() {
        let mut running = Running::start(&mut job("--nproc-per-node 3", "echo $$; exec sleep 60"));
        let pids = running.read_lines(3);
        running.signal(Signal::KILL);
        assert_gone(&pids, 3);
    }
}

mod failures {
    use super::*;

    #[test]
    fn the_first_failure_is_named_once_and_survivors_are_killed() {
        let script = format!(
            "case $RANK in 2) exit 7;; 0) sleep 1; echo late >&2; exit 9;; esac; {PARENT_AND_CHILD}"
        );
        let mut running = Running::start(&mut job("--nproc-per-node 4", &script));
        let pids = running.read_lines(2);
        assert_eq!(running.wait(), (Some(1), "late\nerror: rank 2 exited with status 7\n".into()));
        assert_gone(&pids, 4);
    }

    #[test]
    fn a_killed_rank_is_named_with_its_signal() {
        let ended = run(&mut job("--nproc-per-node 2", "[ $RANK = 0 ] || kill -KILL $$"));
        ended.assert_error("rank 1 was killed by SIGKILL");
        ended.assert_error("out-of-memory killer");
    }

    #[test]
    fn a_job_that_succeeds_leaves_no_child_behind() {
        let ended = run(&mut job("--nproc-per-node 2", "sleep 60 & echo $!"));
        assert_gone(&ended.lines().join(" "), 2);
    }

    #[test]
    fn all_ranks_restart_until_the_limit() {
        let script = "echo $TORCHELASTIC_RESTART_COUNT; \
                      [ $RANK = 0 ] || [ $TORCHELASTIC_RESTART_COUNT = 2 ]";
        let ended = run(&mut job("--nproc-per-node 2 --max-restarts 5", script));
        assert_eq!(ended.lines(), ["0", "0", "1", "1", "2", "2"]);

        let ended = run(&mut job("--nproc-per-node 2 --max-restarts 1", script));
        let cause = "rank 1 exited with status 1";
        assert_eq!(ended.stderr, format!("restart 1 of 1: {cause}\nerror: {cause}\n"));
        assert_eq!(ended.status, Some(1));
    }
}

/// `launch::run`, with this test program as the one that starts itself.
mod library {
    use std::process::Termination;

    use devicemesh::launch;

    use super::*;

    /// Runs the test called `name` again in a new process, which plays a program whose `main` is
    /// `launch::run(3, main)`. So do the ranks that it starts, as they get the same arguments.
    fn launched(
        name: &str,
        variables: &[(&str, &str)],
        main: impl FnOnce(&devicemesh::World) -> Result<(), Box<dyn std::error::Error>>,
    ) -> Ended {
        if std::env::var_os("PLAY_PROGRAM").is_some() {
            let failed = launch::run(3, main).report() != std::process::ExitCode::SUCCESS;
            std::process::exit(failed.into());
        }
        run(Command::new(std::env::current_exe().unwrap())
            .args(["--exact", &format!("launcher::library::{name}"), "--nocapture", "--quiet"])
            .envs([("PLAY_PROGRAM", "1"), ("DEVICEMESH_TIMEOUT", "30")])
            .envs(variables.iter().copied()))
    }

    #[test]
    fn a_program_starts_its_own_ranks() {
        let ended = launched("a_program_starts_its_own_ranks", &[], |world| {
            println!("rank {} of {}", world.rank(), world.size());
            Ok(())
        });
        let ranks = ended.lines().into_iter().filter(|line| line.starts_with("rank"));
        assert_eq!(ranks.collect::<Vec<_>>(), ["rank 0 of 3", "rank 1 of 3", "rank 2 of 3"]);
    }

    #[test]
    fn an_error_is_printed_once() {
        let ended = launched("an_error_is_printed_once", &[], |world| match world.rank() {
            1 => Err("no data".into()),
            _ => Ok(()),
        });
        assert_eq!((ended.status, &*ended.stderr), (Some(1), "error: rank 1 failed: no data\n"));
    }

    #[test]
    fn so_is_one_after_which_no_rank_ends() {
        let ended = launched("so_is_one_after_which_no_rank_ends", &[], |world| {
            if world.rank() == 0 {
                world.abort("no data");
            }
            sleep(Duration::from_secs(60));
            Ok(())
        });
        assert_eq!((ended.status, &*ended.stderr), (Some(1), "error: rank 0 failed: no data\n"));
    }

    #[test]
    fn so_is_one_that_all_ranks_have() {
        launched("so_is_one_that_all_ranks_have", &[], |_| Err("no data".into()))
            .assert_error("no data");
    }

    #[test]
    fn so_is_one_that_keeps_ranks_from_joining() {
        let variables = [("DEVICEMESH_TIMEOUT", "soon")];
        launched("so_is_one_that_keeps_ranks_from_joining", &variables, |_| Ok(()))
            .assert_error("soon");
    }
}
