//! Choosing between the CPU and GPUs.

use crate::device::DeviceKind;
use crate::error::Result;
use crate::world::World;

impl World {
    /// CUDA if every rank has a GPU and NVIDIA's libraries, and otherwise the CPU. All ranks call it,
    /// and get the same answer. `devicemesh doctor` says what is missing.
    pub fn best_device(&self) -> Result<DeviceKind> {
        #[cfg(feature = "cuda")]
        {
            use super::nccl::GpuClaim;
            let warn = |cause: &crate::Error| {
                if crate::device::gpu_count().is_ok() {
                    tracing::warn!(%cause, "choosing the CPU, although this host has GPUs");
                }
            };
            // The replicas of one host must all choose alike.
            let neighbours = (0..self.local_size()).filter(|_| self.local_size() > self.size());
            let neighbours = neighbours.map(|rank| Ok((rank, GpuClaim::find(rank)?)));
            let mine = (neighbours.collect::<Result<Vec<_>>>().and_then(GpuClaim::check))
                .and_then(|()| GpuClaim::find(self.local_rank()));
            let mine = mine.inspect_err(warn).ok();
            let all_have_one = |claims: Vec<Option<GpuClaim>>| {
                let claims: Option<Vec<_>> = claims.into_iter().collect();
                claims.is_some_and(|claims| GpuClaim::check((0..).zip(claims)).is_ok())
            };
            let everyone = Vec::from_iter(0..self.size());
            if self.decide(&everyone, "choose a device", &mine, all_have_one)? {
                return Ok(DeviceKind::Cuda);
            }
        }
        Ok(DeviceKind::Cpu)
    }
}
