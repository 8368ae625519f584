// CUDA's atomic functions. A lane is not preempted, and begin_atomic excludes other blocks, so a load
// followed by a store is atomic.
#pragma once

#include <concepts>
#include <type_traits>

#include "kernels/device/emu/intrinsics.h"

namespace lanecheck::device {

template <class T>
[[gnu::noinline, gnu::no_sanitize_thread]] T load_untraced(const T* address) {
  return *address;
}

template <class T>
[[gnu::noinline, gnu::no_sanitize_thread]] void store_untraced(T* address, T value) {
  *address = value;
}

template <class T, class Update>
T update_atomically(T* address, Update update) {
  emulator::begin_atomic(address, sizeof(T));
  const T old_value = load_untraced(address);
  store_untraced<T>(address, update(old_value));
  return old_value;
}

}  // namespace lanecheck::device

template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T) { return value; });
}
template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return old_value + value; });
}
template <std::integral T>
T atomicSub(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return old_value - value; });
}
template <std::integral T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return max(old_value, value); });
}
template <std::integral T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return min(old_value, value); });
}
template <std::integral T>
T atomicAnd(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return old_value & value; });
}
template <std::integral T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return old_value | value; });
}
template <std::integral T>
T atomicXor(T* address, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(address, [&](T old_value) { return old_value ^ value; });
}
template <std::integral T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return lanecheck::device::update_atomically(
      address, [&](T old_value) { return old_value == expected ? value : old_value; });
}
inline unsigned atomicInc(unsigned* address, unsigned limit) {
  return lanecheck::device::update_atomically(
      address, [&](unsigned old_value) { return old_value >= limit ? 0 : old_value + 1; });
}
inline unsigned atomicDec(unsigned* address, unsigned limit) {
  return lanecheck::device::update_atomically(address, [&](unsigned old_value) {
    return old_value == 0 || old_value > limit ? limit : old_value - 1;
  });
}
