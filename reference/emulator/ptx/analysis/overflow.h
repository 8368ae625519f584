// Reports 32-bit integer arithmetic that wraps and then reaches a global address.
#pragma once

#include "reference/emulator/engine/warp.h"
#include "reference/emulator/ptx/program.h"

namespace lanecheck::emulator::ptx {

class OverflowTracker final : public AddressTracker {
 public:
  OverflowTracker(const Program& program, size_t warp_count);

  void reset_rows() override;
  void track_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes) override;

 private:
  enum class Operation : uint8_t {
    other,
    copy,
    select,
    add,
    subtract,
    multiply,
    multiply_add,
    shift_left,
    bit_or,
    bit_and
  };

  // Of a lane whose register differs from the result of unbounded arithmetic.
  struct WrappedValue {
    const Instruction* cause;
    int64_t exact_value;  // Of the register if it has 32 bits, else of the one that was extended.
  };

  struct WrappedRow {
    WarpMask lanes = 0;
    std::unique_ptr<Row<WrappedValue>> values;
  };

  static Operation classify_instruction(const Instruction& instruction);
  WrappedRow& get_wrapped_row(const Warp& warp, Register row);
  std::optional<WrappedValue> compute_narrow(const Warp& warp, const Instruction& instruction, int lane);
  std::optional<WrappedValue> compute_wide(const Warp& warp, const Instruction& instruction, int lane);
  void check_address(Warp& warp, const Instruction& instruction, Register base, WarpMask lanes);

  const Program& program_;
  size_t row_count_;
  std::vector<Operation> operations_;  // By instruction.
  std::vector<WrappedRow> rows_;       // By warp and register.
};

}  // namespace lanecheck::emulator::ptx
