//! The file in which torchrun looks for the cause of a rank's failure, to show it in its summary.

use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, process};

use serde_json::json;

use super::env::own_variable;
use crate::error::Error;

pub(crate) const VARIABLE: &str = "TORCHELASTIC_ERROR_FILE";

/// Writes `cause` to that file, if one is named. The caller reports `cause` in other ways too, so
/// a failure to write is passed over.
pub(crate) fn write(cause: &Error) {
    let Some(path) = own_variable(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
    else {
        return;
    };
    // torchrun takes the rank with the earliest time for the root cause.
    let seconds = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
    let details = json!({"timestamp": seconds.to_string()});
    let text = json!({"message": {"message": cause.to_string(), "extraInfo": details}}).to_string();
    // Renaming would replace a device such as /dev/null.
    if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
        return;
    }
    // torchrun may kill this rank at any moment, and it crashes on half a file.
    let draft = path.with_added_extension(process::id().to_string());
    if fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path)).is_err() {
        let _ = fs::remove_file(draft);
    }
}
