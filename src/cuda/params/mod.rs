//! The kernels' parameter structs. The build hands each file to the kernels as `params/<file>.h`.

pub mod batchnorm;
pub mod common;
pub mod filter;
pub mod segment;
pub mod select;
pub mod sort;
pub mod team;
pub mod topk;
pub mod weighted;
