//! The trace's file, which several processes append to.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result, ensure};

/// The variable that names the file.
pub(crate) const TRACE: &str = "DEVICEMESH_TRACE";

/// How a trace begins.
const SIGNATURE: &str = r#"[{"ph":"M","pid":0,"name":"devicemesh","#;

#[derive(Clone)]
pub(super) struct TraceFile(Arc<File>);

/// Writes `text` in place of an older trace. It refuses to replace any other file, because a user who
/// forgets the file's name, as in `--trace ./train`, would lose their program.
pub(crate) fn replace_trace(path: &Path, text: &str) -> Result<()> {
    let mut start = Vec::new();
    if path.is_file() {
        let read = |file: File| file.take(SIGNATURE.len() as u64).read_to_end(&mut start);
        File::open(path).and_then(read).map_err(|cause| refused(path, cause))?;
    }
    ensure!(
        SIGNATURE.as_bytes().starts_with(&start),
        "the trace would replace {path:?}, which is no trace; name another file for it"
    );
    fs::write(path, text).map_err(|cause| refused(path, cause))
}

impl TraceFile {
    pub fn create(path: &Path) -> Result<Self> {
        replace_trace(path, &format!(r#"{SIGNATURE}"args":{{"format":1}}}}"#))?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let file = File::options().append(true).open(path).map_err(|cause| refused(path, cause))?;
        Ok(Self(Arc::new(file)))
    }

    /// Appends in one write, since ranks share the file. A full disk is no reason to end the job.
    pub fn append(&self, text: &str) {
        if let Err(cause) = (&*self.0).write_all(text.as_bytes()) {
            tracing::warn!(%cause, "cannot write the trace");
        }
    }
}

fn refused(path: &Path, cause: io::Error) -> Error {
    Error::system(format_args!("write the trace {path:?}"), cause)
}
