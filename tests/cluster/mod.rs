//! Jobs on several hosts.

mod faults;
mod hosts;
mod joining;
mod launchers;
mod listening;
mod networks;
mod stalls;
mod traffic;
mod training;

const BINARY: &str = env!("CARGO_BIN_EXE_devicemesh");
