// ferrostat for plain C++17. It needs no CUDA header. SPDX-License-Identifier: MIT OR Apache-2.0
//
//   const auto cpu = ferrostat::Context::host();
//   ferrostat::topk(cpu, {scores, {rows, length}}, k, {values, {rows, k}}, {indices, {rows, k}});
//
// ferrostat.h says what each operation computes. Here every view is checked for its type, shape and layout,
// and a failure throws ferrostat::Error. An output that is dense may leave out extents of 1.

#ifndef FERROSTAT_HPP
#define FERROSTAT_HPP

#include <ferrostat.h>

#include <ferrostat/detail/view_checks.hpp>
#include <ferrostat/view.hpp>
#include <functional>
#include <optional>

namespace ferrostat {

// Gives a call its workspace. `release` is called once the work is enqueued, not once it has run, so the
// memory must be reused only in the stream's order: as by cudaFreeAsync, or by one buffer for each stream.
struct Allocator {
  // Any alignment works. It may throw, or return null.
  std::function<void*(size_t bytes)> allocate;
  // Optional. It must not throw.
  std::function<void(void* memory, size_t bytes)> release;
};

// Where a call's views live, and so where it runs.
struct Context {
  ferrostat_memory memory = FERROSTAT_MEMORY_HOST;
  ferrostat_stream stream = nullptr;
  Allocator allocator;
  // The most CPU threads to use, or 0 for one on each core.
  int32_t threads = 0;
  // As FERROSTAT_PORTABLE.
  bool portable = false;

  static Context host(int32_t threads = 0) { return {FERROSTAT_MEMORY_HOST, nullptr, {}, threads}; }

  static Context cuda(ferrostat_stream stream, Allocator allocator) {
    return {FERROSTAT_MEMORY_CUDA, stream, std::move(allocator)};
  }

  // A descriptor for the input, with zeros for the rest. It points into the view.
  template <class Desc>
  Desc describe(const ConstView& input) const {
    if (!input.is_given()) view_checks::refuse("input", "is left out");
    Desc desc{};
    desc.struct_size = sizeof desc;
    desc.flags = portable ? FERROSTAT_PORTABLE : 0;
    desc.memory = memory;
    desc.dtype = input.dtype();
    desc.threads = threads;
    desc.ndim = static_cast<int32_t>(input.shape().size());
    desc.shape = input.shape().data();
    desc.strides = input.strides();
    return desc;
  }

  // Calls any operation of ferrostat.h on raw pointers, with the workspace that `ask` wants.
  template <class Function, class Desc, class... Pointers>
  void run(Function function, ferrostat_status (*ask)(const Desc*, size_t*), const Desc& desc,
           Pointers... pointers) const {
    size_t bytes = 0;
    throw_if_failed(ask(&desc, &bytes));
    void* const workspace = bytes != 0 && allocator.allocate ? allocator.allocate(bytes) : nullptr;
    if (bytes != 0 && workspace == nullptr) {
      throw Error(FERROSTAT_ERROR_OUT_OF_MEMORY,
                  "the allocator gave no workspace of " + std::to_string(bytes) + " bytes");
    }
    const ferrostat_status status = function(&desc, pointers..., workspace, bytes, stream);
    if (workspace != nullptr && allocator.release) allocator.release(workspace, bytes);
    throw_if_failed(status);
  }
};

struct TopKOptions {
  int32_t axis = -1;
  bool largest = true;
  bool sorted = true;
  bool by_magnitude = false;
  // Optional: how many leading values of each row take part, as int32_t or int64_t.
  ConstView lengths{};
};

// `values` and `indices` have the input's shape with k as the axis's extent. One of them may be left out.
// Indices, here and below, are int32_t or int64_t.
inline void topk(const Context& context, const ConstView& input, int64_t k, const View& values,
                 const View& indices, const TopKOptions& options = {}) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_topk_desc>(input);
  desc.k = k;
  desc.axis = options.axis;
  desc.lengths = options.lengths.data();
  if (!options.largest) desc.flags |= FERROSTAT_TOPK_SMALLEST;
  if (!options.sorted) desc.flags |= FERROSTAT_TOPK_UNSORTED;
  if (options.by_magnitude) desc.flags |= FERROSTAT_TOPK_BY_MAGNITUDE;
  const Extents shape = with_extent(input, options.axis, k), rows = with_extent(input, options.axis, 1);
  require_dense("values", values, input.dtype(), shape);
  if (holds_i32("indices", indices, shape)) desc.flags |= FERROSTAT_INDICES_I32;
  if (holds_i32("lengths", options.lengths, rows)) desc.flags |= FERROSTAT_TOPK_LENGTHS_I32;
  context.run(ferrostat_topk, ferrostat_topk_workspace, desc, input.data(), values.data(), indices.data());
}

struct MedianOptions {
  // The axes to reduce, or none for all of them.
  std::vector<int32_t> axes{};
  bool skip_nan = false;
  // The mean of the two middle values, not the lower one. It has no indices, and its type is a quantile's.
  bool mean = false;
};

// `values` and `indices` have the input's shape without the reduced axes.
inline void median(const Context& context, const ConstView& input, const View& values,
                   const View& indices = {}, const MedianOptions& options = {}) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_median_desc>(input);
  desc.axes = axis_mask(input, options.axes);
  if (options.skip_nan) desc.flags |= FERROSTAT_SKIP_NAN;
  const Extents shape = reduced(input, options.axes);
  if (options.mean) {
    desc.flags |= FERROSTAT_MEDIAN_MEAN;
    if (is_widened(input, values, shape)) desc.flags |= FERROSTAT_VALUES_F64;
  } else {
    require_dense("values", values, input.dtype(), shape);
  }
  if (holds_i32("indices", indices, shape)) desc.flags |= FERROSTAT_INDICES_I32;
  context.run(ferrostat_median, ferrostat_median_workspace, desc, input.data(), values.data(),
              indices.data());
}

// The k-th smallest value, counted from 1, with outputs and axes as for the median.
inline void kthvalue(const Context& context, const ConstView& input, int64_t k, const View& values,
                     const View& indices = {}, const std::vector<int32_t>& axes = {}) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_kthvalue_desc>(input);
  desc.k = k;
  desc.axes = axis_mask(input, axes);
  const Extents shape = reduced(input, axes);
  require_dense("values", values, input.dtype(), shape);
  if (holds_i32("indices", indices, shape)) desc.flags |= FERROSTAT_INDICES_I32;
  context.run(ferrostat_kthvalue, ferrostat_kthvalue_workspace, desc, input.data(), values.data(),
              indices.data());
}

struct QuantileOptions {
  // The axes to reduce, or none for all of them.
  std::vector<int32_t> axes{};
  bool skip_nan = false;
  ferrostat_interpolation interpolation = FERROSTAT_INTERPOLATION_LINEAR;
  // Otherwise q is in the context's memory.
  bool q_is_on_host = true;
  // Of any type, in the input's shape. A stride of 0 repeats them. They need the inverted CDF.
  ConstView weights{};
};

// `q` is a vector of float or double. `values` has q's extent, then the input's shape without the reduced
// axes. It holds double, or the input's type if that is a float.
inline void quantile(const Context& context, const ConstView& input, const ConstView& q, const View& values,
                     const QuantileOptions& options = {}) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_quantile_desc>(input);
  desc.q_count = q_count(q);
  desc.q_dtype = q.dtype();
  desc.q_memory = options.q_is_on_host ? FERROSTAT_MEMORY_HOST : context.memory;
  desc.axes = axis_mask(input, options.axes);
  desc.interpolation = options.interpolation;
  desc.input_weights = options.weights.data();
  desc.input_weight_dtype = options.weights.dtype();
  desc.input_weight_strides = strides_of("weights", options.weights, options.weights.dtype(), input.shape());
  if (options.skip_nan) desc.flags |= FERROSTAT_SKIP_NAN;
  Extents shape = reduced(input, options.axes);
  shape.insert(shape.begin(), desc.q_count);
  if (is_widened(input, values, shape)) desc.flags |= FERROSTAT_VALUES_F64;
  context.run(ferrostat_quantile, ferrostat_quantile_workspace, desc, input.data(), q.data(), values.data());
}

// Segment i of the first axis is from offsets[i] up to offsets[i + 1]. They are int32_t or int64_t.
template <class Desc>
Desc describe_segments(const Context& context, const ConstView& input, const ConstView& offsets) {
  using namespace view_checks;
  auto desc = context.describe<Desc>(input);
  if (input.shape().empty()) refuse("input", "is a scalar, but segments need a first axis");
  if (offsets.shape().size() != 1 || offsets.shape()[0] < 1) {
    refuse("offsets", "must be a vector with one more value than there are segments");
  }
  desc.segments = offsets.shape()[0] - 1;
  if (holds_i32("offsets", offsets, offsets.shape())) desc.flags |= FERROSTAT_OFFSETS_I32;
  return desc;
}

struct SegmentTopKOptions {
  bool largest = true;
  bool sorted = true;
  bool by_magnitude = false;
};

// `values` and `indices` have the shape (segments, k, ...). One of them may be left out.
inline void segment_topk(const Context& context, const ConstView& input, const ConstView& offsets, int64_t k,
                         const View& values, const View& indices, const SegmentTopKOptions& options = {}) {
  using namespace view_checks;
  auto desc = describe_segments<ferrostat_segment_topk_desc>(context, input, offsets);
  desc.k = k;
  if (!options.largest) desc.flags |= FERROSTAT_TOPK_SMALLEST;
  if (!options.sorted) desc.flags |= FERROSTAT_TOPK_UNSORTED;
  if (options.by_magnitude) desc.flags |= FERROSTAT_TOPK_BY_MAGNITUDE;
  Extents shape = with_extent(input, 0, k);
  shape.insert(shape.begin(), desc.segments);
  require_dense("values", values, input.dtype(), shape);
  if (holds_i32("indices", indices, shape)) desc.flags |= FERROSTAT_INDICES_I32;
  context.run(ferrostat_segment_topk, ferrostat_segment_topk_workspace, desc, input.data(), offsets.data(),
              values.data(), indices.data());
}

struct SegmentMedianOptions {
  bool skip_nan = false;
  // As in MedianOptions.
  bool mean = false;
  // Optional, in host memory: an empty segment's result, as one element of the values' type.
  ConstView fill{};
};

// `values` and `indices` have the shape (segments, ...).
inline void segment_median(const Context& context, const ConstView& input, const ConstView& offsets,
                           const View& values, const View& indices = {},
                           const SegmentMedianOptions& options = {}) {
  using namespace view_checks;
  auto desc = describe_segments<ferrostat_segment_median_desc>(context, input, offsets);
  if (options.skip_nan) desc.flags |= FERROSTAT_SKIP_NAN;
  if (!values.is_given()) refuse("values", "is left out");
  const Extents shape = with_extent(input, 0, desc.segments);
  if (options.mean) {
    desc.flags |= FERROSTAT_MEDIAN_MEAN;
    if (is_widened(input, values, shape)) desc.flags |= FERROSTAT_VALUES_F64;
  } else {
    require_dense("values", values, input.dtype(), shape);
  }
  if (holds_i32("indices", indices, shape)) desc.flags |= FERROSTAT_INDICES_I32;
  require_dense("fill", options.fill, values.dtype(), {});
  desc.fill = options.fill.data();
  context.run(ferrostat_segment_median, ferrostat_segment_median_workspace, desc, input.data(),
              offsets.data(), values.data(), indices.data());
}

struct SegmentQuantileOptions {
  bool skip_nan = false;
  ferrostat_interpolation interpolation = FERROSTAT_INTERPOLATION_LINEAR;
  // Otherwise q is in the context's memory.
  bool q_is_on_host = true;
  // As in SegmentMedianOptions.
  ConstView fill{};
};

// `values` has q's extent, then the shape (segments, ...). The types are as for `quantile`.
inline void segment_quantile(const Context& context, const ConstView& input, const ConstView& offsets,
                             const ConstView& q, const View& values,
                             const SegmentQuantileOptions& options = {}) {
  using namespace view_checks;
  auto desc = describe_segments<ferrostat_segment_quantile_desc>(context, input, offsets);
  desc.q_count = q_count(q);
  desc.q_dtype = q.dtype();
  desc.q_memory = options.q_is_on_host ? FERROSTAT_MEMORY_HOST : context.memory;
  desc.interpolation = options.interpolation;
  if (options.skip_nan) desc.flags |= FERROSTAT_SKIP_NAN;
  if (!values.is_given()) refuse("values", "is left out");
  Extents shape = with_extent(input, 0, desc.segments);
  shape.insert(shape.begin(), desc.q_count);
  if (is_widened(input, values, shape)) desc.flags |= FERROSTAT_VALUES_F64;
  require_dense("fill", options.fill, values.dtype(), {});
  desc.fill = options.fill.data();
  context.run(ferrostat_segment_quantile, ferrostat_segment_quantile_workspace, desc, input.data(),
              offsets.data(), q.data(), values.data(), nullptr);
}

// Each vector has one entry for each axis, or none.
struct RankFilterOptions {
  Extents origins{};
  std::vector<ferrostat_border> borders{};
  // Optional, in host memory: bytes in the shape of the window, and one element of the input's type.
  ConstView footprint{}, fill{};
  bool skip_nan = false;
};

// The value of this rank in the window around each element. `output` and the optional `indices`, which are
// int64_t, have the input's shape.
inline void rank_filter(const Context& context, const ConstView& input, const Extents& sizes, int64_t rank,
                        const View& output, const View& indices = {}, const RankFilterOptions& options = {}) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_rank_filter_desc>(input);
  desc.sizes = per_axis("sizes", input, sizes);
  desc.rank = rank;
  desc.origins = per_axis("origins", input, options.origins);
  desc.borders = per_axis("borders", input, options.borders);
  require_dense("footprint", options.footprint, FERROSTAT_U8, sizes);
  desc.footprint = static_cast<const uint8_t*>(options.footprint.data());
  require_dense("fill", options.fill, input.dtype(), {});
  desc.fill = options.fill.data();
  if (options.skip_nan) desc.flags |= FERROSTAT_SKIP_NAN;
  require_dense("output", output, input.dtype(), input.shape());
  require_dense("indices", indices, FERROSTAT_I64, input.shape());
  context.run(ferrostat_rank_filter, ferrostat_rank_filter_workspace, desc, input.data(), output.data(),
              static_cast<int64_t*>(indices.data()));
}

// The median of the window that ends at each element. `output` has the input's shape, and for integers holds
// double. A `min_count` of 0 stands for the whole window.
inline void moving_median(const Context& context, const ConstView& input, int64_t window, const View& output,
                          int32_t axis = -1, int64_t min_count = 0) {
  using namespace view_checks;
  auto desc = context.describe<ferrostat_moving_median_desc>(input);
  desc.window = window;
  desc.axis = axis;
  desc.min_count = min_count;
  require_dense("output", output, is_narrow_float(input.dtype()) ? input.dtype() : FERROSTAT_F64,
                input.shape());
  context.run(ferrostat_moving_median, ferrostat_moving_median_workspace, desc, input.data(), output.data());
}

struct Gradients {
  // Each is optional, and has the shape and type of what it is named for.
  View input{}, weight{}, bias{}, residual{};
};

// What a forward call and its backward call share. The views are optional, as in ferrostat_batchnorm_desc.
struct BatchNorm {
  int32_t axis = 1;
  bool training = true;
  bool instance = false;
  double eps = 1e-5;
  // None for a cumulative average.
  std::optional<double> momentum = 0.1;
  ConstView weight{}, bias{};
  View running_mean{}, running_var{}, batches_tracked{};
  ferrostat_activation activation = 0;
  double negative_slope = 0.01;
  ConstView residual{}, mask{};
  // Of uint8_t, and as long as relu_bits_size says.
  View relu_bits{};
  int32_t max_sms = 0;

  // The forward call's statistics, for the backward call: doubles in the shape (2, C), or (2, N, C) for
  // instance norm in training.
  Extents saved_shape(const ConstView& input) const {
    const int64_t channels = input.shape()[view_checks::axis_of(input, axis)];
    return instance && training ? Extents{2, input.shape()[0], channels} : Extents{2, channels};
  }

  int64_t relu_bits_size(const Context& context, const ConstView& input) const {
    auto desc = context.describe<ferrostat_batchnorm_desc>(input);
    desc.axis = axis;
    desc.activation = activation;
    if (!training) desc.flags |= FERROSTAT_BATCHNORM_EVAL;
    if (instance) desc.flags |= FERROSTAT_BATCHNORM_INSTANCE;
    size_t bytes = 0;
    throw_if_failed(ferrostat_batchnorm_relu_bits_size(&desc, &bytes));
    return static_cast<int64_t>(bytes);
  }

  // The checked descriptor, which also serves the stages for several ranks. It points into the views.
  ferrostat_batchnorm_desc describe(const Context& context, const ConstView& input) const {
    using namespace view_checks;
    auto desc = context.describe<ferrostat_batchnorm_desc>(input);
    const int64_t channels = saved_shape(input).back();
    if (!training) desc.flags |= FERROSTAT_BATCHNORM_EVAL;
    if (instance) desc.flags |= FERROSTAT_BATCHNORM_INSTANCE;
    if (!momentum) desc.flags |= FERROSTAT_BATCHNORM_CUMULATIVE;
    desc.axis = axis;
    desc.max_sms = max_sms;
    desc.eps = eps;
    desc.momentum = momentum.value_or(0);
    desc.activation = activation;
    desc.negative_slope = negative_slope;

    desc.parameter_dtype = shared_type(channels, {{"weight", weight}, {"bias", bias}});
    desc.weight = weight.data();
    desc.bias = bias.data();
    desc.running_dtype =
        shared_type(channels, {{"running_mean", running_mean}, {"running_var", running_var}});
    desc.running_mean = running_mean.data();
    desc.running_var = running_var.data();
    require_dense("batches_tracked", batches_tracked, FERROSTAT_I64, {});
    desc.batches_tracked = static_cast<int64_t*>(batches_tracked.data());

    desc.residual_strides = strides_of("residual", residual, input.dtype(), input.shape());
    desc.residual = residual.data();
    desc.mask_strides = strides_of("mask", mask, FERROSTAT_U8, with_extent(input, axis, 1));
    desc.mask = static_cast<const uint8_t*>(mask.data());
    if (relu_bits.is_given())
      require_dense("relu_bits", relu_bits, FERROSTAT_U8, {relu_bits_size(context, input)});
    desc.relu_bits = relu_bits.data();
    return desc;
  }

  void forward(const Context& context, const ConstView& input, const View& output,
               const View& saved = {}) const {
    using namespace view_checks;
    auto desc = describe(context, input);
    desc.output_strides = strides_of("output", output, input.dtype(), input.shape());
    require_dense("saved", saved, FERROSTAT_F64, saved_shape(input));
    context.run(ferrostat_batchnorm_forward, ferrostat_batchnorm_workspace, desc, input.data(), output.data(),
                static_cast<double*>(saved.data()));
  }

  void backward(const Context& context, const ConstView& input, const ConstView& grad_output,
                const ConstView& saved, const Gradients& gradients) const {
    using namespace view_checks;
    auto desc = describe(context, input);
    const auto like_input = [&](const char* name, const ConstView& view) {
      return strides_of(name, view, input.dtype(), input.shape());
    };
    desc.grad_output_strides = like_input("grad_output", grad_output);
    desc.grad_input_strides = like_input("grad_input", gradients.input);
    desc.grad_residual_strides = like_input("grad_residual", gradients.residual);
    desc.grad_residual = gradients.residual.data();
    const Extents statistics = saved_shape(input);
    require_dense("saved", saved, FERROSTAT_F64, statistics);
    desc.parameter_dtype = shared_type(statistics.back(), {{"weight", weight},
                                                           {"bias", bias},
                                                           {"grad_weight", gradients.weight},
                                                           {"grad_bias", gradients.bias}});
    context.run(ferrostat_batchnorm_backward, ferrostat_batchnorm_workspace, desc, input.data(),
                grad_output.data(), static_cast<const double*>(saved.data()), gradients.input.data(),
                gradients.weight.data(), gradients.bias.data());
  }
};

}  // namespace ferrostat

#endif  // FERROSTAT_HPP
