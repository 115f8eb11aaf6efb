//! The kernels' parameter structs. The build hands each file to the kernels as `params/<file>.h`.
