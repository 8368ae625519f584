// The runtime that a test program was linked with: the emulator's or a GPU's.
#pragma once

#include <doctest/doctest.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "kernels/plugin.h"

namespace lanecheck::testing {

inline void require_success(const char* failure) {
  REQUIRE_MESSAGE(failure == nullptr, std::string(failure));
}

struct Backend {
  const lc_runtime& runtime = *lanecheck_runtime();
  lc_device device{};
  void* stream = nullptr;
  std::vector<void*> allocations;

  explicit Backend(const char* target = "sm90") {
    const char* failure = runtime.open(target, &device, &stream);
    if (failure != nullptr && std::string(failure).starts_with("no usable")) {
      std::printf("skipped: %s\n", failure);
      std::exit(LANECHECK_SKIP_STATUS);
    }
    require_success(failure);
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() {
    for (void* address : allocations) runtime.release(address);
  }

  char* allocate(int64_t bytes) {
    void* address = nullptr;
    require_success(runtime.allocate(bytes, &address));
    allocations.push_back(address);
    return static_cast<char*>(address);
  }

  template <class T>
  T* upload(const std::vector<T>& host) {
    void* address = allocate(host.size() * sizeof(T));
    require_success(runtime.upload(address, host.data(), host.size() * sizeof(T)));
    return static_cast<T*>(address);
  }

  template <class T>
  T* allocate_zeros(size_t count) {
    return upload(std::vector<T>(count));
  }

  // Fails if a launch did, or if the emulator reported a finding.
  template <class T>
  std::vector<T> download(const T* address, size_t count) {
    require_success(runtime.synchronize());
    if (runtime.lane_report != nullptr) {
      const std::string report = runtime.lane_report();
      CHECK_MESSAGE(report.find("\"findings\":[]") != std::string::npos, report);
    }
    std::vector<T> host(count);
    require_success(runtime.download(host.data(), address, count * sizeof(T)));
    return host;
  }

  int64_t scan(const void* address, int64_t bytes, uint16_t pattern) {
    int64_t first_change = -2;
    require_success(runtime.scan(address, bytes, pattern, &first_change));
    return first_change;
  }
};

}  // namespace lanecheck::testing
