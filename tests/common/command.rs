//! Running a program as a user would, and looking at what it printed.

use std::env;
use std::fs::File;
use std::io::Read;
use std::process::{Command, Stdio};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::device;

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// The lines of stdout in sorted order, from a job that must have succeeded.
    #[track_caller]
    pub fn lines(&self) -> Vec<&str> {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    pub fn assert_error(&self, words: &str) {
        assert!(matches!(self.status, Some(1 | 2)), "{self:?}");
        assert_eq!(self.stderr.matches("error: ").count(), 1, "{self:?}");
        assert_eq!(self.stderr.matches(words).count(), 1, "{self:?}");
    }
}

pub fn run(command: &mut Command) -> Ended {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ended { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// What a command, which must succeed, draws on a terminal that is its stderr.
pub fn stderr_on_a_terminal(mut command: Command) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = openpt(flags).unwrap();
    unlockpt(&screen).unwrap();
    let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
    let mut child = command.stdout(Stdio::null()).stderr(terminal).spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal that nobody holds any more ends with an error.
    File::from(screen).read_to_end(&mut shown).unwrap_err();
    assert!(child.wait().unwrap().success());
    String::from_utf8(shown).unwrap()
}

pub fn bare(name: &str) -> Command {
    let path = env::current_exe().unwrap().with_file_name("../examples").join(name);
    assert!(path.exists(), "`cargo build --examples` makes {path:?}, and so does `cargo test`");
    Command::new(path)
}

pub fn example(name: &str, flags: &str) -> Command {
    let mut command = bare(name);
    command.args(["--device", &device()]).args(flags.split_whitespace());
    // The stand-ins check each load and store of a kernel, so the default batch would take minutes.
    if device() != "cpu" && ["hsdp", "ddp"].contains(&name) && !flags.contains("--batch") {
        command.args(["--batch", "48"]);
    }
    command
}

/// The number, loss and gradient norm of each step that was printed.
pub fn steps(ended: &Ended) -> Vec<[f64; 3]> {
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    let step = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        ["step", step, "loss", loss, "grad_norm", norm] => {
            Some([step, loss, norm].map(|n| n.parse().unwrap()))
        }
        _ => None,
    };
    ended.stdout.lines().filter_map(step).collect()
}

/// A checkpoint's manifest without the run's identity, in which any two runs differ.
pub fn manifest_of_any_run(checkpoint: &std::path::Path) -> serde_json::Value {
    let bytes = std::fs::read(checkpoint.join("manifest.json")).unwrap();
    let mut manifest =
        serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()["checkpoint"].take();
    assert!(manifest["run"]["id"].take().is_string());
    manifest
}
