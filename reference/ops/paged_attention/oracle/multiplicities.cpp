#include "reference/ops/paged_attention/oracle/multiplicities.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "reference/numerics/vector_clones.h"

namespace lanecheck::attention_oracle {
namespace {

// Counts the coordinates near a value. A sort would take most of a prefill's time, so they are only
// distributed to equal buckets, most of which are small enough to scan without a branch.
class CoordinateBuckets {
 public:
  [[gnu::always_inline]] explicit CoordinateBuckets(const Eigen::ArrayXd& coordinates)
      : coordinates_(coordinates),
        bucket_count_(kBucketsPerCoordinate * std::ssize(coordinates)),
        starts_(bucket_count_ + 1),
        by_bucket_(coordinates.size() + kScanLength, NAN),
        buckets_(coordinates.size()) {
    minimum_ = coordinates.minCoeff();
    buckets_per_unit_ = static_cast<double>(bucket_count_) / (coordinates.maxCoeff() - minimum_);
    if (!std::isfinite(buckets_per_unit_)) buckets_per_unit_ = 0;

    compute_buckets(0);
    std::vector<int32_t> long_buckets;
    for (const int32_t bucket : buckets_) {
      if (++starts_[bucket] == kScanLength + 1) long_buckets.push_back(bucket);
    }
    std::inclusive_scan(starts_.begin(), starts_.end(), starts_.begin());
    for (int64_t i = 0; i < coordinates.size(); ++i) by_bucket_[--starts_[buckets_[i]]] = coordinates[i];
    for (const int32_t bucket : long_buckets)
      std::sort(by_bucket_.begin() + starts_[bucket], by_bucket_.begin() + starts_[bucket + 1]);
  }

  // For each coordinate c, the number of those in [c − distance, c + distance].
  [[gnu::always_inline]] std::vector<int32_t> count_neighbors(double distance) {
    std::vector<int32_t> counts(coordinates_.size());
    compute_buckets(distance);
    add_ranks<std::less_equal<>>(distance, 1, counts.data());
    compute_buckets(-distance);
    add_ranks<std::less<>>(-distance, -1, counts.data());
    return counts;
  }

 private:
  static constexpr int64_t kBucketsPerCoordinate = 3;
  static constexpr int32_t kScanLength = 4;

  // Of each coordinate plus `offset`. A larger value never has an earlier bucket.
  [[gnu::always_inline]] void compute_buckets(double offset) {
    const auto last_bucket = static_cast<double>(bucket_count_ - 1);
    const double* coordinates = coordinates_.data();
    int32_t* buckets = buckets_.data();
    const int64_t count = std::ssize(coordinates_);
    const double minimum = minimum_;
    const double buckets_per_unit = buckets_per_unit_;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const double bucket = (coordinates[i] + offset - minimum) * buckets_per_unit;
      buckets[i] = static_cast<int32_t>(std::min(std::max(bucket, 0.0), last_bucket));
    }
  }

  // Adds `sign` times the number of coordinates that precede each coordinate plus `offset`.
  template <class Precedes>
  [[gnu::always_inline]] void add_ranks(double offset, int32_t sign, int32_t* counts) const {
    const Precedes precedes;
    for (int64_t i = 0; i < coordinates_.size(); ++i) {
      const double limit = coordinates_[i] + offset;
      const double* first = &by_bucket_[starts_[buckets_[i]]];
      const double* last = &by_bucket_[starts_[buckets_[i] + 1]];
      int64_t rank = starts_[buckets_[i]];
      if (last - first > kScanLength) [[unlikely]] {
        rank += std::partition_point(first, last, [&](double x) { return precedes(x, limit); }) - first;
      } else {
        // Later buckets, and the padding, never precede the limit.
#pragma GCC unroll 4
        for (int32_t j = 0; j < kScanLength; ++j) rank += precedes(first[j], limit) ? 1 : 0;
      }
      counts[i] += sign * static_cast<int32_t>(rank);
    }
  }

  const Eigen::ArrayXd& coordinates_;
  int64_t bucket_count_;
  double minimum_ = 0;
  double buckets_per_unit_ = 0;
  std::vector<int32_t> starts_;    // of each bucket in by_bucket_
  std::vector<double> by_bucket_;  // sorted only within buckets that exceed kScanLength
  std::vector<int32_t> buckets_;   // from compute_buckets()
};

// Clang rejects clones of a function that its unity unit has already called.
LANECHECK_VECTOR_CLONES Eigen::ArrayXd compute_multiplicities_vectorised(const Eigen::ArrayXd& coordinates,
                                                                         double near_distance,
                                                                         double wide_distance) {
  CoordinateBuckets buckets(coordinates);
  const std::vector<int32_t> near_counts = buckets.count_neighbors(near_distance);
  const std::vector<int32_t> wide_counts = buckets.count_neighbors(wide_distance);
  const double expected_fraction = near_distance / (wide_distance - near_distance);
  Eigen::ArrayXd multiplicities(coordinates.size());
#pragma omp simd
  for (int64_t i = 0; i < coordinates.size(); ++i)
    multiplicities[i] =
        std::max(near_counts[i] - 2 * (wide_counts[i] - near_counts[i]) * expected_fraction, 1.0);
  return multiplicities;
}

}  // namespace

Eigen::ArrayXd compute_multiplicities(const Eigen::ArrayXd& coordinates, double near_distance,
                                      double wide_distance) {
  return compute_multiplicities_vectorised(coordinates, near_distance, wide_distance);
}

}  // namespace lanecheck::attention_oracle
