// Selection on at::Tensors, with its derivatives. SPDX-License-Identifier: MIT OR Apache-2.0
//
// The derivatives are written in ATen's differentiable operations, so they hold at every order.

#ifndef FERROSTAT_DETAIL_SELECTION_HPP
#define FERROSTAT_DETAIL_SELECTION_HPP

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/value_selecting_reduction_backward.h>
#include <torch/csrc/autograd/custom_function.h>

#include <ferrostat/detail/plain.hpp>
#include <string_view>

namespace ferrostat::pytorch::detail {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using ValuesAndIndices = std::tuple<at::Tensor, at::Tensor>;

// Whether there is something for the library to select from. All else is ATen's to answer, or to refuse.
inline bool has_rows(const at::Tensor& input) {
  return input.defined() && is_plain(input) && code_of(input.scalar_type()) != 0 && input.dim() > 0 &&
         input.numel() > 0;
}

// The rows along `dim`, or with none the one row of all values, in few enough dimensions for the library.
struct Rows {
  at::Tensor data;
  int32_t axis = 0;
  uint64_t axes = 0;

  Rows(const at::Tensor& input, std::optional<int64_t> dim) : data(data_of(input)) {
    const bool is_deep = data.dim() > MOST_DIMS;
    if (is_deep && dim) {
      data = data.reshape({c10::multiply_integers(data.sizes().slice(0, *dim)), data.size(*dim), -1});
    } else if (is_deep) {
      data = data.reshape(-1);
    }
    if (!dim) return;
    axis = is_deep ? 1 : static_cast<int32_t>(*dim);
    axes = uint64_t{1} << axis;
  }
};

inline Shape reduced_shape(const at::Tensor& input, std::optional<int64_t> dim, bool keepdim) {
  if (!dim) return Shape(keepdim ? input.dim() : 0, 1);
  Shape shape = input.sizes().vec();
  shape[*dim] = 1;
  if (!keepdim) shape.erase(shape.begin() + *dim);
  return shape;
}

// Results that were computed beforehand. As a struct they do not count among a node's inputs.
struct Selected {
  at::Tensor values, indices;
  int64_t dim = 0;
  bool keepdim = true;
  // Whether a row may have an index more than once. The results then keep their dimension.
  bool repeats = false;

  static Selected allocate(const at::Tensor& input, const Shape& shape, int64_t dim, bool keepdim) {
    return {input.new_empty(shape), empty(input, shape, at::kLong), dim, keepdim};
  }
};

// Sends each value's gradient to its index.
struct SelectByIndex : torch::autograd::Function<SelectByIndex> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Selected& selected) {
    context->save_for_backward({selected.indices});
    context->saved_data["shape"] = input.sizes();
    context->saved_data["dim"] = selected.dim;
    context->saved_data["keepdim"] = selected.keepdim;
    context->saved_data["repeats"] = selected.repeats;
    return selected.values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    auto& data = context->saved_data;
    const at::Tensor gradient = gradients[0], indices = context->get_saved_variables()[0];
    const int64_t dim = data["dim"].toInt();
    const Shape shape = data["shape"].toIntVector();
    if (data["repeats"].toBool())
      return {gradient.new_zeros(shape).scatter_add(dim, indices, gradient), at::Tensor()};
    return {at::value_selecting_reduction_backward(gradient, dim, indices, shape, data["keepdim"].toBool()),
            at::Tensor()};
  }
};

// A node of the C++ API has no forward mode, so it gets the primal, and the tangent is set beside it.
template <class Node, class Tangent>
at::Tensor differentiate(const at::Tensor& input, const Selected& selected, const Tangent& tangent_of) {
  const bool is_dual = has_tangent(input);
  const at::Tensor primal = is_dual ? input._fw_primal(0) : input;
  const at::Tensor values = needs_gradient(input) ? Node::apply(primal, selected) : selected.values;
  if (is_dual) values._set_fw_grad(tangent_of(input._fw_grad(0)), 0, false);
  return values;
}

inline ValuesAndIndices with_derivatives(const at::Tensor& input, const Selected& selected) {
  const auto gather = [&](const at::Tensor& tangent) {
    const int64_t dim = selected.dim;
    return selected.keepdim ? tangent.gather(dim, selected.indices)
                            : tangent.gather(dim, selected.indices.unsqueeze(dim)).squeeze(dim);
  };
  return {differentiate<SelectByIndex>(input, selected, gather), selected.indices};
}

inline ValuesAndIndices best(const at::Tensor& input, int64_t k, int64_t dim, uint32_t flags) {
  Shape shape = input.sizes().vec();
  shape[dim] = k;
  const auto selected = Selected::allocate(input, shape, dim, true);
  compute(input, [&] {
    const Rows rows(input, dim);
    auto desc = describe<ferrostat_topk_desc>(rows.data);
    desc.flags = flags;
    desc.axis = rows.axis;
    desc.k = k;
    run(ferrostat_topk, desc, rows.data, selected.values, selected.indices);
  });
  return with_derivatives(input, selected);
}

inline ValuesAndIndices kth_smallest(const at::Tensor& input, int64_t k, int64_t dim, bool keepdim) {
  const auto selected = Selected::allocate(input, reduced_shape(input, dim, keepdim), dim, keepdim);
  compute(input, [&] {
    const Rows rows(input, dim);
    auto desc = describe<ferrostat_kthvalue_desc>(rows.data);
    desc.axes = rows.axes;
    desc.k = k;
    run(ferrostat_kthvalue, desc, rows.data, selected.values, selected.indices);
  });
  return with_derivatives(input, selected);
}

inline void find_median(const at::Tensor& input, std::optional<int64_t> dim, uint32_t flags,
                        const Selected& selected) {
  compute(input, [&] {
    const Rows rows(input, dim);
    auto desc = describe<ferrostat_median_desc>(rows.data);
    desc.flags = flags;
    desc.axes = rows.axes;
    run(ferrostat_median, desc, rows.data, selected.values, selected.indices);
  });
}

inline ValuesAndIndices median_along(const at::Tensor& input, int64_t dim, bool keepdim, uint32_t flags) {
  const auto selected = Selected::allocate(input, reduced_shape(input, dim, keepdim), dim, keepdim);
  find_median(input, dim, flags, selected);
  return with_derivatives(input, selected);
}

inline at::Tensor places_of(const at::Tensor& value, const at::Tensor& input) {
  return input.eq(value).logical_or(input.isnan().logical_and(value.isnan()));
}

// Shares the gradient evenly among the places that hold the value.
struct SelectByValue : torch::autograd::Function<SelectByValue> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const Selected& selected) {
    context->save_for_backward({input, selected.values});
    return selected.values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    if (saved[0].is_meta()) return {gradients[0].expand_as(saved[0]), at::Tensor()};
    const at::Tensor places = places_of(saved[1], saved[0]);
    const at::Tensor share = at_least_single(gradients[0]).div(places.sum()).to(saved[0].scalar_type());
    return {share.where(places, 0), at::Tensor()};
  }
};

inline at::Tensor median_of_all(const at::Tensor& input, uint32_t flags) {
  const Selected selected{input.new_empty({}), at::Tensor()};
  find_median(input, std::nullopt, flags, selected);
  return differentiate<SelectByValue>(input, selected, [&](const at::Tensor& tangent) {
    const at::Tensor places = places_of(selected.values, input);
    return at_least_single(tangent).where(places, 0).sum().div(places.sum()).to(tangent.scalar_type());
  });
}

// ATen gives the type's minimum, a value that is not there.
inline void refuse_no_integers(const at::Tensor& input, const char* name) {
  TORCH_CHECK(!c10::isIntegralType(input.scalar_type(), false) || input.sym_numel() != 0, name,
              "(): the input is empty, and its type ", input.scalar_type(), " has no NaN to say so");
}

// Refuses what ATen's `_out` forms refuse.
inline void check_out(const at::Tensor& out, const at::Tensor& result) {
  TORCH_CHECK(out.scalar_type() == result.scalar_type() && out.device() == result.device(),
              "Expected out tensor to have dtype ", result.scalar_type(), " and device ", result.device(),
              ", but got ", out.scalar_type(), " and ", out.device());
  TORCH_CHECK(!needs_gradient(out) && !needs_gradient(result),
              "functions with out=... arguments don't support automatic differentiation, but one of the "
              "arguments requires grad");
  TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(out) && !has_tangent(result),
                              "functions with out=... arguments don't support forward AD");
}

inline at::Tensor& write_out(at::Tensor& out, const at::Tensor& result) {
  check_out(out, result);
  if (out.sym_sizes() != result.sym_sizes()) out.resize__symint(result.sym_sizes());
  return out.copy_(result);
}

inline std::tuple<at::Tensor&, at::Tensor&> write_out(at::Tensor& values, at::Tensor& indices,
                                                      const ValuesAndIndices& results) {
  check_out(indices, std::get<1>(results));
  return {write_out(values, std::get<0>(results)), write_out(indices, std::get<1>(results))};
}

struct Quantiles {
  // Up to this length, a float32 q gives a float32 position, as in ATen.
  static constexpr int64_t SINGLE_PRECISION_ROW = int64_t{1} << 24;
  static constexpr int64_t MOST_Q = int64_t{1} << 24;

  at::Tensor input;
  std::optional<int64_t> dim;
  bool keepdim;
  std::string_view method;
  bool skip_nan;

  // ATen runs quantiles in float32 under the CPU's autocast.
  static at::Tensor autocast(const at::Tensor& tensor) {
    const bool is_narrow =
        tensor.is_cpu() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
    return is_narrow && is_autocast(at::kCPU) ? tensor.to(at::kFloat) : tensor;
  }

  at::Tensor of(const at::Tensor& given) const {
    const at::Tensor q = autocast(given);
    const bool fits = is_plain(q) && q.dim() <= 1 && q.numel() > 0 && q.numel() <= MOST_Q &&
                      q.scalar_type() == input.scalar_type() && q.device() == input.device();
    return fits && is_served() ? select(q) : by_aten(q);
  }

  at::Tensor of(double q) const {
    if (!(0 <= q && q <= 1) || !is_served()) return by_aten(q);
    return select(at::scalar_tensor(q, at::TensorOptions(at::kCPU).dtype(position_type())));
  }

 private:
  // -1 for an unknown method. The order is that of FERROSTAT_INTERPOLATION_*.
  ferrostat_interpolation interpolation() const {
    constexpr std::string_view NAMES[] = {"linear", "lower", "higher", "nearest", "midpoint"};
    const auto found = std::find(std::begin(NAMES), std::end(NAMES), method);
    return found == std::end(NAMES) ? -1 : static_cast<ferrostat_interpolation>(found - NAMES);
  }

  bool is_served() const {
    const ScalarType type = input.scalar_type();
    return has_rows(input) && (type == at::kFloat || type == at::kDouble) && interpolation() >= 0;
  }

  int64_t length() const { return dim ? input.size(*dim) : input.numel(); }

  ScalarType position_type() const {
    return length() <= SINGLE_PRECISION_ROW ? input.scalar_type() : at::kDouble;
  }

  // Contiguous like the library's, so that a fake tensor has the real one's strides.
  template <class Q>
  at::Tensor by_aten(const Q& q) const {
    const auto values =
        skip_nan ? input.nanquantile(q, dim, keepdim, method) : input.quantile(q, dim, keepdim, method);
    return values.contiguous();
  }

  at::Tensor select(const at::Tensor& q) const {
    const auto axis = dim ? std::optional(c10::maybe_wrap_dim(*dim, input.dim())) : std::nullopt;
    Shape shape = reduced_shape(input, axis, keepdim);
    if (q.dim() == 1) shape.insert(shape.begin(), q.numel());
    const at::Tensor values = input.new_empty(shape);
    const bool follows_q = needs_gradient(q) || has_tangent(q);
    at::Tensor neighbours, weights;
    if (follows_q || needs_gradient(input) || has_tangent(input)) {
      shape.insert(shape.begin(), 2);
      weights = empty(input, shape, at::kDouble);
      neighbours = empty(input, shape, at::kLong);
    }
    compute(input, [&] {
      const Rows rows(input, axis);
      auto desc = describe<ferrostat_quantile_desc>(rows.data);
      desc.flags = skip_nan ? FERROSTAT_SKIP_NAN : 0;
      desc.axes = rows.axes;
      desc.q_count = static_cast<int32_t>(q.numel());
      desc.q_dtype = pytorch::dtype(q);
      desc.q_memory = q.is_cuda() ? FERROSTAT_MEMORY_CUDA : FERROSTAT_MEMORY_HOST;
      desc.interpolation = interpolation();
      if (neighbours.defined()) {
        desc.neighbours = neighbours.data_ptr<int64_t>();
        desc.weights = weights.data_ptr<double>();
      }
      run(ferrostat_quantile, desc, rows.data, data_of(q).contiguous(), values);
    });
    if (!neighbours.defined()) return values;
    // The derivatives are those of interpolating between the neighbours, and the values stay the library's.
    const at::Tensor ends = elements(neighbours, axis);
    const bool is_linear = interpolation() == FERROSTAT_INTERPOLATION_LINEAR;
    const at::Tensor weight =
        follows_q && is_linear ? weights[1].add(movement(q, axis, values.dim())) : weights[1];
    const bool lies_between = is_linear || interpolation() == FERROSTAT_INTERPOLATION_MIDPOINT;
    const at::Tensor rough = lies_between ? ends[0].lerp(ends[1], weight.to(input.scalar_type())) : ends[0];
    const at::Tensor tracked = rough.clone(at::MemoryFormat::Contiguous);
    tracked.detach().copy_(values);
    return tracked;
  }

  // The elements that the neighbours' indices name, in their shape.
  at::Tensor elements(const at::Tensor& neighbours, std::optional<int64_t> axis) const {
    const at::Tensor rows = axis ? input : input.reshape(-1);
    const int64_t along = axis.value_or(0);
    Shape listed = reduced_shape(rows, along, false);
    listed.insert(listed.begin(), -1);
    const at::Tensor indices = neighbours.reshape(listed).movedim(0, along);
    const Selected selected{rows.detach().gather(along, indices), indices, along, true, true};
    return std::get<0>(with_derivatives(rows, selected)).movedim(along, 0).reshape(neighbours.sizes());
  }

  // Zeros with the derivative of the positions, which are q times the last rank. A result that is NaN stays
  // put.
  at::Tensor movement(const at::Tensor& q, std::optional<int64_t> axis, int64_t result_dims) const {
    const at::Tensor is_nan = input.isnan();
    const at::Tensor nans = axis ? is_nan.sum(*axis, keepdim) : is_nan.sum();
    const at::Tensor last =
        skip_nan ? nans.neg().add(length() - 1).clamp_min(0) : nans.eq(0).mul(length() - 1);
    Shape leading = q.sizes().vec();
    leading.resize(result_dims, 1);
    // Where no weight moves, a product with 0 would still pass a neighbour's NaN on to q.
    return q.sub(q.detach()).to(at::kDouble).reshape(leading).mul(last).where(last.gt(0), 0);
  }
};

}  // namespace ferrostat::pytorch::detail

#endif  // FERROSTAT_DETAIL_SELECTION_HPP
