#pragma once

#include <optional>

#include "reference/tensor/tensor.h"

namespace lanecheck {

// The distribution of errors among an output's written elements, on a coarse grid.
struct ErrorMap {
  Shape shape;  // of the written elements, as (rows, columns)
  // A string per row of cells, with a digit per cell: 0 if none of its elements is wrong, up to 9 if all are.
  std::vector<std::string> digits;
};

class ErrorMapBuilder {
 public:
  explicit ErrorMapBuilder(Shape shape);

  void mark_error(int64_t index);
  // Returns nullopt if no error was marked.
  std::optional<ErrorMap> build_map() const;

 private:
  Shape shape_;
  Shape cell_;
  Shape grid_;
  std::vector<int64_t> error_counts_;
};

}  // namespace lanecheck
