// Exceptions and tensor views for ferrostat.hpp. SPDX-License-Identifier: MIT OR Apache-2.0

#ifndef FERROSTAT_VIEW_HPP
#define FERROSTAT_VIEW_HPP

#include <ferrostat.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

// CUDA's 16-bit floats. Only a program that uses them needs their headers.
struct __half;
struct __nv_bfloat16;

namespace ferrostat {

class Error : public std::runtime_error {
 public:
  Error(ferrostat_status status, const std::string& message)
      : std::runtime_error("ferrostat: " + message), status_(status) {}

  // One of FERROSTAT_ERROR_*.
  ferrostat_status status() const noexcept { return status_; }

 private:
  ferrostat_status status_;
};

// Throws the library's message unless the status is FERROSTAT_OK.
inline void throw_if_failed(ferrostat_status status) {
  if (status != FERROSTAT_OK) throw Error(status, ferrostat_last_error());
}

// A bool counts as FERROSTAT_U8.
template <class T>
constexpr ferrostat_dtype dtype_of() {
  if constexpr (std::is_same_v<T, __half>) {
    return FERROSTAT_F16;
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return FERROSTAT_BF16;
  } else if constexpr (std::is_same_v<T, float>) {
    return FERROSTAT_F32;
  } else if constexpr (std::is_same_v<T, double>) {
    return FERROSTAT_F64;
  } else {
    static_assert(std::is_integral_v<T> && sizeof(T) <= 8,
                  "give the view a ferrostat_dtype before its pointer");
    constexpr int doublings = (sizeof(T) >= 2) + (sizeof(T) >= 4) + (sizeof(T) >= 8);
    return (std::is_signed_v<T> ? FERROSTAT_I8 : FERROSTAT_U8) + doublings;
  }
}

using Extents = std::vector<int64_t>;

// A tensor in the caller's memory, to be read. Strides count elements, and none mean dense and row-major.
// `{}` stands for an optional tensor that is left out.
class ConstView {
 public:
  ConstView() = default;

  ConstView(ferrostat_dtype dtype, const void* data, Extents shape, Extents strides = {})
      : data_(data), dtype_(dtype), is_given_(true), shape_(std::move(shape)), strides_(std::move(strides)) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(FERROSTAT_ERROR_INVALID_ARGUMENT, "a view needs one stride for each extent, or none");
    }
  }

  template <class T>
  ConstView(const T* data, Extents shape, Extents strides = {})
      : ConstView(dtype_of<T>(), data, std::move(shape), std::move(strides)) {}

  bool is_given() const { return is_given_; }
  const void* data() const { return data_; }
  ferrostat_dtype dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  // Null if none were given, as a descriptor takes them.
  const int64_t* strides() const { return strides_.empty() ? nullptr : strides_.data(); }

  bool is_dense() const {
    bool is_in_order = true;
    uint64_t count = 1;
    for (size_t axis = strides_.size(); axis-- > 0;) {
      is_in_order &= shape_[axis] == 1 || static_cast<uint64_t>(strides_[axis]) == count;
      count *= static_cast<uint64_t>(shape_[axis]);
    }
    return is_in_order || count == 0;
  }

 private:
  const void* data_ = nullptr;
  ferrostat_dtype dtype_ = 0;
  bool is_given_ = false;
  Extents shape_, strides_;
};

// The same, to be written.
class View : public ConstView {
 public:
  View() = default;

  View(ferrostat_dtype dtype, void* data, Extents shape, Extents strides = {})
      : ConstView(dtype, data, std::move(shape), std::move(strides)) {}

  template <class T, class = std::enable_if_t<!std::is_const_v<T>>>
  View(T* data, Extents shape, Extents strides = {})
      : ConstView(data, std::move(shape), std::move(strides)) {}

  void* data() const { return const_cast<void*>(ConstView::data()); }
};

}  // namespace ferrostat

#endif  // FERROSTAT_VIEW_HPP
