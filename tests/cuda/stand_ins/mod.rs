//! What only the stand-ins can show: the calls that are made, and machines that are broken.

mod binding;
mod calls;
mod device;
mod doctor;
mod faults;
mod launches;
mod machines;
mod memory;
mod mock;
mod search;
mod shm;
