//! What is particular to DDP.

mod hooks;
mod misuse;
mod overlap;
mod plan;
mod uneven;
