//! The trace's file, which several processes append to.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, retry_on_intr};

use crate::clock::Deadline;
use crate::error::{Error, Result, ensure, error};
use crate::world::store::Notice;

/// The variable that names the file.
pub(crate) const TRACE: &str = "DEVICEMESH_TRACE";

/// How a trace begins.
const SIGNATURE: &str = r#"[{"ph":"M","pid":0,"name":"devicemesh","#;

/// How long the reader of a pipe may take to open it, or to make room in it.
const READER: Duration = Duration::from_secs(2);
const NO_READER: &str = "nobody reads that pipe";

/// Why this process gave up its trace, if no launcher of ours has heard of that.
static UNREPORTED: Mutex<Option<Error>> = Mutex::new(None);

pub(crate) fn unreported_failure() -> Option<Error> {
    UNREPORTED.lock().take()
}

#[derive(Clone)]
pub(super) struct TraceFile(Arc<OpenTrace>);

struct OpenTrace {
    file: File,
    path: PathBuf,
    /// After a failed write nothing more is written, so that the trace is valid up to there.
    given_up: AtomicBool,
}

/// Empties an older trace, or makes an empty file. It refuses to empty any other file, because a user who
/// forgets the file's name, as in `--trace ./train`, would lose their program.
pub(crate) fn clear_trace(path: &Path) -> Result<()> {
    // Opening and closing a pipe would tell its reader that the trace has ended.
    if is_pipe(path) {
        return Ok(());
    }
    let mut start = Vec::new();
    if path.is_file() {
        let read = |file: File| file.take(SIGNATURE.len() as u64).read_to_end(&mut start);
        File::open(path).and_then(read).map_err(|cause| refused(path, cause))?;
    }
    ensure!(
        SIGNATURE.as_bytes().starts_with(&start),
        "the trace would replace {path:?}, which is no trace; name another file for it"
    );
    File::create(path).map(drop).map_err(|cause| refused(path, cause))
}

/// Begins a trace that the ranks of several jobs then share.
pub(crate) fn begin_trace(path: &Path) -> Result<()> {
    ensure!(!is_pipe(path), "the trace of an elastic run goes to a file, and {path:?} is a pipe");
    TraceFile::create(path).map(drop)
}

impl TraceFile {
    pub fn create(path: &Path) -> Result<Self> {
        clear_trace(path)?;
        let trace = Self::open(path)?;
        let header = format!(r#"{SIGNATURE}"args":{{"format":1}}}}"#);
        write_all(&trace.0.file, header.as_bytes()).map_err(|cause| refused(path, cause))?;
        Ok(trace)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let (mut options, deadline) = (File::options(), Deadline::after(READER));
        options.append(true).custom_flags(OFlags::NONBLOCK.bits() as i32);
        let file = loop {
            match options.open(path) {
                Ok(file) => break file,
                Err(cause)
                    if Errno::from_io_error(&cause) != Some(Errno::NXIO) || !is_pipe(path) =>
                {
                    return Err(refused(path, cause));
                }
                Err(_) if deadline.has_passed() => {
                    return Err(refused(path, io::Error::other(NO_READER)));
                }
                Err(_) => thread::sleep(deadline.nap()),
            }
        };
        Ok(Self(Arc::new(OpenTrace { file, path: path.into(), given_up: false.into() })))
    }

    /// Appends in one write, since ranks share the file. A full disk is no reason to end the job, so
    /// it ends the trace, and becomes a warning.
    pub fn append(&self, text: &str) {
        let OpenTrace { file, path, given_up } = &*self.0;
        if !given_up.load(Ordering::Relaxed)
            && let Err(cause) = write_all(file, text.as_bytes())
            && !given_up.swap(true, Ordering::Relaxed)
        {
            let warning = error!(System, "the trace {path:?} is cut short: {cause}");
            tracing::warn!("{warning}");
            if !Notice::Warning.leave(&warning) {
                *UNREPORTED.lock() = Some(warning);
            }
        }
    }
}

fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    let mut deadline = Deadline::after(READER);
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(len) => (bytes, deadline) = (&bytes[len..], Deadline::after(READER)),
            Err(cause)
                if !matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                return Err(cause);
            }
            Err(_) if deadline.has_passed() => return Err(io::Error::other(NO_READER)),
            Err(_) => {
                let nap = Timespec::try_from(deadline.nap()).ok();
                retry_on_intr(|| poll(&mut [PollFd::new(file, PollFlags::OUT)], nap.as_ref()))?;
            }
        }
    }
    Ok(())
}

fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.file_type().is_fifo())
}

fn refused(path: &Path, cause: io::Error) -> Error {
    Error::system(format_args!("write the trace {path:?}"), cause)
}
