//! Which streams of which ranks are shown, and with what prefix.

use std::collections::HashMap;
use std::str::FromStr;

use super::console::Stream;
use crate::world;

/// What torchrun puts before each line of a stream under `--tee`.
const USUAL_PREFIX: &str = "[${role_name}${local_rank}]:";

#[derive(Default)]
pub(in crate::launch) struct Routing {
    /// The local ranks that are shown. `None` shows all.
    pub shown: Option<Vec<usize>>,
    /// These streams go to their logs alone, unless they are in `tee` too.
    pub redirects: Streams,
    /// These streams are shown with a prefix.
    pub tee: Streams,
    pub prefix_template: Option<String>,
}

/// A rank, as a prefix can name it.
#[derive(Clone, Copy)]
pub(in crate::launch) struct RankName<'a> {
    pub rank: usize,
    pub local_rank: usize,
    pub role: &'a str,
}

impl Routing {
    pub fn needs_logs(&self) -> bool {
        !(self.redirects.is_empty() && self.tee.is_empty())
    }

    /// What goes before each of the stream's lines, or `None` if the stream is not shown.
    pub(super) fn prefix(&self, name: RankName<'_>, stream: Stream) -> Option<String> {
        if self.shown.as_ref().is_some_and(|shown| !shown.contains(&name.local_rank)) {
            return None;
        }
        if !self.tee.has(name.local_rank, stream) {
            return (!self.redirects.has(name.local_rank, stream)).then(String::new);
        }
        let mut prefix = self.prefix_template.as_deref().unwrap_or(USUAL_PREFIX).to_owned();
        for (key, value) in [
            ("rank", name.rank.to_string()),
            ("local_rank", name.local_rank.to_string()),
            ("role_name", name.role.into()),
            ("hostname", world::host_name()),
        ] {
            prefix = prefix.replace(&format!("${{{key}}}"), &value);
            prefix = prefix.replace(&format!("${key}"), &value);
        }
        Some(prefix)
    }
}

/// Some streams of some local ranks, in torchrun's notation: 1 is stdout, 2 is stderr and 3 is both.
#[derive(Default)]
pub(in crate::launch) struct Streams {
    of_every_rank: u8,
    of_rank: HashMap<usize, u8>,
}

impl Streams {
    fn is_empty(&self) -> bool {
        self.of_every_rank == 0 && self.of_rank.values().all(|&mask| mask == 0)
    }

    fn has(&self, local_rank: usize, stream: Stream) -> bool {
        let mask = self.of_rank.get(&local_rank).unwrap_or(&self.of_every_rank);
        match stream {
            Stream::Stdout => mask & 1 != 0,
            Stream::Stderr => mask & 2 != 0,
        }
    }
}

impl FromStr for Streams {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mask = |text: &str| text.parse().ok().filter(|&mask: &u8| mask <= 3);
        if let Some(of_every_rank) = mask(text) {
            return Ok(Self { of_every_rank, ..Self::default() });
        }
        let pair = |text: &str| {
            let (rank, streams) = text.split_once(':')?;
            Some((rank.parse().ok()?, mask(streams)?))
        };
        let of_rank = text.split(',').map(pair).collect::<Option<_>>().ok_or(
            "expected 0, 1 for stdout, 2 for stderr or 3 for both, or one of those for each local \
             rank, as in 0:3,1:2",
        )?;
        Ok(Self { of_every_rank: 0, of_rank })
    }
}
