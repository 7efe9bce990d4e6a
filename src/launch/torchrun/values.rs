//! Reading the values of torchrun's flags. An error completes "invalid value ...: ".

use std::net::Ipv6Addr;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use crate::device::gpu_count;
use crate::launch::{Binding, signals};

type Parsed<T> = Result<T, String>;

pub(super) fn text(text: &str) -> Parsed<String> {
    Ok(text.into())
}

pub(super) fn count(text: &str) -> Parsed<usize> {
    text.trim().parse().map_err(|_| "expected a whole number".into())
}

pub(super) fn counts(text: &str) -> Parsed<Vec<usize>> {
    text.split(',').map(count).collect()
}

pub(super) fn port(text: &str) -> Parsed<u16> {
    text.trim().parse().map_err(|_| format!("{text:?} is no port from 0 to 65535"))
}

pub(super) fn seconds(text: &str) -> Parsed<Duration> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => Err(format!("{text:?} is no number of seconds")),
    }
}

pub(super) fn yes_or_no(text: &str) -> Parsed<bool> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" => Ok(true),
        "0" | "false" | "f" | "no" | "n" => Ok(false),
        _ => Err(format!("{text:?} is neither 1 nor 0")),
    }
}

pub(super) fn signals(text: &str) -> Parsed<Vec<Signal>> {
    text.split(',').map(signals::by_name).collect()
}

pub(super) fn numa_binding(text: &str) -> Parsed<Binding> {
    match text {
        "node" => Ok(Binding::GpuNode),
        "socket" => Ok(Binding::GpuSocket),
        "exclusive" => Ok(Binding::GpuExclusive),
        "core-complex" => Ok(Binding::GpuCoreComplex),
        _ => Err("expected node, socket, exclusive or core-complex".into()),
    }
}

pub(super) fn rank_count(text: &str) -> Parsed<usize> {
    match text {
        "cpu" => Ok(thread::available_parallelism().map_or(1, usize::from)),
        "gpu" => gpu_count().map_err(|cause| format!("{cause}; give a number, or cpu")),
        "auto" => rank_count("gpu").or_else(|_| rank_count("cpu")),
        _ => count(text).map_err(|_| "expected a number of ranks, auto, cpu or gpu".into()),
    }
}

/// The fewest hosts, and the most.
pub(super) fn host_counts(text: &str) -> Parsed<[usize; 2]> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (count(min), count(max)) {
        (Ok(min), Ok(max)) if min == max || (1..max).contains(&min) => Ok([min, max]),
        _ => Err("expected a number of hosts, or MIN:MAX with MIN from 1 to MAX".into()),
    }
}

/// How hosts get their places.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Backend {
    /// From `--node-rank`.
    Static,
    /// As they arrive.
    C10d,
}

pub(super) fn backend(text: &str) -> Parsed<Backend> {
    match text {
        "static" => Ok(Backend::Static),
        "c10d" => Ok(Backend::C10d),
        _ => Err("hosts meet at node 0 and at no other server, so give static or c10d".into()),
    }
}

/// The keys of `--rdzv-conf` that have an effect.
#[derive(Default)]
pub(super) struct RendezvousConfig {
    pub join_timeout: Option<Duration>,
    pub is_host: Option<bool>,
}

pub(super) fn rendezvous_config(text: &str) -> Parsed<RendezvousConfig> {
    let mut config = RendezvousConfig::default();
    for pair in text.split(',') {
        let (key, value) = pair.split_once('=').ok_or("expected KEY=VALUE,KEY=VALUE")?;
        match key.trim() {
            "timeout" | "join_timeout" => config.join_timeout = Some(seconds(value)?),
            "is_host" => config.is_host = Some(yes_or_no(value)?),
            "store_type" if !value.trim().eq_ignore_ascii_case("tcp") => {
                return Err("hosts meet over TCP alone, so store_type must be tcp".into());
            }
            // torchrun, too, passes over the keys that its backend does not know.
            _ => {}
        }
    }
    Ok(config)
}

/// A name or an address. An IPv6 address may be in brackets.
pub(super) fn host(text: &str) -> Parsed<String> {
    match text.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(text) {
        "" => Err("expected a host, as in localhost:29400".into()),
        host => Ok(host.into()),
    }
}

pub(super) fn endpoint(text: &str) -> Parsed<(String, Option<u16>)> {
    // The colons of an IPv6 address introduce no port.
    let portless = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
    match text.rsplit_once(':') {
        Some((name, number)) if !portless => Ok((host(name)?, Some(port(number)?))),
        _ => Ok((host(text)?, None)),
    }
}

#[test]
fn an_endpoint_is_a_host_with_or_without_a_port() {
    for (text, host, port) in [
        ("localhost", "localhost", None),
        ("localhost:29400", "localhost", Some(29400)),
        ("::1", "::1", None),
        ("[::1]", "::1", None),
        ("[::1]:29400", "::1", Some(29400)),
    ] {
        assert_eq!(endpoint(text), Ok((host.into(), port)));
    }
    for text in ["", ":29400", "localhost:", "localhost:65536"] {
        assert!(endpoint(text).is_err(), "{text}");
    }
}
