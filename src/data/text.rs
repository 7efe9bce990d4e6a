//! Reading a text file as people save it.

use std::path::Path;
use std::{fs, io};

use crate::error::{Result, error};

/// The text of a UTF-8 file of at most `max_mib` MiB. A byte-order mark is dropped and CRLF becomes LF, so the editor that
/// saved the file makes no difference. A pipe is refused, since only one rank could read it.
pub fn read_text(path: impl AsRef<Path>, max_mib: u64) -> Result<String> {
    let path = path.as_ref();
    let read = || {
        let file = fs::metadata(path)?;
        if !file.is_file() {
            return Err(io::Error::other("it is not a regular file, which every rank could read"));
        }
        if file.len() > max_mib.saturating_mul(1 << 20) {
            let size = file.len();
            return Err(io::Error::other(format!(
                "it has {size} bytes, and the limit is {max_mib} MiB"
            )));
        }
        fs::read_to_string(path)
    };
    let text = read().map_err(|cause| error!(BadFile, "cannot read {path:?}: {cause}"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
