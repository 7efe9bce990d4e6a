//! `devicemesh trace`: what a trace says, in figures and as a picture.

mod file;
mod picture;
mod summary;

use std::fs;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::Result;

#[derive(clap::Args)]
pub struct Args {
    /// What `devicemesh run --trace` has written
    file: PathBuf,
    /// Where the picture of one step goes [default: FILE with .svg added]
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// The step to draw, where the first in the trace is 1; or those of the first of --ranks, such as 3-9 [default: the
    /// last that all those ranks have finished]
    #[arg(long, value_name = "N", value_parser = run_of::<usize>)]
    step: Option<RangeInclusive<usize>>,
    /// The ranks to draw, such as 0,4 or 0-3 [default: rank 0 and the slowest]
    #[arg(long, value_name = "RANKS", value_delimiter = ',', value_parser = run_of::<u16>)]
    ranks: Vec<RangeInclusive<u16>>,
}

impl Args {
    pub fn run(self) -> Result<String> {
        let trace = file::read(&self.file).map_err(|fault| format!("{:?} {fault}", self.file))?;
        let summary = summary::Summary::of(&trace);
        let mut ranks = Vec::from_iter(self.ranks.into_iter().flatten().map(usize::from));
        if ranks.is_empty() {
            ranks.extend(trace.keys().take(1).copied().chain([summary.slowest()]));
            ranks.dedup();
        }
        let (what, picture) = picture::draw(&trace, &ranks, self.step)?;
        let path = self.svg.unwrap_or_else(|| self.file.with_added_extension("svg"));
        let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        if identity(&path).is_some_and(|file| Some(file) == identity(&self.file)) {
            Err("--svg names the trace itself, which it would replace")?;
        }
        fs::write(&path, picture).map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
        Ok(format!("{summary}drew {what} in {path:?}\n"))
    }
}

fn run_of<T: FromStr + Ord>(text: &str) -> std::result::Result<RangeInclusive<T>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a number, or a run of them such as 0-3"),
    }
}
