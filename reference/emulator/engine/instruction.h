// A decoded instruction: a handler, and the register rows that it reads and writes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reference/emulator/core/locations.h"
#include "reference/emulator/engine/data_flow.h"

// Handlers are compiled for these instruction sets; Module's constructor checks that the host has them.
#ifdef __x86_64__
#define LANECHECK_SIMD [[gnu::target("avx2,fma,f16c,bmi2")]]
#else
#define LANECHECK_SIMD
#endif

namespace lanecheck::emulator::engine {

class Warp;
struct Instruction;

// Of a row. A wave of 64 lanes has two rows for each register, and an instruction for each half.
constexpr int kLaneCount = 32;
using WarpMask = uint32_t;
constexpr WarpMask kFullMask = ~WarpMask{0};

enum class StateSpace : uint8_t { generic, global, shared, local, constant, parameter, registers };

// What messages call a statement of the kernel. Each front end's Statement derives from it.
struct Opcode {
  std::string mnemonic;                  // "ld"
  std::vector<std::string> modifiers{};  // "global", "L1::evict_last", "f32"

  bool has_modifier(std::string_view modifier) const;
  // "ld.global.f32"
  std::string format_opcode() const;
};

// One value per lane: a uint64_t if `bits` is 64, else a uint32_t whose bits above `bits` are unspecified.
// A predicate is exactly 0 or 1. Literals and special registers are rows too.
struct Register {
  uint32_t offset = 0;  // In bytes, within a warp's register file.
  uint32_t bits = 0;

  bool operator==(const Register&) const = default;
};

// `lanes` is not empty: the active lanes whose guard is true. A destination may also be a source.
using Handler = void (*)(Warp& warp, const Instruction& instruction, WarpMask lanes);

// The lanes for which the scheduler waits before it calls the handler.
enum class Convergence : uint8_t {
  none,
  member_mask,           // Those in the instruction's last source.
  whole_warp,            // All that have not exited.
  whole_warp_unaligned,  // The same, but they may be at different instructions of one form.
};

struct Instruction {
  Handler execute = nullptr;
  std::span<const Register> destinations{};
  std::span<const Register> sources{};  // Every register that the handler reads.
  uint64_t immediate = 0;               // For the handler.
  // A predicate, or a row of 32 bits whose lane 0 is a lane mask. 0 bits if there is none.
  Register guard{};
  WarpMask guard_inversion = 0;
  Convergence convergence = Convergence::none;
  // The handler may branch, exit or suspend lanes, so the scheduler must run after it.
  bool changes_control_flow = false;
  uint8_t first_lane = 0;  // The lane of the wave that lane 0 of its rows belongs to: 0 or 32.
  uint32_t index = 0;      // In the program.
  uint32_t ordinal =
      0;  // Counts executed instructions. The micro-operations of one machine instruction share it.
  const Opcode* statement = nullptr;
  std::shared_ptr<const void> details{};  // For the handler.
  DataFlow flow{};

  template <class Details>
  const Details& get_details() const {
    return *static_cast<const Details*>(details.get());
  }
};

// `base` plus `offset`. The base is also among the instruction's sources.
struct AddressOperand {
  Register base;
  uint64_t offset = 0;
};

}  // namespace lanecheck::emulator::engine
