//! `devicemesh doctor`: what a rank would find here, or how a job is doing. This is not part of the library's API.

use std::env;
use std::time::Duration;

use crate::error::{Error, Result, error};
use crate::world::debug_socket;

/// One line of the report.
struct Finding {
    subject: String,
    found: Result<String>,
    /// Whether an error in `found` makes the whole report an error.
    needed: bool,
}

/// The report, and an error if something is wrong. Having no GPU is not wrong.
pub fn examine() -> (String, Result<()>) {
    let mut findings = gpu_findings();
    findings.push(Finding {
        subject: "launcher".into(),
        found: crate::world::describe_launcher(),
        needed: true,
    });
    let line = |Finding { subject, found, .. }: &Finding| {
        format!("{subject:9} {}\n", found.clone().unwrap_or_else(|cause| cause.to_string()))
    };
    let faults = findings.iter().filter(|finding| finding.needed && finding.found.is_err());
    let verdict = match &Vec::from_iter(faults.map(|finding| finding.subject.as_str()))[..] {
        [] => Ok(()),
        subjects => Err(error!(Unavailable, "see the report on: {}", subjects.join(", "))),
    };
    (findings.iter().map(line).collect(), verdict)
}

/// Whether a launcher started this process.
pub fn is_rank() -> bool {
    crate::world::launched()
}

/// `DEVICEMESH_TIMEOUT`, or `otherwise` if that is not set.
pub fn timeout_or(otherwise: Duration) -> Result<Duration> {
    env::var_os("DEVICEMESH_TIMEOUT").map_or(Ok(otherwise), |_| crate::world::timeout())
}

/// Where the ranks of this host's jobs are, or those of the job that has the process `pid`.
pub fn examine_jobs(pid: Option<u32>) -> (String, Result<()>) {
    let mut jobs = match debug_socket::running_jobs() {
        Ok(jobs) => jobs,
        Err(cause) => return (String::new(), Err(Error::system("list the running jobs", cause))),
    };
    jobs.retain(|ranks| pid.is_none_or(|pid| ranks.iter().any(|rank| rank.0 == pid)));
    let report = |ranks: &Vec<(u32, String)>| {
        let pids = Vec::from_iter(ranks.iter().map(|(pid, _)| pid.to_string())).join(" ");
        // Any rank can report on the whole job, but some ranks may be stopped, so each is tried in
        // turn.
        let answer = ranks.iter().find_map(|(_, name)| debug_socket::call(name).ok());
        let answer = answer.unwrap_or("none of them answers; ask on another host".into());
        format!("the job of the processes {pids}:\n  {answer}\n")
    };
    let whose =
        pid.map_or("no job of this user".into(), |pid| format!("no rank with the pid {pid}"));
    let none = error!(Unavailable, "{whose} is running on this host");
    (jobs.iter().map(report).collect(), if jobs.is_empty() { Err(none) } else { Ok(()) })
}

#[cfg(not(feature = "cuda"))]
fn gpu_findings() -> Vec<Finding> {
    vec![Finding {
        subject: "GPUs".into(),
        found: crate::device::gpu_count().map(|n| n.to_string()),
        needed: false,
    }]
}

#[cfg(feature = "cuda")]
fn gpu_findings() -> Vec<Finding> {
    use crate::comm::FreeShm;
    use crate::comm::nccl::api::Api;
    use crate::device::cuda::cublas::Cublas;
    use crate::device::cuda::driver::Driver;
    use crate::device::cuda::nvrtc::Nvrtc;
    use crate::device::cuda::program::KERNELS;

    let finding = |subject: &str, found, needed| Finding { subject: subject.into(), found, needed };
    let at = |version: &[i32], path: &std::path::Path| {
        format!("{} at {path:?}", Vec::from_iter(version.iter().map(i32::to_string)).join("."))
    };
    let driver =
        Driver::get().map(|driver| format!("for CUDA {}", at(&driver.version, &driver.path)));
    let mut findings = vec![finding("driver", driver, Driver::is_installed())];

    let gpus = Vec::from_iter(
        Driver::get().iter().flat_map(|driver| (0..driver.gpus).map(|gpu| driver.properties(gpu))),
    );
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let found = gpu
            .as_ref()
            .map(|gpu| format!("{}, {} MiB, sm_{}", gpu.name, gpu.bytes >> 20, gpu.architecture));
        findings.push(finding(&format!("GPU {ordinal}"), found.map_err(Clone::clone), true));
    }
    let needed = !gpus.is_empty();
    if !needed {
        findings.push(finding(
            "GPUs",
            Ok("none; \"cpu\" works, and needs none of NVIDIA's libraries".into()),
            false,
        ));
    }

    let nvrtc = Nvrtc::get().and_then(|nvrtc| {
        // An NVRTC that is too old for the GPU loads well, and fails only when it compiles.
        gpus.iter()
            .flatten()
            .take(1)
            .try_for_each(|gpu| KERNELS.compile(gpu.architecture).map(drop))?;
        Ok(at(&nvrtc.version, &nvrtc.path))
    });
    let shm = FreeShm::measure().and_then(|free| free.require(2));
    findings.extend([
        finding(
            "NCCL",
            Api::get().map(|nccl| format!("{} at {:?}", nccl.version, nccl.path)),
            needed,
        ),
        finding("NVRTC", nvrtc, needed),
        finding("cuBLAS", Cublas::get().map(|cublas| at(&cublas.version, &cublas.path)), needed),
        finding("/dev/shm", shm.map(|free| free.to_string()), needed),
    ]);
    findings
}
