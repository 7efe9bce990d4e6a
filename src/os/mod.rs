//! This process as the operating system sees it: its limits, its environment, its forks and its exit.

pub mod cgroup;
pub mod limits;
pub mod process;
