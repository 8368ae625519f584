// Scalar, global, flat, scratch, buffer and LDS accesses. Each is a calculation of addresses, and then one of
// the engine's loads, stores or atomics.
#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// A wave issues its accesses in order, so a store does not race with the wave's other instructions.
void execute_wave_order(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, warp.launched_lanes, warp.launched_lanes);
}

LANECHECK_SIMD void execute_first_lane_broadcast(Warp& warp, const Instruction& instruction,
                                                 WarpMask /*lanes*/) {
  for (const auto [destination, source] : std::views::zip(instruction.destinations, instruction.sources))
    warp.get_row(destination).fill(warp.get_row(source)[0]);
}

// Each 16 lanes have loaded 64 bits each, which form rows of 16 elements. Lane n receives column n.
// `immediate` is the size of an element in bytes.
void execute_transposition(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto element_bytes = static_cast<int>(instruction.immediate);
  std::array<Row<uint32_t>, 2> results{};
  for (int lane = 0; lane < kLaneCount; ++lane) {
    for (int byte = 0; byte < 8; ++byte) {
      const int offset = (byte / element_bytes * 16 + lane % 16) * element_bytes + byte % element_bytes;
      const uint32_t word = warp.get_row(instruction.sources[offset / 4 % 2])[lane / 16 * 16 + offset / 8];
      results[byte / 4][lane] |= (word >> offset % 4 * 8 & 0xff) << byte % 4 * 8;
    }
  }
  for (const int word : {0, 1}) warp.write_row(instruction.destinations[word], results[word], lanes);
}

struct BufferAccess {
  uint32_t offset;
  uint32_t bytes;
  bool is_indexed;
  bool is_rdna;
};

// The sources are the descriptor's four words, the scalar offset, the index, the vector offset and EXEC. The
// destinations are the addresses and masks of active lanes: those that are partly or wholly out of range,
// those that are wholly in range, and for each word but the last those of the first kind that have it in
// range.
LANECHECK_SIMD void execute_buffer_address(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const auto& access = instruction.get_details<BufferAccess>();
  const auto read_word = [&](size_t index) { return warp.get_row(instruction.sources[index])[0]; };
  const uint32_t stride = read_word(1) >> 16 & 0x3fff;
  const uint64_t record_count = read_word(2);
  const uint32_t scalar_offset = read_word(4);
  const WarpMask active_lanes = read_word(7);
  const bool is_swizzled = read_word(1) >> 31 != 0 || (access.is_rdna && read_word(1) >> 30 != 0);
  if (active_lanes != 0 && (is_swizzled || (read_word(3) >> 23 & 1) != 0)) {
    warp.report_violation(
        instruction, FindingKind::invalid_operand, active_lanes,
        "the emulator does not support a buffer descriptor with swizzling or ADD_TID_ENABLE");
  }

  // A word is in range if its index and the offset of its first byte are below these.
  int64_t index_limit = INT64_MAX;
  int64_t offset_limit = INT64_MAX;
  const int64_t word_bytes = std::min(access.bytes, 4U);
  const uint32_t range_mode = access.is_rdna                     ? read_word(3) >> 28 & 3
                              : access.is_indexed && stride != 0 ? 1
                                                                 : 3;
  if (range_mode <= 1 || record_count == 0) index_limit = static_cast<int64_t>(record_count);
  if (range_mode == 0) offset_limit = stride - word_bytes + 1;
  if (range_mode == 3)
    offset_limit = static_cast<int64_t>(record_count) - (access.is_rdna ? scalar_offset + word_bytes - 1 : 0);

  const Address base = (Address{read_word(1) & 0xffff} << 32 | read_word(0)) + scalar_offset;
  const Row<uint32_t>& indices = warp.get_row(instruction.sources[5]);
  const Row<uint32_t>& vector_offsets = warp.get_row(instruction.sources[6]);
  Row<uint64_t>& addresses = warp.get_row<uint64_t>(instruction.destinations[0]);
  for (int lane = 0; lane < kLaneCount; ++lane)
    addresses[lane] = base + (indices[lane] * stride + vector_offsets[lane] + access.offset);
  const auto find_lanes_in_range = [&](int64_t word) {
    if (index_limit == 0 || offset_limit <= 4 * word) return WarpMask{0};
    const auto max_index = static_cast<uint32_t>(std::min<int64_t>(index_limit - 1, UINT32_MAX));
    const auto max_offset = static_cast<uint32_t>(std::min<int64_t>(offset_limit - 1 - 4 * word, UINT32_MAX));
    WarpMask lanes = 0;
    for (uint32_t lane = 0; lane < kLaneCount; ++lane)
      lanes |= (WarpMask{indices[lane] <= max_index} &
                WarpMask{vector_offsets[lane] + access.offset <= max_offset})
               << lane;
    return lanes & active_lanes;
  };
  const std::span<const Register> masks = instruction.destinations.subspan(1);
  const int64_t last_word = std::ssize(masks) - 2;
  const WarpMask inside_lanes = find_lanes_in_range(last_word);
  const WarpMask other_lanes = active_lanes & ~inside_lanes;
  warp.get_row(masks[0]).fill(other_lanes);
  warp.get_row(masks[1]).fill(inside_lanes);
  for (int64_t word = 0; word < last_word; ++word)
    warp.get_row(masks[2 + word]).fill(other_lanes != 0 ? other_lanes & find_lanes_in_range(word) : 0);
}

class AccessLowering {
 public:
  AccessLowering(Decoder& decoder, const MemoryOperation& operation)
      : decoder_(decoder),
        builder_(decoder.get_builder()),
        operation_(operation),
        order_(take_memory_order()),
        offset_(decoder.take_integer("offset").value_or(0)) {}

  void lower_statement() {
    const bool is_load = operation_.kind == AccessKind::load;
    const bool is_global = get_space() == StateSpace::generic;
    if (operation_.unit == Unit::scalar) {
      lower_scalar_load();
    } else {
      const bool orders_wave = (!is_load && operation_.unit != Unit::scratch) || operation_.loads_into_shared;
      if (orders_wave) builder_.append_instruction(execute_wave_order, {}, {});
      for (int half = 0; half < decoder_.count_halves(); ++half) {
        decoder_.select_half(half);
        lower_half();
      }
      if (orders_wave) builder_.append_instruction(execute_wave_order, {}, {});
    }
    if (is_global && !is_load) builder_.declare_global_write();
    if (order_ == MemoryOrder::weak) return;
    Program& program = builder_.get_program();
    if (is_global) program.has_strong_accesses = true;
    if (operation_.kind == AccessKind::store)
      program.info.depends_on_schedule = true;  // It may race with no finding.
    // It may be polling.
    if (operation_.destination != nullptr)
      builder_.append_instruction(execute_yield, {}, {}).changes_control_flow = true;
  }

 private:
  using Unit = MemoryOperation::Unit;

  // Some words of some lanes. `guard` has 0 bits for all active lanes.
  struct Transfer {
    AddressOperand address;
    int first_word;  // Among the registers.
    int bytes;
    Register guard{};
  };

  StateSpace get_space() const {
    // The arguments are in a window of the generic space.
    return operation_.unit == Unit::shared    ? StateSpace::shared
           : operation_.unit == Unit::scratch ? StateSpace::local
                                              : StateSpace::generic;
  }

  // gfx11 has no modifier for a releasing store, which directly follows the wait for earlier stores.
  bool follows_store_wait() const {
    for (const Statement& statement :
         decoder_.list_statements().first(decoder_.get_statement_index()) | std::views::reverse) {
      if (is_store_wait(statement)) return true;
      if (!statement.mnemonic.starts_with("s_wait") && statement.mnemonic != "s_delay_alu") break;
    }
    return false;
  }

  // Machine code has no memory orders. An access that bypasses a cache, other than for streaming, counts as
  // strong. On CDNA the release is the write-back before it.
  MemoryOrder take_memory_order() {
    bool is_coherent = false;
    bool is_streaming = false;
    for (const char* name : {"glc", "dlc", "sc0", "sc1", "scope"}) is_coherent |= decoder_.take_flag(name);
    for (const char* name : {"slc", "nt", "th"}) is_streaming |= decoder_.take_flag(name);
    const MemoryOrder strong_order =
        builder_.waits_for_stores() ? MemoryOrder::release : MemoryOrder::relaxed;
    if (operation_.kind == AccessKind::atomic)
      return operation_.unit == Unit::shared ? MemoryOrder::release : strong_order;
    if (get_space() != StateSpace::generic || is_streaming) return MemoryOrder::weak;
    if (operation_.kind == AccessKind::load) return is_coherent ? MemoryOrder::relaxed : MemoryOrder::weak;
    return is_coherent || (decoder_.get_target().generation < 0x1200 && follows_store_wait())
               ? strong_order
               : MemoryOrder::weak;
  }

  Register read_word(const Operand* operand, int word = 0) {
    return operand != nullptr ? decoder_.read_operand(*operand, word) : decoder_.make_constant(0);
  }

  Register emit_global_address(const Operand* base, Register offset) {
    return decoder_.emit_temporary(vectorise([](uint32_t low, uint32_t high, uint32_t bytes) {
                                     return (low | uint64_t{high} << 32) + bytes;
                                   }),
                                   {read_word(base, 0), read_word(base, 1), offset}, {}, 0, 64);
  }

  Instruction& emit_access(Handler handler, const std::vector<Register>& destinations,
                           std::vector<Register> data, const Transfer& transfer, StateSpace space,
                           AccessKind kind) {
    data.insert(data.begin(), transfer.address.base);
    Instruction& access =
        decoder_.emit_instruction(handler, destinations, data, make_move_flow(1), transfer.address.offset);
    if (transfer.guard.bits != 0) access.guard = transfer.guard;
    const auto bytes = static_cast<uint32_t>(transfer.bytes);
    // Vector accesses need no alignment.
    const uint32_t alignment = kind == AccessKind::atomic        ? bytes
                               : operation_.unit == Unit::scalar ? std::min(bytes, 4U)
                                                                 : 1;
    access.details = std::make_shared<AccessRequest>(
        AccessRequest{.space = space, .kind = kind, .bytes = bytes, .alignment = alignment, .order = order_});
    return access;
  }

  void emit_load(const Transfer& transfer, std::span<const Register> rows) {
    emit_access(get_load_handler(std::min(transfer.bytes, 4) * 8, operation_.is_signed),
                select_words(transfer, rows), {}, transfer, get_space(), AccessKind::load);
  }

  void emit_store(const Transfer& transfer, std::span<const Register> rows, StateSpace space) {
    const std::vector<Register> words = select_words(transfer, rows);
    emit_access(get_store_handler(std::min(transfer.bytes, 4) * 8, words.size()), {}, words, transfer, space,
                AccessKind::store);
  }

  static std::vector<Register> select_words(const Transfer& transfer, std::span<const Register> rows) {
    return {std::from_range, rows.subspan(transfer.first_word, (transfer.bytes + 3) / 4)};
  }

  std::vector<Register> allocate_rows(int count) {
    std::vector<Register> rows(count);
    for (Register& row : rows) row = decoder_.allocate_temporary();
    return rows;
  }

  std::vector<Register> get_destination_rows(int count) {
    if (operation_.destination == nullptr) return allocate_rows(count);
    std::vector<Register> rows(count);
    for (int word = 0; word < count; ++word)
      rows[word] = decoder_.write_operand(*operation_.destination, word);
    return rows;
  }

  void lower_scalar_load() {
    decoder_.select_scalar_unit();
    const Operand* scalar_offset = operation_.scalar_offset;
    const bool is_constant = scalar_offset != nullptr && scalar_offset->is_constant();
    const Register base =
        emit_global_address(operation_.scalar_address, read_word(is_constant ? nullptr : scalar_offset));
    const std::vector<Register> rows = allocate_rows(operation_.count_words());
    emit_load({{base, offset_ + (is_constant ? scalar_offset->integer : 0)},
               0,
               operation_.bytes,
               decoder_.make_constant(1)},
              rows);
    decoder_.emit_instruction(execute_first_lane_broadcast, get_destination_rows(operation_.count_words()),
                              rows, make_move_flow());
  }

  // Sets `outside_mask` to the active lanes that the first transfer omits.
  std::vector<Transfer> plan_buffer_transfers(Register& outside_mask) {
    const bool is_indexed = decoder_.take_flag("idxen");
    const bool has_offset = decoder_.take_flag("offen");
    const bool is_atomic = operation_.kind == AccessKind::atomic;
    std::vector<Register> results = allocate_rows(is_atomic ? 2 : operation_.count_words() + 1);
    const Register address = *results.insert(results.begin(), decoder_.allocate_temporary(64));
    const Operand* descriptor = operation_.scalar_address;
    Instruction& instruction = decoder_.emit_instruction(
        execute_buffer_address, results,
        {read_word(descriptor, 0), read_word(descriptor, 1), read_word(descriptor, 2),
         read_word(descriptor, 3), read_word(operation_.scalar_offset),
         read_word(is_indexed ? operation_.vector_address : nullptr),
         read_word(has_offset ? operation_.vector_address : nullptr, is_indexed ? 1 : 0),
         builder_.get_register_row(kExec + decoder_.get_half())});
    instruction.guard = {};
    instruction.details =
        std::make_shared<BufferAccess>(offset_, operation_.bytes, is_indexed, decoder_.is_rdna());
    outside_mask = results[1];
    std::vector<Transfer> transfers{{{address}, 0, operation_.bytes, results[2]}};
    for (int word = 0; word + 3 < std::ssize(results); ++word)
      transfers.push_back({{address, uint64_t{4} * word}, word, 4, results[3 + word]});
    return transfers;
  }

  std::vector<Transfer> plan_transfers(Register& outside_mask) {
    if (operation_.unit == Unit::buffer) return plan_buffer_transfers(outside_mask);
    Register base = read_word(operation_.vector_address);
    if (operation_.offset_scale != 0) {
      const auto make_transfer = [&](const char* name, int first_word) -> Transfer {
        const uint64_t count = decoder_.take_integer(name).value_or(0);
        return {{base, count * operation_.offset_scale * operation_.bytes}, first_word, operation_.bytes};
      };
      return {make_transfer("offset0", 0), make_transfer("offset1", operation_.count_words())};
    }
    if (get_space() == StateSpace::generic) {
      base = operation_.scalar_address != nullptr
                 ? emit_global_address(operation_.scalar_address, base)
                 : emit_global_address(operation_.vector_address, decoder_.make_constant(0));
    } else if (operation_.scalar_address != nullptr) {
      base = decoder_.emit_temporary(vectorise([](uint32_t a, uint32_t b) { return a + b; }),
                                     {base, read_word(operation_.scalar_address)});
    }
    return {{{base, offset_}, 0, operation_.bytes}};
  }

  void lower_half() {
    Register outside_mask;
    const std::vector<Transfer> transfers = plan_transfers(outside_mask);
    if (operation_.kind == AccessKind::store) return lower_store(transfers);
    if (operation_.kind == AccessKind::atomic) return lower_atomic(transfers[0], outside_mask);
    const bool is_direct = operation_.part == Operand::Part::whole && operation_.transposed_bits == 0;
    const int word_count = operation_.count_words() * (operation_.offset_scale != 0 ? 2 : 1);
    const std::vector<Register> rows =
        is_direct ? get_destination_rows(word_count) : allocate_rows(word_count);
    for (const Register row : rows) emit_zero_fill(row, outside_mask);
    for (const Transfer& transfer : transfers) emit_load(transfer, rows);
    if (operation_.loads_into_shared) {
      store_in_shared(rows);
    } else if (operation_.transposed_bits != 0) {
      decoder_.lower_evidence(Evidence::assumed);
      decoder_.emit_instruction(execute_transposition, get_destination_rows(2), rows, make_move_flow(),
                                operation_.transposed_bits / 8);
    } else if (!is_direct) {
      const Register destination = get_destination_rows(1)[0];
      emit_insertion(decoder_, destination, destination, rows[0],
                     {operation_.part == Operand::Part::high ? 16U : 0, 16});
    }
  }

  // A buffer gives 0 to the lanes of `mask`, which has 0 bits for any other access.
  void emit_zero_fill(Register row, Register mask) {
    if (mask.bits == 0) return;
    decoder_
        .emit_instruction(execute_copy, {row}, {decoder_.make_constant(0, static_cast<int>(row.bits))},
                          make_move_flow())
        .guard = mask;
  }

  void store_in_shared(std::span<const Register> rows) {
    decoder_.take_flag("lds");
    const uint32_t address_mask = decoder_.get_target().generation == 0x950 ? 0x3ffff : 0xffff;
    const Register base = decoder_.emit_temporary(
        vectorise([](uint32_t m0, uint32_t mask, uint32_t lane, uint32_t stride) {
          return (m0 & mask) + lane * stride;
        }),
        {builder_.get_register_row(kM0), decoder_.make_constant(address_mask), decoder_.get_lane_indices(),
         decoder_.make_constant(operation_.bytes > 4 ? 16 : 4)});
    emit_store({{base, offset_}, 0, std::max(operation_.bytes, 4)}, rows, StateSpace::shared);
  }

  void lower_store(std::span<const Transfer> transfers) {
    std::vector<Register> rows;
    for (const Operand* data : operation_.data) {
      for (int word = 0; data != nullptr && word < operation_.count_words(); ++word)
        rows.push_back(read_word(data, word));
    }
    if (operation_.part == Operand::Part::high) rows[0] = emit_extraction(decoder_, rows[0], {16, 16}, false);
    for (const Transfer& transfer : transfers) emit_store(transfer, rows, get_space());
  }

  void lower_atomic(const Transfer& transfer, Register outside_mask) {
    const int word_count = operation_.count_words();
    const auto read_value = [&](const Operand* operand, int first_word) {
      const Register low = read_word(operand, first_word);
      return word_count == 2 ? emit_join(decoder_, low, read_word(operand, first_word + 1)) : low;
    };
    std::vector values{read_value(operation_.data[0], 0)};
    if (operation_.atomic_operation == AtomicOperation::compare_and_swap) {
      const Register second = operation_.data[1] != nullptr ? read_value(operation_.data[1], 0)
                                                            : read_value(operation_.data[0], word_count);
      // Only CDNA's LDS instruction has the compared value first, as the engine does.
      values.insert(
          decoder_.get_statement().mnemonic.starts_with("ds_cmpst_") ? values.end() : values.begin(), second);
    }
    std::vector<Register> results;
    if (operation_.destination != nullptr) {
      results.push_back(decoder_.allocate_temporary(32 * word_count));
      emit_zero_fill(results[0], outside_mask);
    }
    Instruction& atomic =
        emit_access(execute_atomic, results, values, transfer, get_space(), AccessKind::atomic);
    const AtomicType type{operation_.atomic_kind, operation_.bytes * 8};
    atomic.details =
        std::make_shared<AtomicUpdate>(atomic.get_details<AccessRequest>(), operation_.atomic_operation, type,
                                       1, /*flushes_in_global_memory=*/false);
    const bool is_float_sum = type.is_float() && operation_.atomic_operation == AtomicOperation::add;
    atomic.flow = {};
    if (is_float_sum && type.kind != AtomicType::Kind::f64) {
      const DType half_type = type.kind == AtomicType::Kind::f16 ? DType::f16 : DType::bf16;
      atomic.flow = {.kind = FlowKind::float_atomic_add,
                     .atomic_type = type.kind == AtomicType::Kind::f32 ? DType::f32 : half_type,
                     .control_sources = 1};
    }
    if (type.is_float()) decoder_.lower_evidence(Evidence::assumed);  // Subnormals and NaNs.
    const bool is_exchange = operation_.atomic_operation == AtomicOperation::exchange ||
                             operation_.atomic_operation == AtomicOperation::compare_and_swap;
    if (!results.empty() || is_float_sum || is_exchange)
      builder_.get_program().info.depends_on_schedule = true;
    if (results.empty()) return;
    if (word_count == 2) return emit_split(decoder_, *operation_.destination, results[0]);
    decoder_.emit_move(decoder_.write_operand(*operation_.destination), results[0]);
  }

  Decoder& decoder_;
  ProgramBuilder& builder_;
  const MemoryOperation& operation_;
  const MemoryOrder order_;
  const uint64_t offset_;
};

}  // namespace

void decode_memory_operation(Decoder& decoder) {
  const std::optional<MemoryOperation> operation = describe_memory_operation(decoder.get_statement());
  if (!operation) decoder.reject_statement();
  AccessLowering(decoder, *operation).lower_statement();
}

}  // namespace lanecheck::emulator::amdgcn
