//! A run's figures, as JSON Lines and as TensorBoard's events.

mod events;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, ensure, error};

const LINES: &str = "metrics.jsonl";
const SUPERSEDED: &str = "metrics.jsonl.superseded";
/// TensorBoard reads the files whose names have "tfevents". The suffix tells ours from others.
const EVENTS: [&str; 2] = ["events.out.tfevents.", ".devicemesh"];

/// A folder with a run's figures: `metrics.jsonl`, which has a line for each step, and the same as TensorBoard's events.
/// One rank writes it.
///
/// ```
/// use devicemesh::train::Metrics;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let mut metrics = Metrics::open(&folder, 0)?;
/// metrics.record(1, &[("loss", 3.5)])?;
/// metrics.record(2, &[("loss", 3.0)])?;
/// drop(metrics);
///
/// // The run goes on from its checkpoint of step 1.
/// let mut metrics = Metrics::open(&folder, 1)?;
/// metrics.record(2, &[("loss", 2.5)])?;
/// assert_eq!(metrics.history("loss")?, [(1, 3.5), (2, 2.5)]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Debug)]
pub struct Metrics {
    folder: PathBuf,
    /// It is locked.
    lines: File,
    events: File,
    /// The last line, and the byte at which it starts.
    last: Option<(u64, Line)>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Line {
    step: u64,
    /// In seconds since 1970.
    time: f64,
    /// JSON has null for a value that is not finite.
    #[serde(flatten)]
    values: BTreeMap<String, Option<f64>>,
}

impl Metrics {
    /// Opens the folder for a run that has done `steps` steps. Any later steps will be taken again, so their lines move to
    /// `metrics.jsonl.superseded`, and the events are written anew without them.
    pub fn open(folder: impl AsRef<Path>, steps: u64) -> Result<Self> {
        let folder = folder.as_ref();
        let failed = |cause| Error::system(format_args!("write metrics to {folder:?}"), cause);
        let open =
            |()| File::options().read(true).append(true).create(true).open(folder.join(LINES));
        let lines = fs::create_dir_all(folder).and_then(open).map_err(failed)?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = lines.try_lock() {
            return Err(error!(Invalid, "another run is writing its metrics to {folder:?}"));
        }
        Self::start_after(folder, steps, lines).map_err(failed)
    }

    fn start_after(folder: &Path, steps: u64, lines: File) -> io::Result<Self> {
        let ([prefix, suffix], time) = (EVENTS, now());
        let old_events = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
        let mut old_events = old_events.collect::<io::Result<Vec<_>>>()?;
        old_events.retain(|name| {
            name.to_str().is_some_and(|it| it.starts_with(prefix) && it.ends_with(suffix))
        });
        old_events.iter().try_for_each(|name| fs::remove_file(folder.join(name)))?;
        // A TensorBoard that is running would not notice a new file under the old name.
        let mut events =
            BufWriter::new(File::create(folder.join(format!("{prefix}{time:.6}{suffix}")))?);
        events.write_all(&events::version(time))?;

        let (mut reader, mut text) = (BufReader::new(&lines), Vec::new());
        let (mut kept_bytes, mut last) = (0, None);
        while reader.read_until(b'\n', &mut text)? > 0 {
            // A kill may have cut the last line short.
            let line = serde_json::from_slice::<Line>(&text).ok().filter(|_| text.ends_with(b"\n"));
            let Some(line) = line.filter(|line| steps > 0 && line.step <= steps) else {
                let mut superseded =
                    File::options().append(true).create(true).open(folder.join(SUPERSEDED))?;
                superseded.write_all(&text)?;
                io::copy(&mut reader, &mut superseded)?;
                lines.set_len(kept_bytes)?;
                break;
            };
            events.write_all(&line.event())?;
            (kept_bytes, last) = (kept_bytes + text.len() as u64, Some((kept_bytes, line)));
            text.clear();
        }
        Ok(Self { folder: folder.into(), lines, events: events.into_inner()?, last })
    }

    /// Writes figures of a step that comes after the last, or adds new ones to the last step's line.
    pub fn record(&mut self, step: u64, values: &[(&str, f64)]) -> Result<()> {
        let earlier = self.last.as_ref().filter(|(_, last)| last.step >= step);
        let is_taken = |name: &str| {
            ["step", "time"].contains(&name)
                || earlier.is_some_and(|(_, last)| last.values.contains_key(name))
        };
        ensure!(
            earlier.is_none_or(|(_, last)| last.step == step),
            "the metrics have steps after {step} already"
        );
        if let Some((name, _)) = values.iter().find(|(name, _)| is_taken(name)) {
            return Err(error!(Invalid, "the metrics of step {step} have a {name:?} already"));
        }
        let values = values.iter().map(|&(name, value)| (name.into(), Some(value))).collect();
        let mut line = Line { step, time: now(), values };
        let mut write = || {
            self.events.write_all(&line.event())?;
            if let Some((start, last)) = earlier {
                line.values.extend(last.values.clone());
                self.lines.set_len(*start)?;
            }
            let start = self.lines.metadata()?.len();
            self.lines.write_all((serde_json::to_string(&line)? + "\n").as_bytes()).map(|()| start)
        };
        let start = write().map_err(|cause| {
            Error::system(format_args!("write metrics to {:?}", self.folder), cause)
        })?;
        self.last = Some((start, line));
        Ok(())
    }

    /// Each step that has a finite value of this name, with that value. It includes the steps before a resume.
    pub fn history(&self, name: &str) -> Result<Vec<(u64, f64)>> {
        let path = self.folder.join(LINES);
        let read = || {
            let lines = serde_json::Deserializer::from_reader(BufReader::new(File::open(&path)?));
            let point = |line: Line| Some((line.step, (*line.values.get(name)?)?));
            let points = lines.into_iter().filter_map(|line| line.map(point).transpose());
            Ok::<_, io::Error>(points.collect::<Result<_, _>>()?)
        };
        read().map_err(|cause| Error::system(format_args!("read {path:?}"), cause))
    }
}

impl Line {
    fn event(&self) -> Vec<u8> {
        let values =
            self.values.iter().map(|(name, value)| (&**name, value.unwrap_or(f64::NAN) as f32));
        events::scalars(self.time, self.step, values)
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
