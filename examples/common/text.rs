//! Reading a text to train on.

use std::error::Error;
use std::fs;
use std::path::Path;

/// A byte-order mark is dropped and CRLF becomes LF, so the editor that saved the file makes no difference.
pub fn read(path: &Path, max_mib: u64) -> Result<String, Box<dyn Error>> {
    let file = fs::metadata(path)?;
    if !file.is_file() {
        Err("it is not a regular file, which every rank could read")?;
    }
    if file.len() > max_mib << 20 {
        Err(format!("it has {} bytes, and the limit is {max_mib} MiB", file.len()))?;
    }
    Ok(fs::read_to_string(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}
