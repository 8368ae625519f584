#include "reference/emulator/engine/atomics.h"

#include <cmath>

#include "reference/emulator/engine/group_executor.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::engine {
namespace {

template <class Real>
Real combine_reals(AtomicOperation operation, Real current, Real operand) {
  if (operation == AtomicOperation::add) return current + operand;
  if (std::isnan(current) || std::isnan(operand)) return std::isnan(current) ? operand : current;
  const bool is_less = current < operand || (current == operand && std::signbit(current));
  return is_less == (operation == AtomicOperation::minimum) ? current : operand;
}

template <class Half>
uint64_t combine_halves(const AtomicUpdate& update, uint64_t current, uint64_t operand) {
  uint64_t result = 0;
  for (int shift = 0; shift < update.type.bits; shift += 16) {
    const auto extract_half = [&](uint64_t bits) {
      return widen(Half{static_cast<uint16_t>(bits >> shift)});
    };
    result |=
        uint64_t{
            narrow<Half>(combine_reals(update.operation, extract_half(current), extract_half(operand))).bits}
        << shift;
  }
  return result;
}

uint64_t combine_floats(const AtomicUpdate& update, uint64_t current, uint64_t operand,
                        bool flushes_subnormals) {
  if (update.type.kind == AtomicType::Kind::f64)
    return std::bit_cast<uint64_t>(
        combine_reals(update.operation, std::bit_cast<double>(current), std::bit_cast<double>(operand)));
  if (update.type.kind == AtomicType::Kind::bf16) return combine_halves<BF16>(update, current, operand);
  if (update.type.kind == AtomicType::Kind::f16) return combine_halves<F16>(update, current, operand);
  const auto flush_subnormal = [&](float value) {
    return flushes_subnormals && std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
  };
  const auto decode_float = [&](uint64_t bits) {
    return flush_subnormal(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  };
  const float result =
      flush_subnormal(combine_reals(update.operation, decode_float(current), decode_float(operand)));
  return std::isnan(result) ? kF32Format.get_nan_code() : std::bit_cast<uint32_t>(result);
}

// Bits above the type's width are zero in the operands, and ignored in the result.
uint64_t combine_integers(const AtomicUpdate& update, uint64_t current, uint64_t operand,
                          uint64_t replacement) {
  const uint64_t bias =
      update.type.kind == AtomicType::Kind::signed_integer ? uint64_t{1} << (update.type.bits - 1) : 0;
  switch (update.operation) {
    case AtomicOperation::add:
      return current + operand;
    case AtomicOperation::subtract:
      return current - operand;
    case AtomicOperation::minimum:
      return std::min(current ^ bias, operand ^ bias) ^ bias;
    case AtomicOperation::maximum:
      return std::max(current ^ bias, operand ^ bias) ^ bias;
    case AtomicOperation::bit_and:
      return current & operand;
    case AtomicOperation::bit_or:
      return current | operand;
    case AtomicOperation::bit_xor:
      return current ^ operand;
    case AtomicOperation::increment:
      return current >= operand ? 0 : current + 1;
    case AtomicOperation::decrement:
      return current == 0 || current > operand ? operand : current - 1;
    case AtomicOperation::exchange:
      return operand;
    case AtomicOperation::compare_and_swap:
      return current == operand ? replacement : current;
  }
  return current;
}

}  // namespace

void execute_atomic(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& update = instruction.get_details<AtomicUpdate>();
  const Row<Address> addresses = warp.compute_addresses({instruction.sources[0], instruction.immediate});
  Row<std::byte*> pointers;
  warp.resolve_access(instruction, update.request, lanes, addresses, pointers);
  const size_t element_bytes = update.type.bits / 8;
  const uint64_t value_mask = UINT64_MAX >> (64 - update.type.bits);
  bool has_changed = false;
  for_each_lane(lanes, [&](int lane) {
    const bool is_global = update.request.space != StateSpace::shared && addresses[lane] < kSharedWindow;
    std::array<uint64_t, 8> previous_values{};
    for (size_t element = 0; element < update.element_count; ++element) {
      uint64_t& current = previous_values.at(element);
      std::byte* memory = pointers[lane] + element * element_bytes;
      std::memcpy(&current, memory, element_bytes);
      const uint64_t operand = warp.read_lane(instruction.sources[1 + element], lane) & value_mask;
      const uint64_t result =
          update.type.is_float()
              ? combine_floats(update, current, operand, is_global && update.flushes_in_global_memory)
              : combine_integers(update, current, operand, warp.read_lane(instruction.sources.back(), lane));
      std::memcpy(memory, &result, element_bytes);
      has_changed = has_changed || (result & value_mask) != current;
    }
    for (size_t element = 0; element < instruction.destinations.size(); ++element)
      warp.write_lane(instruction.destinations[element], lane, previous_values.at(element));
  });
  if (has_changed) {
    warp.executor.record_progress();
  } else if (instruction.changes_control_flow) {
    warp.yield_lanes(instruction);  // It may be polling.
  }
}

uint64_t combine_atomic_values(AtomicOperation operation, AtomicType type, uint64_t current, uint64_t operand,
                               bool flushes_subnormals) {
  const AtomicUpdate update{{}, operation, type};
  return type.is_float() ? combine_floats(update, current, operand, flushes_subnormals)
                         : combine_integers(update, current, operand, 0);
}

}  // namespace lanecheck::emulator::engine
