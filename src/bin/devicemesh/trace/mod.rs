//! `devicemesh trace`: what a trace says, in figures and as a picture.

mod file;
mod picture;
mod summary;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::Result;

#[derive(clap::Args)]
pub struct Args {
    /// What `devicemesh run --trace` has written
    file: PathBuf,
    /// Where the picture of one step goes [default: FILE with .svg added]
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// The step to draw, where the first in the trace is 1 [default: the last that all those ranks have finished]
    #[arg(long, value_name = "N")]
    step: Option<usize>,
    /// The ranks to draw, such as 0,4 [default: rank 0 and the slowest]
    #[arg(long, value_name = "RANKS", value_delimiter = ',')]
    ranks: Vec<usize>,
}

impl Args {
    pub fn run(mut self) -> Result<String> {
        let trace = file::read(&self.file).map_err(|fault| format!("{:?} {fault}", self.file))?;
        let summary = summary::Summary::of(&trace);
        if self.ranks.is_empty() {
            self.ranks = trace.keys().take(1).copied().chain([summary.slowest()]).collect();
            self.ranks.dedup();
        }
        let (what, picture) = picture::draw(&trace, &self.ranks, self.step)?;
        let path = self.svg.unwrap_or_else(|| self.file.with_added_extension("svg"));
        let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        if identity(&path).is_some_and(|file| Some(file) == identity(&self.file)) {
            Err("--svg names the trace itself, which it would replace")?;
        }
        fs::write(&path, picture).map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
        Ok(format!("{summary}drew {what} in {path:?}\n"))
    }
}
