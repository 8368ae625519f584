// CUDA's vector types, with its alignments.
#pragma once

#include "reference/emulator/source/kernel_api.h"

namespace lanecheck::device {

template <class T>
struct alignas(2 * sizeof(T)) BuiltinVector2 {
  T x, y;
};

template <class T>
struct BuiltinVector3 {
  T x, y, z;
};

template <class T>
using Vector3 = std::conditional_t<std::is_same_v<T, unsigned>, emulator::Index3, BuiltinVector3<T>>;

template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) BuiltinVector4 {
  T x, y, z, w;
};

}  // namespace lanecheck::device

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type.
#define LANECHECK_VECTOR_TYPES(name, T)                              \
  using name##2 = lanecheck::device::BuiltinVector2<T>;              \
  using name##3 = lanecheck::device::Vector3<T>;                     \
  using name##4 = lanecheck::device::BuiltinVector4<T>;              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
// NOLINTEND(bugprone-macro-parentheses)

LANECHECK_VECTOR_TYPES(char, signed char)
LANECHECK_VECTOR_TYPES(uchar, unsigned char)
LANECHECK_VECTOR_TYPES(short, short)
LANECHECK_VECTOR_TYPES(ushort, unsigned short)
LANECHECK_VECTOR_TYPES(int, int)
LANECHECK_VECTOR_TYPES(uint, unsigned)
LANECHECK_VECTOR_TYPES(long, long)
LANECHECK_VECTOR_TYPES(ulong, unsigned long)
LANECHECK_VECTOR_TYPES(longlong, long long)
LANECHECK_VECTOR_TYPES(ulonglong, unsigned long long)
LANECHECK_VECTOR_TYPES(float, float)
LANECHECK_VECTOR_TYPES(double, double)

struct dim3 : uint3 {
  constexpr dim3(unsigned size_x = 1, unsigned size_y = 1, unsigned size_z = 1)
      : uint3{size_x, size_y, size_z} {}
  constexpr dim3(uint3 size) : uint3(size) {}
};
