// The rates of the exact matrix unit and of narrowing to FP8 on one core, under each instruction set.
#include <fmt/format.h>
#include <hwy/targets.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

#include "reference/numerics/matrix_unit.h"
#include "reference/numerics/rows.h"

namespace lanecheck {
namespace {

constexpr int kValueCount = 1 << 20;
constexpr int kColumnCount = 64;
constexpr int kDepth = 256;

// Billions a second, by the median run.
template <class Work>
double measure_rate(double count, Work work) {
  std::vector<double> seconds(301);
  for (double& run : seconds) {
    const auto start = std::chrono::steady_clock::now();
    work();
    run = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return count / seconds[seconds.size() / 2] / 1e9;
}

double measure_matrix_rate(const std::vector<uint16_t>& factors, int row_count) {
  std::vector<float> sums(int64_t{row_count} * kColumnCount);
  return measure_rate(static_cast<double>(sums.size()) * kDepth, [&] {
    std::ranges::fill(sums, 0.0F);
    accumulate_mma(MatrixUnit::sm90, DType::f16, row_count, kColumnCount, kDepth, factors.data(), kDepth,
                   &factors[kValueCount / 2], kColumnCount, sums.data(), kColumnCount);
  });
}

void print_rates() {
  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<float> normal;
  std::vector<float> values(kValueCount);
  std::ranges::generate(values, [&] { return normal(engine); });
  std::vector<uint16_t> factors(kValueCount);
  narrow_row(DType::f16, values.data(), factors.data(), kValueCount);
  std::vector<uint8_t> codes(kValueCount);

  fmt::print("{:<8}{:>18}{:>18}{:>14}\n", "G/s", "matrix, 16 rows", "matrix, 6 rows", "f32 to FP8");
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    fmt::print("{:<8}{:>18.2f}{:>18.2f}{:>14.2f}\n", hwy::TargetName(target),
               measure_matrix_rate(factors, 16), measure_matrix_rate(factors, 6),
               measure_rate(kValueCount, [&] {
                 narrow_row(DType::e4m3fn, values.data(), codes.data(), kValueCount, Overflow::saturate);
               }));
  }
}

}  // namespace
}  // namespace lanecheck

int main() { lanecheck::print_rates(); }
