//! Jobs on several hosts.

mod faults;
pub mod hosts;
mod joining;
mod kubernetes;
mod launchers;
mod listening;
mod networks;
mod stalls;
mod traffic;
mod training;

const BINARY: &str = env!("CARGO_BIN_EXE_devicemesh");
