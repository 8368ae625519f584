// Barriers in shared memory, which count arrivals and the bytes of asynchronous copies.
#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

// The layout is opaque to kernels, so this one need not be the hardware's.
struct MbarrierState {
  static constexpr uint64_t kValidTag = 2;  // No poison byte starts with these bits.
  static constexpr uint64_t kMaxCount = (1 << 20) - 1;

  uint64_t pending_count : 20;
  uint64_t expected_count : 20;
  int64_t transaction_bytes : 21;
  uint64_t parity : 1;
  uint64_t tag : 2;
};
static_assert(sizeof(MbarrierState) == 8);

// One mbarrier, as some lanes of a warp use it.
class Mbarrier {
 public:
  Mbarrier(Warp& warp, const Instruction& instruction, WarpMask lanes, StateSpace space, Address address)
      : warp_(warp), instruction_(instruction), lanes_(lanes), object_(warp.translate_shared(address)) {
    // Its updates do not race with each other, only with its initialisation.
    const AccessRequest request{.space = space,
                                .kind = AccessKind::load,
                                .bytes = 8,
                                .alignment = 8,
                                .order = MemoryOrder::relaxed,
                                .is_control = true};
    const bool is_shared = space == StateSpace::shared || (address & ~kWindowOffsetMask) == kSharedWindow;
    if (is_shared)
      std::memcpy(&state_, warp.resolve_range(instruction, request, find_first_lane(lanes), address),
                  sizeof state_);
    if (!is_valid() || (object_ & kSharedOffsetMask) + sizeof state_ > warp.block.shared_memory.size())
      report_misuse("its address is not that of an initialised mbarrier");
  }

  bool get_parity() const { return state_.parity != 0; }
  SyncObject get_object() const { return object_; }

  void add_transaction_bytes(int64_t bytes) {
    state_.transaction_bytes += bytes;
    store_state();
  }

  void add_arrivals(uint64_t count, bool drops_arrivals) {
    if (!is_valid()) return;
    if (count > state_.pending_count)
      return report_misuse(fmt::format("it adds {} arrivals, but the phase expects only {} more", count,
                                       uint64_t{state_.pending_count}));
    state_.pending_count -= count;
    if (drops_arrivals) state_.expected_count -= count;
    store_state();
  }

 private:
  bool is_valid() const { return state_.tag == MbarrierState::kValidTag; }

  void store_state() {
    if (!is_valid()) return;
    if (state_.pending_count == 0 && state_.transaction_bytes == 0) {
      state_.parity ^= 1;
      state_.pending_count = state_.expected_count;
      warp_.executor.context.emit_phase_completion(object_);
    }
    std::memcpy(warp_.executor.get_host_pointer(AddressSpace::shared, object_), &state_, sizeof state_);
    warp_.executor.record_progress();
  }

  void report_misuse(std::string_view reason) {
    warp_.report_violation(instruction_, FindingKind::invalid_operand, lanes_,
                           fmt::format("invalid {}: {}", instruction_.statement->format_opcode(), reason));
    warp_.executor.stop_launch();
    state_.tag = 0;
  }

  Warp& warp_;
  const Instruction& instruction_;
  WarpMask lanes_;
  SyncObject object_;
  MbarrierState state_{};
};

struct MbarrierOperation {
  enum class Kind { init, inval, expect_tx, complete_tx, arrive, arrive_drop, test_wait, try_wait };

  Kind kind;
  StateSpace space;
  bool expects_bytes = false;  // For an arrival, the second source is a byte count, not an arrival count.
  bool has_parity = false;
};

// The address is sources[0] plus `immediate`. Calls visitor(lanes, address) for each distinct one.
template <class Visitor>
void for_each_mbarrier(Warp& warp, const Instruction& instruction, WarpMask lanes, Visitor visitor) {
  const Row<Address> addresses = warp.compute_addresses({instruction.sources[0], instruction.immediate});
  while (lanes != 0) {
    const Address address = addresses[find_first_lane(lanes)];
    WarpMask matching_lanes = 0;
    for_each_lane(lanes, [&](int lane) { matching_lanes |= WarpMask{addresses[lane] == address} << lane; });
    visitor(matching_lanes, address);
    lanes &= ~matching_lanes;
  }
}

void execute_mbarrier_init(Warp& warp, const Instruction& instruction, WarpMask all_lanes) {
  const auto& operation = instruction.get_details<MbarrierOperation>();
  for_each_mbarrier(warp, instruction, all_lanes, [&](WarpMask lanes, Address address) {
    const int lane = find_first_lane(lanes);
    const uint64_t count = warp.read_lane(instruction.sources[1], lane);
    if (count == 0 || count > MbarrierState::kMaxCount) {
      return warp.report_violation(
          instruction, FindingKind::invalid_operand, lanes,
          fmt::format("an mbarrier's count must be from 1 to {}, not {}", MbarrierState::kMaxCount, count));
    }
    const MbarrierState state{count, count, 0, 0, MbarrierState::kValidTag};
    const AccessRequest request{.space = operation.space,
                                .kind = AccessKind::store,
                                .bytes = 8,
                                .alignment = 8,
                                .stored_values = reinterpret_cast<const std::byte*>(&state)};
    std::memcpy(warp.resolve_range(instruction, request, lane, address), &state, sizeof state);
  });
}

void execute_mbarrier_update(Warp& warp, const Instruction& instruction, WarpMask all_lanes) {
  using enum MbarrierOperation::Kind;
  const auto& operation = instruction.get_details<MbarrierOperation>();
  for_each_mbarrier(warp, instruction, all_lanes, [&](WarpMask lanes, Address address) {
    Mbarrier mbarrier(warp, instruction, lanes, operation.space, address);
    const bool is_arrival = operation.kind == arrive || operation.kind == arrive_drop;
    if (is_arrival)
      warp.executor.context.emit_release(warp.make_event(instruction, lanes), mbarrier.get_object());
    for_each_lane(lanes, [&](int lane) {
      const auto operand = static_cast<int64_t>(warp.read_lane(instruction.sources[1], lane));
      if (!instruction.destinations.empty())
        warp.write_lane(instruction.destinations[0], lane, mbarrier.get_parity());
      if (!is_arrival || operation.expects_bytes)
        mbarrier.add_transaction_bytes(operation.kind == complete_tx ? -operand : operand);
      if (is_arrival)
        mbarrier.add_arrivals(operation.expects_bytes ? 1 : operand, operation.kind == arrive_drop);
    });
  });
}

// The state that an arrival returns is its phase's parity, so both forms of a wait are the same.
void execute_mbarrier_wait(Warp& warp, const Instruction& instruction, WarpMask all_lanes) {
  WarpMask waiting_lanes = 0;
  for_each_mbarrier(warp, instruction, all_lanes, [&](WarpMask lanes, Address address) {
    const Mbarrier mbarrier(warp, instruction, lanes, instruction.get_details<MbarrierOperation>().space,
                            address);
    for_each_lane(lanes, [&](int lane) {
      const bool is_complete =
          (warp.read_lane(instruction.sources[1], lane) % 2 != 0) != mbarrier.get_parity();
      warp.write_lane(instruction.destinations[0], lane, is_complete);
      waiting_lanes |= WarpMask{!is_complete} << lane;
    });
    if ((lanes & ~waiting_lanes) != 0)
      warp.executor.context.emit_acquire(warp.make_event(instruction, lanes & ~waiting_lanes),
                                         mbarrier.get_object());
  });
  if (waiting_lanes != 0) warp.yield_lanes(instruction);
}

// cp.async.mbarrier.arrive. The second source is 1 with .noinc, else 0.
void execute_copy_arrival(Warp& warp, const Instruction& instruction, WarpMask all_lanes) {
  for_each_mbarrier(warp, instruction, all_lanes, [&](WarpMask lanes, Address address) {
    Mbarrier mbarrier(warp, instruction, lanes, instruction.get_details<MbarrierOperation>().space, address);
    for (Warp::AsyncOperation& copy : warp.async_states[std::to_underlying(AsyncQueue::copy)].operations) {
      if ((copy.untracked_lanes & lanes) != 0)
        warp.executor.context.emit_async_release(copy.id, mbarrier.get_object());
      copy.untracked_lanes &= ~lanes;
    }
    for_each_lane(
        lanes, [&](int lane) { mbarrier.add_arrivals(warp.read_lane(instruction.sources[1], lane), false); });
  });
}

void emit_mbarrier_instruction(Decoder& decoder, Handler handler, const MbarrierOperation& operation,
                               const std::vector<Register>& destinations, Register operand) {
  const AddressOperand address = decoder.decode_address(destinations.size());
  Instruction& instruction =
      decoder.emit_instruction(handler, destinations, {address.base, operand}, address.offset);
  instruction.details = std::make_shared<MbarrierOperation>(operation);
  instruction.changes_control_flow = true;
}

StateSpace take_mbarrier_space(Decoder& decoder) {
  const StateSpace space = decoder.take_state_space();
  decoder.require_supported(space == StateSpace::shared || space == StateSpace::generic,
                            "an mbarrier must be in shared memory");
  decoder.take_modifier("b64");
  return space;
}

bool decode_mbarrier(Decoder& decoder) {
  using enum MbarrierOperation::Kind;
  const std::optional<size_t> choice = decoder.take_choice(
      {"init", "inval", "expect_tx", "complete_tx", "arrive", "arrive_drop", "test_wait", "try_wait"});
  if (!choice) decoder.reject_statement();
  take_memory_order(decoder, MemoryOrder::relaxed);
  decoder.take_modifier("noComplete");
  const MbarrierOperation operation{static_cast<MbarrierOperation::Kind>(*choice),
                                    take_mbarrier_space(decoder), decoder.take_modifier("expect_tx"),
                                    decoder.take_modifier("parity")};
  const Type word = get_untyped(32);
  switch (operation.kind) {
    case inval:
      decoder.decode_address(0);
      break;
    case init:
    case expect_tx:
    case complete_tx:
      emit_mbarrier_instruction(decoder,
                                operation.kind == init ? execute_mbarrier_init : execute_mbarrier_update,
                                operation, {}, decoder.decode_source(1, word));
      break;
    case arrive:
    case arrive_drop:
      emit_mbarrier_instruction(
          decoder, execute_mbarrier_update, operation, {decoder.decode_destination(0, get_untyped(64))},
          decoder.count_operands() > 2 ? decoder.decode_source(2, word) : decoder.make_constant(1, 32));
      break;
    case test_wait:
    case try_wait:
      if (decoder.count_operands() > 3) decoder.decode_source(3, word);  // A time limit.
      emit_mbarrier_instruction(decoder, execute_mbarrier_wait, operation,
                                {decoder.decode_destination(0, kPredicateType)},
                                decoder.decode_source(2, operation.has_parity ? word : get_untyped(64)));
      break;
  }
  return true;
}

bool decode_copy_arrival(Decoder& decoder) {
  if (!decoder.take_modifier("mbarrier")) return false;
  decoder.require_supported(decoder.take_modifier("async") && decoder.take_modifier("arrive"));
  emit_mbarrier_instruction(decoder, execute_copy_arrival,
                            {MbarrierOperation::Kind::arrive, take_mbarrier_space(decoder)}, {},
                            decoder.make_constant(decoder.take_modifier("noinc"), 32));
  return true;
}

// st.async. The sources are the address, the mbarrier's address and the values; the details are both offsets.
void execute_async_store(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& [destination, mbarrier] = instruction.get_details<std::array<AddressOperand, 2>>();
  for_each_lane(lanes, [&](int lane) {
    std::array<std::byte, 32> values{};
    uint32_t bytes = 0;
    for (const Register source : instruction.sources.subspan(2)) {
      const uint64_t value = warp.read_lane(source, lane);
      std::memcpy(&values.at(bytes), &value, instruction.immediate);
      bytes += instruction.immediate;
    }
    const AccessRequest request{StateSpace::shared,     AccessKind::store, bytes,        bytes,
                                warp.create_async_id(), MemoryOrder::weak, values.data()};
    std::memcpy(warp.resolve_range(instruction, request, lane,
                                   warp.read_lane(destination.base, lane) + destination.offset),
                values.data(), bytes);
    complete_transaction(warp, instruction, lane, warp.read_lane(mbarrier.base, lane) + mbarrier.offset,
                         bytes, request.async_id);
  });
}

bool decode_async_store(Decoder& decoder) {
  if (!decoder.take_modifier("async")) return false;
  decoder.take_modifier("weak");
  decoder.take_modifier("shared::cluster");
  decoder.require_supported(decoder.take_modifier("mbarrier::complete_tx::bytes"));
  const size_t element_count = take_vector_size(decoder);
  const Type type = decoder.take_type();
  decoder.require_supported(type.bits >= 32 && element_count * type.bits <= 128, "its type is not supported");
  const std::array addresses{decoder.decode_address(0), decoder.decode_address(2)};
  std::vector<Register> sources{addresses[0].base, addresses[1].base};
  sources.append_range(decoder.decode_sources(1, type, element_count));
  decoder.emit_instruction(execute_async_store, {}, sources, type.bits / 8).details =
      std::make_shared<std::array<AddressOperand, 2>>(addresses);
  return true;
}

}  // namespace

void complete_transaction(Warp& warp, const Instruction& instruction, int lane, Address mbarrier,
                          uint32_t bytes, AsyncId id) {
  if (warp.is_replaying) return;
  Mbarrier barrier(warp, instruction, WarpMask{1} << lane, StateSpace::shared, mbarrier);
  warp.executor.context.emit_async_release(id, barrier.get_object());
  barrier.add_transaction_bytes(-int64_t{bytes});
}

void add_mbarrier_opcodes(OpcodeTable& table) {
  table.insert({{"mbarrier", decode_mbarrier}, {"cp", decode_copy_arrival}, {"st", decode_async_store}});
}

}  // namespace lanecheck::emulator::ptx
