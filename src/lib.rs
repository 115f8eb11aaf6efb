//! Batchnorm, top-k and median behind a C ABI.
//!
//! A call flows one way: `abi` checks a descriptor and turns it into a `problem`, which `cuda` or `cpu` runs.
//! `torch` is a caller of `abi`, from inside PyTorch's dispatcher.

#[macro_use]
mod error;

mod abi;
mod cpu;
mod cuda;
mod network;
mod problem;
mod torch;
