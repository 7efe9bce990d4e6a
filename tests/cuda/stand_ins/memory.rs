//! Giving back the memory that is kept for reuse.

use devicemesh::nn::Matrix;
use devicemesh::{Buffer, DType, DeviceMesh};

use crate::common::job_with;

gpu_tests! {
    fn idle_memory_leaves_the_driver_s_pool_when_it_is_released() {
        for pools in ["STAND_IN_MEMORY_POOLS=1", "STAND_IN_MEMORY_POOLS=0"] {
            let report = job_with(&[pools], 1, |_| {
                let mesh = DeviceMesh::new("cuda", [1], ["shard"])?;
                let context = mesh.device().cuda_stream()?.context();
                let free = context.mem_get_info()?.0;
                drop(Matrix::zeros(mesh.device(), [512, 512])?);
                assert_eq!(context.mem_get_info()?.0, free - (1 << 20));
                mesh.device().release_idle_memory()?;
                assert_eq!(context.mem_get_info()?.0, free);
                Ok(())
            });
            report.result.unwrap();
        }
    }

    fn idle_memory_makes_way_for_an_allocation_that_would_fail() {
        let report = job_with(&["STAND_IN_MEMORY=1100000"], 1, |_| {
            let mesh = DeviceMesh::new("cuda", [1], ["shard"])?;
            drop(Matrix::zeros(mesh.device(), [512, 512])?);
            drop(Matrix::zeros(mesh.device(), [128, 512])?);
            Buffer::zeros(mesh.device(), DType::U8, 1 << 20)?;
            Ok(())
        });
        report.result.unwrap();
    }
}
