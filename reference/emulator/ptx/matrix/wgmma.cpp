// wgmma. Each warp of a warpgroup computes its own 16 rows when it issues the instruction. ptxas protects the
// registers of an operation in progress, so only its reads of shared memory are asynchronous.
#include <algorithm>

#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/matrix/multiplication.h"
#include "reference/emulator/ptx/matrix/shared_matrix.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kWarpgroupWarpCount = 4;

constexpr size_t kAFragmentCount = 4;

// The sources are the descriptor of B, then that of A if it is in shared memory. The destinations are
// consecutive rows: the fragments of B, then of A.
struct WgmmaLoad {
  size_t tile_count = 0;
  bool is_a_transposed = false;
  bool is_b_transposed = false;
};

// The sources are the fragments of A, B and C, then scale-d.
struct WgmmaProduct {
  Multiplication multiplication;
  uint32_t a_sign_bits = 0;  // Those to invert. Negating either factor is the same.
};

// The hardware reads these operands from one lane.
uint64_t read_uniform_operand(Warp& warp, const Instruction& instruction, Register operand,
                              std::string_view name) {
  const uint64_t value = warp.read_lane(operand, 0);
  for (int lane = 1; lane < kLaneCount; ++lane) {
    if (warp.read_lane(operand, lane) == value) continue;
    warp.report_violation(
        instruction, FindingKind::invalid_operand, WarpMask{1} << lane,
        fmt::format("wgmma's {} must be the same in all lanes, but is {:#x} in lane 0 and {:#x} in lane {}",
                    name, value, warp.read_lane(operand, lane), lane));
    break;
  }
  return value;
}

void execute_wgmma_load(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& load = instruction.get_details<WgmmaLoad>();
  const AsyncId async_id = warp.create_async_id();
  Fragment* const fragments = &warp.get_row(instruction.destinations[0]);
  if (instruction.sources.size() == 2) {
    const uint64_t descriptor =
        read_uniform_operand(warp, instruction, instruction.sources[1], "descriptor of A");
    const size_t first_tile = warp.block_warp_index % kWarpgroupWarpCount * 2;
    load_shared_tiles(warp, instruction, {descriptor, first_tile, 2, load.is_a_transposed}, async_id,
                      fragments + 2 * load.tile_count);
  }
  const uint64_t descriptor =
      read_uniform_operand(warp, instruction, instruction.sources[0], "descriptor of B");
  load_shared_tiles(warp, instruction, {descriptor, 0, load.tile_count, load.is_b_transposed}, async_id,
                    fragments);
  // Lane 0 is charged with the reads, and every lane waits.
  warp.enqueue_async(AsyncQueue::matrix, async_id, lanes);
}

void execute_wgmma_product(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& product = instruction.get_details<WgmmaProduct>();
  alignas(64) Fragment a[kAFragmentCount];
  const std::array<const Fragment*, kAFragmentCount> a_rows{a, a + 1, a + 2, a + 3};
  for (size_t i = 0; i < kAFragmentCount; ++i) {
    a[i] = warp.get_row(instruction.sources[i]);
    for (uint32_t& word : a[i]) word ^= product.a_sign_bits;
  }
  std::array<const Fragment*, 2 * kMaxTileCount> b_rows;
  const size_t b_count = instruction.sources.size() - kAFragmentCount - instruction.destinations.size() - 1;
  for (size_t i = 0; i < b_count; ++i) b_rows[i] = &warp.get_row(instruction.sources[kAFragmentCount + i]);

  const bool keeps_accumulator =
      read_uniform_operand(warp, instruction, instruction.sources.back(), "scale-d") != 0;
  std::array<Fragment*, 4 * kMaxTileCount> accumulator_rows;
  const auto accumulators = std::span(accumulator_rows).first(instruction.destinations.size());
  for (size_t i = 0; i < accumulators.size(); ++i) {
    accumulators[i] = &warp.get_row(instruction.destinations[i]);
    if (!keeps_accumulator) accumulators[i]->fill(0);
  }
  product.multiplication.multiply_operands(
      {a_rows, std::span(b_rows).first(b_count), accumulators, accumulators});
  if (warp.is_recorded()) {
    static constexpr SourceLaneTable kSourceLanes =
        tabulate_source_lanes([](size_t lane) { return LaneMask{0xf} << lane / 4 * 4 | 1; });
    warp.emit_collective(instruction, CollectiveKind::matrix_multiply, lanes, kFullMask, kSourceLanes.data());
  }
}

void execute_wgmma_commit(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  check_whole_warp(warp, instruction, lanes);
  warp.commit_async_group(AsyncQueue::matrix, lanes);
}

void execute_wgmma_wait(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  check_whole_warp(warp, instruction, lanes);
  warp.wait_for_async_groups(instruction, AsyncQueue::matrix, instruction.immediate, lanes);
}

// Whether the literal at `index` is `true_value`. Its only other value is `false_value`.
bool decode_flag(Decoder& decoder, size_t index, int64_t false_value, int64_t true_value) {
  const auto value = static_cast<int64_t>(decoder.decode_integer(index));
  if (value != false_value && value != true_value)
    decoder.reject_statement(
        fmt::format("operand {} is {}, not {} or {}", index, value, false_value, true_value));
  return value == true_value;
}

void decode_wgmma_multiplication(Decoder& decoder) {
  decoder.require_supported(!decoder.take_modifier("sp"), "sparse matrices are not implemented");
  const MatrixShape shape = take_matrix_shape(decoder);
  const MatrixType accumulator_type = take_matrix_type(decoder);
  WgmmaProduct product{{take_matrix_type(decoder), take_matrix_type(decoder), accumulator_type}};
  WgmmaLoad load{shape.n / kFragmentRowCount};
  product.multiplication.decode_arithmetic(decoder, MatrixInstruction::wgmma);
  const size_t factor_bytes = get_element_bytes(product.multiplication.a_type);
  decoder.require_supported(shape.m == 64 && shape.n % kFragmentRowCount == 0 && load.tile_count >= 1 &&
                                load.tile_count <= kMaxTileCount && shape.k * factor_bytes == 32 &&
                                accumulator_type != MatrixType::f64,
                            "this shape does not exist for its types");

  const Operand& a = decoder.get_operand(1);
  const bool is_a_shared = a.kind != Operand::Kind::vector || a.elements.size() == 1;
  const size_t b_count = 2 * load.tile_count;
  const std::span<const Register> tile_rows = decoder.get_builder()
                                                  .get_tile_rows(2 * kMaxTileCount + kAFragmentCount)
                                                  .first(b_count + (is_a_shared ? kAFragmentCount : 0));
  std::vector descriptors{decoder.decode_source(2, get_untyped(64))};
  std::vector<Register> sources;
  if (is_a_shared) {
    descriptors.append_range(decoder.decode_sources(1, get_untyped(64), 1));
    // Tiles are loaded row by row, and multiplied in the order of depth.
    sources.assign_range(tile_rows.last(kAFragmentCount));
    std::swap(sources[1], sources[2]);
  } else {
    sources = decoder.decode_sources(1, get_untyped(32), kAFragmentCount);
  }
  if (accumulator_type != MatrixType::s32 && decode_flag(decoder, 4, 1, -1) != decode_flag(decoder, 5, 1, -1))
    product.a_sign_bits = factor_bytes == 1 ? 0x80808080 : factor_bytes == 2 ? 0x80008000 : 0x80000000;
  if (factor_bytes == 2) {
    load.is_a_transposed = is_a_shared && decode_flag(decoder, 6, 0, 1);
    load.is_b_transposed = decode_flag(decoder, is_a_shared ? 7 : 6, 0, 1);
  }
  const std::vector<Register> accumulators =
      decoder.decode_destinations(0, get_untyped(32), count_registers(accumulator_type, 16 * shape.n));
  sources.append_range(tile_rows.first(b_count));
  sources.append_range(accumulators);
  sources.push_back(decoder.decode_source(3, kPredicateType));

  Instruction& loading =
      emit_warp_instruction(decoder, execute_wgmma_load, {tile_rows.begin(), tile_rows.end()}, descriptors);
  loading.details = std::make_shared<WgmmaLoad>(load);
  loading.flow = make_move_flow(0b11);
  Instruction& multiplying = emit_warp_instruction(decoder, execute_wgmma_product, accumulators, sources);
  multiplying.details = std::make_shared<WgmmaProduct>(product);
  multiplying.flow =
      product.multiplication.describe_flow(kAFragmentCount, b_count, product.a_sign_bits != 0, true);
}

}  // namespace

bool decode_wgmma(Decoder& decoder) {
  decoder.require_supported(decoder.get_target().generation == 90, "it exists only on sm90");
  take_warp_modifiers(decoder);
  if (decoder.take_modifier("mma_async")) {
    decode_wgmma_multiplication(decoder);
  } else if (decoder.take_modifier("commit_group")) {
    emit_warp_instruction(decoder, execute_wgmma_commit, {}, {});
  } else if (decoder.take_modifier("wait_group")) {
    emit_warp_instruction(decoder, execute_wgmma_wait, {}, {}, decoder.decode_integer(0));
  } else {
    decoder.require_supported(decoder.take_modifier("fence"));
  }
  return true;
}

}  // namespace lanecheck::emulator::ptx
