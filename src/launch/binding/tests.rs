use std::fs;

use super::*;

/// Two sockets of two NUMA nodes, each with two caches of two cores. CPUs N and N + 16 are one core.
fn host() -> tempfile::TempDir {
    let sys = tempfile::tempdir().unwrap();
    let write = |file: String, text: String| {
        let path = sys.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text + "\n").unwrap();
    };
    for number in 0..32 {
        let (cpu, core) = (format!("devices/system/cpu/cpu{number}"), number % 16);
        let (siblings, cache) = (format!("{core},{}", core + 16), core / 2 * 2);
        write(format!("{cpu}/topology/physical_package_id"), (core / 8).to_string());
        write(format!("{cpu}/topology/thread_siblings_list"), siblings.clone());
        write(format!("{cpu}/node{}/cpulist", core / 4), String::new());
        write(format!("{cpu}/cache/index2/shared_cpu_list"), siblings);
        let shared = format!("{cache}-{},{}-{}", cache + 1, cache + 16, cache + 17);
        write(format!("{cpu}/cache/index3/shared_cpu_list"), shared);
    }
    for (gpu, node) in [3, 3, -1].into_iter().enumerate() {
        write(format!("bus/pci/devices/0000:0{gpu}:00.0/numa_node"), node.to_string());
    }
    sys
}

fn assign(binding: Binding, ranks: usize, allowed: &[usize]) -> Result<Vec<Vec<usize>>> {
    let sys = host();
    let cpus = topology::cpus(sys.path(), &Cpus(allowed.into()));
    let gpu_node = |gpu| topology::node_of_device(sys.path(), &format!("0000:0{gpu}:00.0"));
    Ok(binding.assign_among(&cpus, ranks, gpu_node)?.into_iter().map(|cpus| cpus.0).collect())
}

#[test]
fn each_binding_gives_whole_cores() {
    let all = Vec::from_iter(0..32);
    for (binding, cores) in [
        (Binding::Cores, [0..5, 5..10, 10..16]),
        (Binding::Numa, [0..4, 4..8, 8..12]),
        (Binding::GpuNode, [12..16, 12..16, 0..4]),
        (Binding::GpuSocket, [8..16, 8..16, 0..8]),
        (Binding::GpuExclusive, [12..14, 14..16, 0..4]),
        (Binding::GpuCoreComplex, [12..14, 14..16, 0..2]),
    ] {
        let expected = cores.map(|it| Vec::from_iter(it.clone().chain(it.map(|core| core + 16))));
        assert_eq!(assign(binding, 3, &all).unwrap(), expected, "{binding:?}");
    }
}

#[test]
fn only_allowed_cpus_are_given_out() {
    assert_eq!(assign(Binding::Cores, 2, &[1, 9, 17]).unwrap(), [vec![1, 17], vec![9]]);
    for (binding, ranks, allowed, words) in [
        (Binding::Cores, 2, &[1, 17][..], "2 ranks cores of their own: this process may use 1"),
        (Binding::GpuExclusive, 2, &[0, 12], "may use 1 on NUMA node 3"),
        (Binding::GpuNode, 1, &[0], "on NUMA node 3, and this process may use no core there"),
        (Binding::GpuNode, 4, &[0, 12], "0000:03:00.0/numa_node"),
    ] {
        let error = assign(binding, ranks, allowed).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
