// The execution of one MFMA or WMMA instruction.
#pragma once

#include <array>
#include <optional>

#include "reference/emulator/amdgcn/matrix/layout.h"
#include "reference/emulator/amdgcn/syntax.h"
#include "reference/emulator/core/types.h"
#include "reference/numerics/amd_matrix_unit.h"

namespace lanecheck::emulator::amdgcn {

// What all instructions of one shape share.
struct MatrixPlan {
  explicit MatrixPlan(const MatrixShape& matrix_shape);

  MatrixShape shape;
  MatrixLayout layout;
  std::array<LaneMask, 64> source_lanes{};  // By lane of D.
  DataFlow flow;
};

// Builds a plan once, and keeps it for the life of the process. Thread-safe.
const MatrixPlan& get_matrix_plan(const MatrixShape& shape);

struct Multiplication {
  const MatrixPlan& plan;
  AmdMatrixRule rule;
  bool saturates = false;  // An integer or f16 result.
  bool flushes_factors = false;
  // For A and B, the byte of a lane's scale register that holds the E8M0 scale of 32 factors.
  std::optional<std::array<int, 2>> scale_bytes{};
};

// The details are a Multiplication. The sources are the rows of A, B, C and any two scale registers.
LANECHECK_SIMD void execute_multiplication(Warp& warp, const Instruction& instruction, WarpMask lanes);

}  // namespace lanecheck::emulator::amdgcn
