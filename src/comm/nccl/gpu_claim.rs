//! Checking that each rank has a GPU to itself. A rank that sees only one GPU cannot tell that
//! alone.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::api::Api;
use crate::device::cuda::cublas::Cublas;
use crate::device::cuda::driver::{Driver, GpuProperties, sharing};
use crate::device::cuda::nvrtc::Nvrtc;
use crate::error::{Result, error};

/// A rank's claim on a GPU.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::comm) struct GpuClaim {
    uuid: [u8; 16],
    shared: bool,
}

impl GpuClaim {
    pub fn at(properties: &GpuProperties) -> Self {
        Self { uuid: properties.uuid, shared: sharing() }
    }

    /// The claim that a rank would make. It is an error if the rank has no GPU, or lacks one of
    /// NVIDIA's libraries.
    pub fn find(local_rank: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let properties = driver.properties(driver.ordinal(local_rank)?)?;
        Api::get().and(Nvrtc::get()).and(Cublas::get()).map(|_| Self::at(&properties))
    }

    pub fn check(claims: impl IntoIterator<Item = (usize, Self)>) -> Result<()> {
        let mut holders = HashMap::new();
        for (rank, claim) in claims.into_iter().filter(|(_, claim)| !claim.shared) {
            if let Some(first) = holders.insert(claim.uuid, rank) {
                return Err(error!(
                    Unavailable,
                    "this host has more ranks than GPUs: rank {first} and rank {rank} have the same one; start \
                     fewer ranks, or check values with `devicemesh run --share-gpu`"
                ));
            }
        }
        Ok(())
    }
}
