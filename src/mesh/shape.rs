//! The sizes of a mesh's dimensions: which ones are valid, and how they are written.

use std::fmt;
use std::num::IntErrorKind;
use std::str::FromStr;

use super::Layout;
use crate::error::{ensure, error};
use crate::{Error, Result};

/// The sizes of a mesh's dimensions as a command line gives them: `2x4`, `2,4` or `8`.
///
/// Every shape that parses is one that [`Layout::new`] accepts.
///
/// ```
/// # use devicemesh::mesh::{Layout, Shape};
/// let shape: Shape = "2, 4".parse()?;
/// assert_eq!((shape.to_string().as_str(), shape.size()), ("2x4", 8));
/// assert_eq!(Layout::new(&shape)?.shape(), [2, 4]);
/// # Ok::<(), devicemesh::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape(Vec<usize>);

impl Shape {
    /// The number of ranks in a mesh of this shape.
    pub fn size(&self) -> usize {
        self.0.iter().product()
    }
}

impl AsRef<[usize]> for Shape {
    fn as_ref(&self) -> &[usize] {
        &self.0
    }
}

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |size: &str| {
            size.parse::<usize>().map_err(|cause| {
                let fault = match cause.kind() {
                    IntErrorKind::Empty => "a size is missing".to_owned(),
                    IntErrorKind::PosOverflow => format!("{size} overflows"),
                    _ => format!("{size:?} is not a number of ranks"),
                };
                error!(Invalid, "cannot read mesh {text:?}: {fault}; write a shape such as 2x4")
            })
        };
        let sizes = text.split(['x', 'X', ',']).map(str::trim).map(parse);
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        rank_count(&sizes)?;
        Ok(Self(sizes))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.0.iter().map(usize::to_string).collect();
        f.pad(&sizes.join("x"))
    }
}

/// The number of ranks in a mesh of this shape, or the reason that there can be no such mesh.
pub(super) fn rank_count(shape: &[usize]) -> Result<usize> {
    const MAX: usize = Layout::MAX_RANKS;
    ensure!(!shape.is_empty(), "mesh [] has no dimensions; give at least one size");
    ensure!(
        !shape.contains(&0),
        "mesh {shape:?} has a zero dimension; every size must be 1 or more"
    );
    let count = checked_product(shape).ok_or_else(|| {
        error!(Invalid, "the size of mesh {shape:?} overflows; a mesh holds at most {MAX} ranks")
    })?;
    ensure!(count <= MAX, "mesh {shape:?} needs {count} ranks, but a mesh holds at most {MAX}");
    Ok(count)
}

pub(super) fn checked_product(sizes: &[usize]) -> Option<usize> {
    sizes.iter().try_fold(1_usize, |product, &size| product.checked_mul(size))
}
