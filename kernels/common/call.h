#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/plugin_helpers.h"

namespace lanecheck::kernels {

struct UnsupportedCallError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require_supported(bool condition, const std::string& message) {
  if (!condition) throw UnsupportedCallError(message);
}

// Looks up the tensors and parameters of an lc_call, which the harness has validated.
class Arguments {
 public:
  explicit Arguments(const lc_call& call) : call_(call) {}

  const lc_device& get_device() const { return *call_.device; }
  void* get_stream() const { return call_.stream; }
  void* get_workspace() const { return call_.workspace; }

  // Null if absent.
  const lc_tensor* find_input(const std::string& name) const { return lc_input(&call_, name.c_str()); }
  const lc_tensor* find_output(const std::string& name) const { return lc_output(&call_, name.c_str()); }
  const lc_param* find_param(const std::string& name) const { return lc_parameter(&call_, name.c_str()); }

  const lc_tensor& get_input(const std::string& name) const {
    return require_present(find_input(name), name);
  }
  const lc_tensor& get_output(const std::string& name) const {
    return require_present(find_output(name), name);
  }
  double get_number(const std::string& name) const { return require_present(find_param(name), name).number; }
  int get_integer(const std::string& name) const { return static_cast<int>(get_number(name)); }
  std::string get_string(const std::string& name) const {
    return require_present(find_param(name), name).text;
  }

  // For optional launch switches.
  double get_number_or(const std::string& name, double default_value) const {
    return find_param(name) != nullptr ? get_number(name) : default_value;
  }
  std::string get_string_or(const std::string& name, const char* default_value) const {
    return find_param(name) != nullptr ? get_string(name) : default_value;
  }

 private:
  template <class T>
  static const T& require_present(const T* item, const std::string& name) {
    if (item == nullptr) throw UnsupportedCallError("these kernels require " + name);
    return *item;
  }

  const lc_call& call_;
};

// The result of an operator's host-side planning.
struct Plan {
  std::function<const char*()> launch;  // returns the name of the kernel that it launched
  std::string reason{};
  int64_t workspace_bytes = 0;
  std::string recipe{};  // empty to use the requested recipe
};

constexpr int get_element_bytes(lc_dtype dtype) {
  if (dtype == LC_F16 || dtype == LC_BF16) return 2;
  if (dtype == LC_F32 || dtype == LC_INT32) return 4;
  return dtype == LC_INT64 ? 8 : 1;
}

// The maximum vector width, up to 8 elements, to which every row is aligned. 0 if rows are not contiguous.
inline int get_aligned_width(const lc_tensor& tensor) {
  if (tensor.strides[tensor.rank - 1] != 1) return 0;
  uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data) / get_element_bytes(tensor.dtype) | 8;
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) bits |= tensor.strides[axis];
  return static_cast<int>(bits & (~bits + 1));
}

}  // namespace lanecheck::kernels
