//! The room in `/dev/shm`, where NCCL keeps the queue of each connection that goes over its network
//! transport. `NCCL_SHM_DISABLE` does not change that, and a container has 64 MiB there by default.

use std::fmt;

use crate::error::{Error, Result, error};

/// What NCCL 2.28 allocates on the first call of a communicator that uses that transport, for each
/// of its ranks.
const BYTES_PER_RANK: u64 = 34_210_184;

const REMEDY: &str =
    "enlarge it, as with `docker run --shm-size 8g` or `mount -o remount,size=8G /dev/shm`";

/// The bytes that are free in `/dev/shm`.
#[derive(Clone, Copy)]
pub(crate) struct FreeShm(u64);

impl FreeShm {
    pub fn measure() -> Result<Self> {
        let space = rustix::fs::statvfs("/dev/shm")
            .map_err(|cause| Error::system("examine /dev/shm, which NCCL needs", cause))?;
        // A tmpfs with no limit reports no blocks.
        Ok(Self(match space.f_blocks {
            0 => u64::MAX,
            _ => space.f_bavail.saturating_mul(space.f_frsize),
        }))
    }

    /// Fails unless there is room for one group of so many `ranks`.
    pub fn require(self, ranks: usize) -> Result<Self> {
        let needed = ranks as u64 * BYTES_PER_RANK;
        if self.0 >= needed {
            return Ok(self);
        }
        let needed = needed.div_ceil(1 << 20);
        Err(error!(
            Unavailable,
            "/dev/shm has {self}, so {needed} MiB for one group of {ranks}; {REMEDY}"
        ))
    }

    /// What to tell a user whose job has filled `/dev/shm`.
    #[cfg(feature = "cuda")]
    pub fn advice(self) -> String {
        format!("/dev/shm has {self}; {REMEDY}")
    }
}

impl fmt::Display for FreeShm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            u64::MAX => f.write_str("no limit")?,
            bytes => write!(f, "{} MiB free", bytes >> 20)?,
        }
        let each = BYTES_PER_RANK.div_ceil(1 << 20);
        write!(
            f,
            ", and NCCL takes {each} MiB for each rank of each group that spans hosts or shares a GPU"
        )
    }
}
