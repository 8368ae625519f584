#pragma once

#include <boost/icl/interval_map.hpp>
#include <boost/icl/interval_set.hpp>
#include <cstdint>
#include <functional>
#include <span>

namespace lanecheck::runtime {

// Address space whose pages stay inaccessible until they are mapped. A huge cache then costs only the rows in
// use, and an access to any other page is detected. Offsets and sizes are in bytes, and within the
// capacity.
class SparseMemory {
 public:
  // `capacity` is a multiple of the page size.
  explicit SparseMemory(int64_t capacity);
  ~SparseMemory();
  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;

  static int64_t get_page_size();

  unsigned char* get_data() const { return data_; }
  int64_t get_capacity() const { return capacity_; }

  // Makes the pages of this range accessible, with the contents that fill() set. Returns whether any was
  // unmapped.
  bool map_pages(int64_t offset, int64_t bytes);
  // These two map no pages.
  void fill(int64_t offset, int64_t bytes, uint16_t pattern);
  int64_t find_first_change(int64_t offset, int64_t bytes, uint16_t pattern) const;

  // Makes everything inaccessible again, but keeps the physical pages for the next use.
  void clear();

 private:
  using Range = boost::icl::right_open_interval<int64_t>;
  using Ranges = boost::icl::interval_set<int64_t, std::less, Range>;
  // A partial enricher keeps the ranges whose pattern is zero.
  using Patterns = boost::icl::interval_map<int64_t, uint16_t, boost::icl::partial_enricher, std::less,
                                            boost::icl::inplace_plus, boost::icl::inter_section, Range>;

  std::span<uint16_t> get_words(Range range) const;

  int64_t capacity_;
  unsigned char* data_;
  Ranges mapped_;
  Patterns fill_patterns_;  // Applies only to unmapped pages.
};

}  // namespace lanecheck::runtime
