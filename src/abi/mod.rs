//! The C ABI. Doc comments on `pub` items here become `include/ferrostat.h`.

// The names are C's, and the header's opening states the safety contract of every function.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

pub(crate) mod library;
pub(crate) mod status;
pub(crate) mod types;
mod weights;

pub(crate) mod topk;

pub(crate) mod select;

pub(crate) mod batchnorm;

pub(crate) mod filter;

pub(crate) mod segment;

mod describe;

mod torch;

#[cfg(test)]
pub(crate) mod arbitrary;
mod call;
mod descriptor;
#[cfg(test)]
mod tests;
