// Calls ferrostat from a C++ PyTorch extension. SPDX-License-Identifier: MIT OR Apache-2.0
//
//   auto desc = ferrostat::pytorch::describe<ferrostat_topk_desc>(input);
//   desc.axis = -1;
//   desc.k = k;
//   ferrostat::pytorch::run(ferrostat_topk, desc, input, values, indices);
//
// A `Tensor` is a torch::stable::Tensor or an at::Tensor. The header itself uses only the stable ABI of
// PyTorch 2.10, and no CUDA header or library, so one build serves CPU and CUDA tensors. It needs C++17.

#ifndef FERROSTAT_PYTORCH_HPP
#define FERROSTAT_PYTORCH_HPP

#include <dlfcn.h>
#include <ferrostat.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>

namespace ferrostat::pytorch {

// Throws unless the status is FERROSTAT_OK. Python sees a RuntimeError with the library's message.
inline void check(ferrostat_status status) {
  if (status != FERROSTAT_OK) throw std::runtime_error(std::string("ferrostat: ") + ferrostat_last_error());
}

namespace detail {

inline void require(bool condition, const char* subject, const char* complaint) {
  if (!condition) throw std::runtime_error(std::string("ferrostat: ") + subject + " " + complaint);
}

// A CUDA device's ordinal, or -1 for the CPU.
template <class Tensor>
int32_t device(const Tensor& tensor) {
  require(tensor.is_cuda() || tensor.is_cpu(), "a tensor", "is neither on the CPU nor on a CUDA device");
  return tensor.is_cuda() ? static_cast<int32_t>(tensor.get_device()) : -1;
}

inline std::string device_name(int32_t device) {
  return device < 0 ? "cpu" : "cuda:" + std::to_string(device);
}

// Converts to whichever pointer a parameter is.
struct Address {
  void* value;
  template <class T>
  operator T*() const {
    return static_cast<T*>(value);
  }
};

inline Address address(std::nullptr_t, int32_t) { return {nullptr}; }

template <class Tensor>
Address address(const Tensor& tensor, int32_t expected) {
  if (!tensor.defined()) return {nullptr};
  if (device(tensor) != expected) {
    throw std::runtime_error("ferrostat: a tensor is on " + device_name(device(tensor)) +
                             ", but the input is on " + device_name(expected) +
                             "; use one device for a call");
  }
  return {tensor.data_ptr()};
}

template <class Tensor>
Address address(const std::optional<Tensor>& tensor, int32_t expected) {
  return tensor ? address(*tensor, expected) : Address{nullptr};
}

// The function is looked up at run time, because a CPU-only PyTorch lacks it and its library.
inline ferrostat_stream current_stream(int32_t device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<Getter>(dlsym(library, "aoti_torch_get_current_cuda_stream")) : nullptr;
  }();
  require(get != nullptr, "libtorch_cuda.so", "is not loaded, so PyTorch's current stream is unknown");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device, &stream));
  return static_cast<ferrostat_stream>(stream);
}

// Bytes from the caching allocator, which reuses them only for later work on the current stream.
inline torch::stable::Tensor allocate(int64_t bytes, int32_t device) {
  const int64_t stride = 1;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(), aoti_torch_device_type_cuda(),
                               device, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("ferrostat: cannot allocate " + std::to_string(bytes) +
                             " bytes of workspace on " + device_name(device));
  }
  return torch::stable::Tensor(handle);
}

inline auto workspace_function(const ferrostat_topk_desc&) { return ferrostat_topk_workspace; }
inline auto workspace_function(const ferrostat_median_desc&) { return ferrostat_median_workspace; }
inline auto workspace_function(const ferrostat_kthvalue_desc&) { return ferrostat_kthvalue_workspace; }
inline auto workspace_function(const ferrostat_quantile_desc&) { return ferrostat_quantile_workspace; }
inline auto workspace_function(const ferrostat_batchnorm_desc&) { return ferrostat_batchnorm_workspace; }

}  // namespace detail

template <class Tensor>
ferrostat_dtype dtype(const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Half: return FERROSTAT_F16;
    case ScalarType::BFloat16: return FERROSTAT_BF16;
    case ScalarType::Float: return FERROSTAT_F32;
    case ScalarType::Double: return FERROSTAT_F64;
    case ScalarType::Char: return FERROSTAT_I8;
    case ScalarType::Short: return FERROSTAT_I16;
    case ScalarType::Int: return FERROSTAT_I32;
    case ScalarType::Long: return FERROSTAT_I64;
    case ScalarType::Byte: return FERROSTAT_U8;
    case ScalarType::UInt16: return FERROSTAT_U16;
    case ScalarType::UInt32: return FERROSTAT_U32;
    case ScalarType::UInt64: return FERROSTAT_U64;
    default:
      throw std::runtime_error(std::string("ferrostat: the type ") +
                               torch::headeronly::toString(tensor.scalar_type()) +
                               " is not supported; use a real floating-point or integer type");
  }
}

// A descriptor with the input's memory, type, shape and strides, PyTorch's thread count, and zeros for the
// rest. It points into the tensor, so keep that alive.
template <class Desc, class Tensor>
Desc describe(const Tensor& input) {
  Desc desc{};
  desc.struct_size = sizeof desc;
  desc.memory = detail::device(input) < 0 ? FERROSTAT_MEMORY_HOST : FERROSTAT_MEMORY_CUDA;
  desc.dtype = dtype(input);
  desc.threads = static_cast<int32_t>(torch::stable::get_num_threads());
  desc.ndim = static_cast<int32_t>(input.dim());
  desc.shape = input.sizes().data();
  desc.strides = input.strides().data();
  return desc;
}

// For batchnorm's `*_strides` fields: the strides of a tensor that must have the input's shape and type.
template <class Tensor>
const int64_t* strides_like(const Tensor& input, const Tensor& tensor) {
  const auto expected = input.sizes(), found = tensor.sizes();
  detail::require(std::equal(expected.begin(), expected.end(), found.begin(), found.end()), "a tensor",
                  "does not have the input's shape");
  detail::require(dtype(tensor) == dtype(input), "a tensor", "does not have the input's type");
  return tensor.strides().data();
}

namespace detail {

// The data of one value for each channel. `type` is that of its pair, or 0 before the first of the two.
template <class Tensor>
void* per_channel(const ferrostat_batchnorm_desc& desc, const Tensor& input, const char* name,
                  const Tensor& tensor, ferrostat_dtype& type) {
  if (!tensor.defined()) return nullptr;
  require(-desc.ndim <= desc.axis && desc.axis < desc.ndim, "the channels' axis",
          "is not one of the input's");
  require(tensor.numel() == desc.shape[(desc.axis + desc.ndim) % desc.ndim] && tensor.is_contiguous(), name,
          "must be contiguous, with one value for each channel");
  require(type == 0 || type == dtype(tensor), name, "does not have the type of the other of its pair");
  type = dtype(tensor);
  return address(tensor, device(input)).value;
}

template <class Tensor>
void* per_channel(const ferrostat_batchnorm_desc& desc, const Tensor& input, const char* name,
                  const std::optional<Tensor>& tensor, ferrostat_dtype& type) {
  return tensor ? per_channel(desc, input, name, *tensor, type) : nullptr;
}

}  // namespace detail

// Checks the weight and the bias, and puts them into a descriptor whose `axis` is set. Each is a tensor or
// a std::optional of one.
template <class Tensor, class Weight, class Bias>
void set_parameters(ferrostat_batchnorm_desc& desc, const Tensor& input, const Weight& weight,
                    const Bias& bias) {
  desc.parameter_dtype = 0;
  desc.weight = detail::per_channel(desc, input, "weight", weight, desc.parameter_dtype);
  desc.bias = detail::per_channel(desc, input, "bias", bias, desc.parameter_dtype);
}

// The same for the running buffers.
template <class Tensor, class Mean, class Var>
void set_running(ferrostat_batchnorm_desc& desc, const Tensor& input, const Mean& mean, const Var& var) {
  desc.running_dtype = 0;
  desc.running_mean = detail::per_channel(desc, input, "running_mean", mean, desc.running_dtype);
  desc.running_var = detail::per_channel(desc, input, "running_var", var, desc.running_dtype);
}

// Calls one of ferrostat.h's operations on the first tensor's device and PyTorch's current stream, with
// workspace from the caching allocator. The tensors stand for the function's pointers; an optional one may
// be nullptr or a std::optional. They must be on one device, and have the sizes that ferrostat.h gives.
template <class Function, class Desc, class Tensor, class... Tensors>
void run(Function function, const Desc& desc, const Tensor& first, const Tensors&... others) {
  const int32_t device = detail::device(first);
  size_t bytes = 0;
  check(detail::workspace_function(desc)(&desc, &bytes));
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  std::optional<torch::stable::Tensor> workspace;
  ferrostat_stream stream = nullptr;
  if (device >= 0) {
    guard.emplace(device);
    stream = detail::current_stream(device);
    if (bytes != 0) workspace = detail::allocate(static_cast<int64_t>(bytes), device);
  }
  check(function(&desc, detail::address(first, device), detail::address(others, device)...,
                 detail::address(workspace, device), bytes, stream));
}

}  // namespace ferrostat::pytorch

#endif  // FERROSTAT_PYTORCH_HPP
