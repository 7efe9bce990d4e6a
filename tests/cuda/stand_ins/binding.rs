//! `--numa-binding` asks the driver where each rank's GPU is. No host has the stand-ins' PCI addresses.

use crate::common::command::run;
use crate::cuda::devicemesh;

gpu_tests! {
    fn a_rank_s_numa_node_is_that_of_the_gpu_which_it_will_use() {
        run(devicemesh("run --numa-binding node true").env("CUDA_VISIBLE_DEVICES", "3,1"))
            .assert_error("/sys/bus/pci/devices/000d:a3:01.0/numa_node");
    }
}
