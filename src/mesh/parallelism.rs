//! The five dimensions that the library knows by name, and how a command line gives their sizes.

use std::fmt;
use std::str::FromStr;

use super::shape::rank_count;
use super::{DeviceMesh, Layout, Shape};
use crate::error::{Error, Result, ensure, error};

pub(crate) const PP: &str = "pp";
pub(crate) const REPLICATE: &str = "replicate";
const SHARD: &str = "shard";
pub(crate) const CP: &str = "cp";
pub(crate) const TP: &str = "tp";

/// From the dimension that communicates least to the one that needs the fastest links.
const NAMES: [&str; 5] = [PP, REPLICATE, SHARD, CP, TP];

/// How many ranks each kind of parallelism has: `pp=2,shard=4,tp=2`, with the names in any order.
/// `2x4` is short for `replicate=2,shard=4`, and `4` for `shard=4`.
///
/// ```
/// # use devicemesh::mesh::Parallelism;
/// let parallelism: Parallelism = "tp=2, pp=4".parse()?;
/// assert_eq!((parallelism.to_string().as_str(), parallelism.size()), ("pp=4,tp=2", 8));
/// let layout = parallelism.layout()?;
/// assert_eq!(layout.names().unwrap(), ["pp", "replicate", "shard", "tp"]);
/// assert_eq!(layout.group("tp", 5)?, [4, 5]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Parallelism {
    /// Pipeline parallelism: each rank has some of the layers.
    pub pp: usize,
    /// Data parallelism in which each rank has a copy of the weights.
    pub replicate: usize,
    /// Data parallelism in which each rank has a shard of the weights.
    pub shard: usize,
    /// Context parallelism: each rank has some tokens of each sequence, and a shard of the weights.
    pub cp: usize,
    /// Tensor parallelism: each rank has a part of each matrix.
    pub tp: usize,
}

/// One rank.
impl Default for Parallelism {
    fn default() -> Self {
        Self::from([1; 5])
    }
}

/// The sizes of `pp`, `replicate`, `shard`, `cp` and `tp`.
impl From<[usize; 5]> for Parallelism {
    fn from([pp, replicate, shard, cp, tp]: [usize; 5]) -> Self {
        Self { pp, replicate, shard, cp, tp }
    }
}

impl Parallelism {
    /// The sizes of a mesh's dimensions that have these names.
    pub(crate) fn of(mesh: &DeviceMesh) -> Self {
        Self::from(NAMES.map(|name| mesh.working_group(name).map_or(1, |group| group.size())))
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.sizes().into_iter().fold(1, usize::saturating_mul)
    }

    /// Whether every rank has samples of its own: there is no `pp`, `cp` or `tp`.
    pub fn is_data_parallel(&self) -> bool {
        [self.pp, self.cp, self.tp] == [1; 3]
    }

    /// The mesh, in the order `pp`, `replicate`, `shard`, `cp`, `tp`, so that the ranks which
    /// communicate most are neighbours. It always has `"replicate"` and `"shard"`, and has the other
    /// dimensions if they have several ranks.
    pub fn layout(&self) -> Result<Layout> {
        let dims =
            self.dims().filter(|&(name, size)| size != 1 || [REPLICATE, SHARD].contains(&name));
        let (names, sizes): (Vec<_>, Vec<_>) = dims.unzip();
        Layout::new(sizes)?.named(names)
    }

    fn sizes(&self) -> [usize; 5] {
        [self.pp, self.replicate, self.shard, self.cp, self.tp]
    }

    fn dims(&self) -> impl Iterator<Item = (&'static str, usize)> {
        NAMES.into_iter().zip(self.sizes())
    }
}

impl FromStr for Parallelism {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |fault: fmt::Arguments<'_>| {
            error!(
                Invalid,
                "cannot read mesh {text:?}: {fault}; write sizes such as pp=2,shard=4, with any of \
                 pp, replicate, shard, cp and tp, or REPLICASxSHARDS such as 2x4"
            )
        };
        if !text.contains('=') {
            return match *text.parse::<Shape>()?.as_ref() {
                [shard] => Ok(Self { shard, ..Self::default() }),
                [replicate, shard] => Ok(Self { replicate, shard, ..Self::default() }),
                ref sizes => Err(refuse(format_args!("its {} sizes have no names", sizes.len()))),
            };
        }
        let mut sizes = [None; 5];
        for item in text.split(',').map(str::trim) {
            let (name, size) = item
                .split_once('=')
                .map(|(name, size)| (name.trim(), size.trim()))
                .ok_or_else(|| refuse(format_args!("{item:?} is not NAME=SIZE")))?;
            let dim = NAMES
                .iter()
                .position(|known| known.eq_ignore_ascii_case(name))
                .ok_or_else(|| refuse(format_args!("no dimension is called {name:?}")))?;
            let size = size
                .parse()
                .ok()
                .filter(|&size| size > 0)
                .ok_or_else(|| refuse(format_args!("{size:?} is not a number of ranks")))?;
            let earlier = sizes[dim].replace(size);
            ensure!(earlier.is_none(), "cannot read mesh {text:?}: it gives {name} twice");
        }
        let sizes = sizes.map(|size| size.unwrap_or(1));
        rank_count(&sizes)?;
        Ok(Self::from(sizes))
    }
}

/// Text that parses to the same value: `2x4` if it is data-parallel, and otherwise with names.
impl fmt::Display for Parallelism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_data_parallel() {
            return f.pad(&format!("{}x{}", self.replicate, self.shard));
        }
        let dims = self.dims().filter(|&(_, size)| size != 1);
        f.pad(&Vec::from_iter(dims.map(|(name, size)| format!("{name}={size}"))).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_in_any_order_and_shapes_keep_their_meaning() {
        for (text, sizes, printed) in [
            (" TP = 2 ,cp=3,pp=5,shard=1", [5, 1, 1, 3, 2], "pp=5,cp=3,tp=2"),
            ("shard=4,replicate=2", [1, 2, 4, 1, 1], "2x4"),
            ("2,4", [1, 2, 4, 1, 1], "2x4"),
            ("4", [1, 1, 4, 1, 1], "1x4"),
        ] {
            let parallelism = Parallelism::from(sizes);
            assert_eq!((text.parse(), printed.parse()), (Ok(parallelism), Ok(parallelism)));
            assert_eq!(parallelism.to_string(), printed);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, fault) in [
            ("dp=2", "no dimension is called \"dp\""),
            ("tp=2,tp=2", "gives tp twice"),
            ("tp=0", "\"0\" is not a number of ranks"),
            ("tp=2,4", "\"4\" is not NAME=SIZE"),
            ("2x2x2", "its 3 sizes have no names"),
            ("tp=99999999999,pp=99999999999", "overflows"),
        ] {
            let message = text.parse::<Parallelism>().unwrap_err().to_string();
            assert!(message.contains(fault), "{message}");
        }
    }
}
