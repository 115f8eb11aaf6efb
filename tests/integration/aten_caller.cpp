// ferrostat/pytorch.hpp with at::Tensor, undefined tensors and std::optional.

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <cstdio>
#include <ferrostat/pytorch.hpp>

namespace fs = ferrostat::pytorch;

static void print(const char* label, const at::Tensor& tensor) {
  printf("%s:", label);
  for (int64_t i = 0; i < tensor.numel(); i++) printf(" %g", tensor.data_ptr<float>()[i]);
  printf("\n");
}

int main() {
  const at::Tensor input = at::arange(6, at::kFloat).view({2, 3}), absent;
  const std::optional<at::Tensor> none, weight = input.new_full({3}, 2);

  auto kthvalue = fs::describe<ferrostat_kthvalue_desc>(input);
  kthvalue.axes = 2;
  kthvalue.k = 2;
  const at::Tensor values = input.new_empty({2});
  fs::run(ferrostat_kthvalue, kthvalue, input, values, absent);
  print("second smallest", values);

  auto norm = fs::describe<ferrostat_batchnorm_desc>(input);
  norm.axis = -1;
  fs::set_parameters(norm, input, weight, absent);
  fs::set_running(norm, input, none, none);
  const at::Tensor output = input.new_empty({2, 3});
  norm.output_strides = fs::strides_like(input, output);
  fs::run(ferrostat_batchnorm_forward, norm, input, output, none);
  print("normalised", output);
}
