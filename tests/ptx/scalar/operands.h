// Edge and random operands by type. All randomness comes from std::mt19937_64, which is the same everywhere.
#pragma once

#include <cstdint>
#include <random>
#include <string>

namespace lanecheck::scalar_tests {

using Generator = std::mt19937_64;

constexpr size_t kEdgeValueCount = 32;

// Of a placeholder's register: 1, 16, 32 or 64.
int get_register_bits(const std::string& type);

// `index` is taken modulo kEdgeValueCount.
uint64_t get_edge_value(const std::string& type, size_t index);
uint64_t draw_random_value(const std::string& type, Generator& generator);

}  // namespace lanecheck::scalar_tests
