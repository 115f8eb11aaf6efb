//! Batchnorm, top-k and median behind a C ABI.
//!
//! A call flows one way: `abi` checks a descriptor and turns it into a `problem`, which `cuda` or `cpu` runs.

#[macro_use]
mod error;

mod abi;
mod cpu;
mod cuda;
mod problem;
