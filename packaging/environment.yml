# The tools that build the release wheels, for `make release`.
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The last CUDA 12: it knows sm_120, and its machine code loads on every driver from 525.
  - cuda-nvcc-impl=12.9
  - rust=1.94
  - rust-std-aarch64-unknown-linux-gnu=1.94
  - gxx_impl_linux-64=14
  - gcc_impl_linux-aarch64=14
  # The library is linked against these, and so loads on every later glibc.
  - sysroot_linux-64=2.28
  - sysroot_linux-aarch64=2.28
