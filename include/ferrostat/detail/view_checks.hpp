// What the library cannot see in a pointer: a view's type, shape and layout.
// SPDX-License-Identifier: MIT OR Apache-2.0

#ifndef FERROSTAT_DETAIL_VIEW_CHECKS_HPP
#define FERROSTAT_DETAIL_VIEW_CHECKS_HPP

#include <algorithm>
#include <ferrostat/view.hpp>

namespace ferrostat::view_checks {

[[noreturn]] inline void refuse(const char* name, const std::string& complaint) {
  throw Error(FERROSTAT_ERROR_INVALID_ARGUMENT, name + (" " + complaint));
}

inline std::string text(const Extents& shape) {
  std::string joined;
  for (const int64_t extent : shape) joined += (joined.empty() ? "" : ", ") + std::to_string(extent);
  return "(" + joined + ")";
}

// A negative axis counts from the end.
inline size_t axis_of(const ConstView& input, int32_t axis) {
  const auto ndim = static_cast<int64_t>(input.shape().size());
  if (axis < -ndim || axis >= ndim) {
    refuse("axis", "is " + std::to_string(axis) + ", but the input's shape is " + text(input.shape()));
  }
  return static_cast<size_t>((axis + ndim) % ndim);
}

inline Extents with_extent(const ConstView& input, int32_t axis, int64_t extent) {
  Extents shape = input.shape();
  shape[axis_of(input, axis)] = extent;
  return shape;
}

inline uint64_t axis_mask(const ConstView& input, const std::vector<int32_t>& axes) {
  uint64_t mask = 0;
  // The library refuses so many dimensions that this wraps.
  for (const int32_t axis : axes) mask |= uint64_t{1} << axis_of(input, axis) % 64;
  return mask;
}

// The shape of a reduction's results.
inline Extents reduced(const ConstView& input, const std::vector<int32_t>& axes) {
  Extents shape = axes.empty() ? Extents{} : input.shape();
  for (const int32_t axis : axes) shape[axis_of(input, axis)] = 1;
  return shape;
}

// Null if there are no entries.
template <class T>
const T* per_axis(const char* name, const ConstView& input, const std::vector<T>& entries) {
  if (entries.empty()) return nullptr;
  if (entries.size() != input.shape().size()) refuse(name, "must have one entry for each axis");
  return entries.data();
}

inline Extents squeezed(Extents shape) {
  shape.erase(std::remove(shape.begin(), shape.end(), 1), shape.end());
  return shape;
}

inline bool is_narrow_float(ferrostat_dtype dtype) {
  return FERROSTAT_F16 <= dtype && dtype <= FERROSTAT_F32;
}

// Each check below passes for a view that is left out.

inline void require_type(const char* name, const ConstView& view, ferrostat_dtype dtype) {
  static constexpr const char* NAMES[] = {"F16", "BF16", "F32", "F64", "I8",  "I16",
                                          "I32", "I64",  "U8",  "U16", "U32", "U64"};
  // A type that is not one is the library's to refuse.
  if (!view.is_given() || view.dtype() == dtype || dtype < FERROSTAT_F16 || dtype > FERROSTAT_U64) return;
  refuse(name, std::string("must have the type FERROSTAT_") + NAMES[dtype - FERROSTAT_F16]);
}

// Extents of 1 may be left out, or added.
inline void require_dense(const char* name, const ConstView& view, ferrostat_dtype dtype,
                          const Extents& shape) {
  if (!view.is_given()) return;
  require_type(name, view, dtype);
  if (squeezed(view.shape()) != squeezed(shape)) {
    refuse(name, "has the shape " + text(view.shape()) + ", but needs " + text(shape));
  }
  if (!view.is_dense()) refuse(name, "must be dense and row-major");
}

// The strides of a view that may have any.
inline const int64_t* strides_of(const char* name, const ConstView& view, ferrostat_dtype dtype,
                                 const Extents& shape) {
  require_type(name, view, dtype);
  if (view.is_given() && view.shape() != shape) {
    refuse(name, "has the shape " + text(view.shape()) + ", but needs " + text(shape));
  }
  return view.strides();
}

// Whether a dense view of indices or lengths holds int32_t, and not int64_t.
inline bool holds_i32(const char* name, const ConstView& view, const Extents& shape) {
  const bool is_narrow = view.dtype() == FERROSTAT_I32;
  require_dense(name, view, is_narrow ? FERROSTAT_I32 : FERROSTAT_I64, shape);
  return is_narrow;
}

// Whether a dense view of interpolated values holds float64 by choice. For integers it must.
inline bool is_widened(const ConstView& input, const ConstView& values, const Extents& shape) {
  const bool may_be_narrow = is_narrow_float(input.dtype());
  const bool is_wide = values.dtype() == FERROSTAT_F64;
  require_dense("values", values, may_be_narrow && !is_wide ? input.dtype() : FERROSTAT_F64, shape);
  return may_be_narrow && is_wide;
}

// The extent of a scalar or a dense vector of q.
inline int32_t q_count(const ConstView& q) {
  const int64_t count = q.shape().empty() ? 1 : q.shape()[0];
  if (count < 0 || count > INT32_MAX) refuse("q", "has the shape " + text(q.shape()));
  require_dense("q", q, q.dtype(), {count});
  return static_cast<int32_t>(count);
}

struct Named {
  const char* name;
  const ConstView& view;
};

// The one type of some vectors with a value for each channel, or 0 if all are left out.
inline ferrostat_dtype shared_type(int64_t channels, std::initializer_list<Named> vectors) {
  ferrostat_dtype dtype = 0;
  for (const Named& vector : vectors) {
    if (dtype == 0) dtype = vector.view.dtype();
    require_dense(vector.name, vector.view, dtype, {channels});
  }
  return dtype;
}

}  // namespace ferrostat::view_checks

#endif  // FERROSTAT_DETAIL_VIEW_CHECKS_HPP
