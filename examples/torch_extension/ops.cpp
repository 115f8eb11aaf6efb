// Registers top-k, median and batchnorm as torch.ops.my_ops.*, for CPU and CUDA tensors.

#include <torch/csrc/stable/library.h>

#include <ferrostat/pytorch.hpp>
#include <tuple>
#include <vector>

namespace fs = ferrostat::pytorch;
using torch::headeronly::ScalarType;
using torch::stable::empty_like;
using torch::stable::new_empty;
using torch::stable::Tensor;

// The k largest along the last axis.
std::tuple<Tensor, Tensor> topk(Tensor input, int64_t k) {
  STD_TORCH_CHECK(input.dim() > 0, "topk needs an axis");
  auto desc = fs::describe<ferrostat_topk_desc>(input);
  desc.axis = -1;
  desc.k = k;
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = k;
  Tensor values = new_empty(input, shape), indices = new_empty(input, shape, ScalarType::Long);
  fs::run(ferrostat_topk, desc, input, values, indices);
  return {values, indices};
}

// The median of all values.
Tensor median(Tensor input) {
  Tensor value = new_empty(input, {});
  fs::run(ferrostat_median, fs::describe<ferrostat_median_desc>(input), input, value, nullptr);
  return value;
}

// A training step's forward half: the output, and the statistics that the backward half needs.
std::tuple<Tensor, Tensor> batch_norm(Tensor input, Tensor weight, Tensor bias, Tensor running_mean,
                                      Tensor running_var, double momentum, double eps) {
  auto desc = fs::describe<ferrostat_batchnorm_desc>(input);
  desc.axis = 1;
  desc.momentum = momentum;
  desc.eps = eps;
  fs::set_parameters(desc, input, weight, bias);
  fs::set_running(desc, input, running_mean, running_var);
  Tensor output = empty_like(input), saved = new_empty(input, {2, weight.numel()}, ScalarType::Double);
  desc.output_strides = fs::strides_like(input, output);
  fs::run(ferrostat_batchnorm_forward, desc, input, output, saved);
  return {output, saved};
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_backward(Tensor grad_output, Tensor input, Tensor weight,
                                                       Tensor bias, Tensor saved) {
  STD_TORCH_CHECK(
      fs::dtype(saved) == FERROSTAT_F64 && saved.numel() == 2 * weight.numel() && saved.is_contiguous(),
      "saved is not what batch_norm returned");
  auto desc = fs::describe<ferrostat_batchnorm_desc>(input);
  desc.axis = 1;
  fs::set_parameters(desc, input, weight, bias);
  Tensor grad_input = empty_like(input), grad_weight = empty_like(weight), grad_bias = empty_like(bias);
  desc.grad_output_strides = fs::strides_like(input, grad_output);
  desc.grad_input_strides = fs::strides_like(input, grad_input);
  fs::run(ferrostat_batchnorm_backward, desc, input, grad_output, saved, grad_input, grad_weight, grad_bias);
  return {grad_input, grad_weight, grad_bias};
}

STABLE_TORCH_LIBRARY(my_ops, m) {
  m.def("topk(Tensor input, int k) -> (Tensor, Tensor)");
  m.def("median(Tensor input) -> Tensor");
  m.def(
      "batch_norm(Tensor input, Tensor weight, Tensor bias, Tensor(a!) running_mean, "
      "Tensor(b!) running_var, float momentum, float eps) -> (Tensor, Tensor)");
  m.def(
      "batch_norm_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor bias, Tensor saved) "
      "-> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(my_ops, CompositeExplicitAutograd, m) {
  m.impl("topk", TORCH_BOX(&topk));
  m.impl("median", TORCH_BOX(&median));
  m.impl("batch_norm", TORCH_BOX(&batch_norm));
  m.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
}
