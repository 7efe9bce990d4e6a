//! Reading a trace, which ends anywhere if its job was killed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::{fmt, io};

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// More than twice what a job writes.
const MAX_BYTES: u64 = 1 << 30;

/// For each rank, its spans by their starts.
pub type Trace = BTreeMap<usize, Vec<Span>>;

#[derive(Deserialize)]
pub struct Span {
    #[serde(rename = "pid")]
    rank: usize,
    #[serde(default, rename = "tid")]
    pub track: usize,
    #[serde(default, rename = "cat")]
    pub category: Category,
    pub name: String,
    /// In microseconds.
    #[serde(default, rename = "ts")]
    pub start: u64,
    #[serde(default, rename = "dur")]
    pub length: u64,
    #[serde(default)]
    pub args: Collective,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Category {
    Compute,
    /// One pass of a microbatch through a stage of a pipeline. The spans of its units lie within it.
    Stage,
    Step,
    Wait,
    Collective,
    /// The last that a rank had room for.
    Full,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Collective {
    /// It tells apart the replicas of an elastic run, and its epochs.
    pub job: u32,
    pub group: String,
    /// It tells apart the groups of one dimension.
    pub first_rank: usize,
    pub number: u64,
    pub unit: String,
    pub bytes: u64,
    pub blocking: bool,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.length)
    }

    /// Whether the rank could do nothing else meanwhile.
    pub fn holds_up(&self) -> bool {
        self.category == Category::Wait || self.args.blocking
    }
}

/// An error completes "the file ...".
pub fn read(path: &Path) -> Result<Trace, String> {
    let unreadable = |cause: io::Error| format!("cannot be read: {cause}");
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.len() > MAX_BYTES {
        return Err(format!("has more than the limit of {MAX_BYTES} bytes"));
    }
    let (text, mut trace) =
        (io::read_to_string(file.take(MAX_BYTES)).map_err(unreadable)?, Trace::new());
    let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
    match json.deserialize_seq(Collector(&mut trace)) {
        Err(cause) if !cause.is_eof() => Err(format!("is no trace of devicemesh: {cause}")),
        _ if trace.is_empty() => Err("has no spans; its job made no call".into()),
        _ => {
            trace.values_mut().for_each(|spans| spans.sort_by_key(|span| span.start));
            Ok(trace)
        }
    }
}

/// Keeps what it has read when the text runs out.
struct Collector<'a>(&'a mut Trace);

impl<'de> Visitor<'de> for Collector<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(span) = events.next_element::<Span>()? {
            if span.category != Category::Other {
                self.0.entry(span.rank).or_default().push(span);
            }
        }
        Ok(())
    }
}
