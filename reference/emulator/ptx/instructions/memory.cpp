// Loads, stores, cp.async, fences and conversions of addresses.
#include <algorithm>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kMaxAccessBytes = 32;

// A kernel's parameter that the address names directly, or through a copy of its address.
std::optional<uint64_t> find_parameter_offset(Decoder& decoder, const Operand& address) {
  if (address.kind != Operand::Kind::address) return std::nullopt;
  const Operand& base = decoder.get_builder().find_copied_operand(address.elements[0]);
  const Binding* binding = decoder.get_builder().find_binding(base);
  if (binding == nullptr || binding->space != StateSpace::parameter) return std::nullopt;
  return binding->address + base.value + address.value;
}

// The .param variables of calls live in local memory.
StateSpace take_access_space(Decoder& decoder, size_t address_index) {
  const StateSpace space = decoder.take_state_space();
  const Operand& address = decoder.get_operand(address_index);
  if (address.kind != Operand::Kind::address) return space;
  const Binding* binding = decoder.get_builder().find_binding(address.elements[0]);
  if (binding == nullptr || binding->space == StateSpace::registers) return space;
  return space == StateSpace::generic || space == StateSpace::parameter ? binding->space : space;
}

struct VectorAccess {
  AccessRequest request;
  Type type;
  size_t element_count;
};

VectorAccess take_vector_access(Decoder& decoder, AccessKind kind, size_t address_index) {
  const MemoryOrder order = take_memory_order(decoder, MemoryOrder::weak);
  const StateSpace space = take_access_space(decoder, address_index);
  take_cache_hints(decoder, 2);
  const size_t element_count = take_vector_size(decoder);
  const Type type = decoder.take_type();
  const auto bytes = static_cast<uint32_t>(element_count * type.bits / 8);
  decoder.require_supported(type.bits >= 8 && type.bits <= 64 && bytes <= kMaxAccessBytes,
                            "its type is not supported");
  return {{.space = space, .kind = kind, .bytes = bytes, .alignment = bytes, .order = order},
          type,
          element_count};
}

bool decode_load(Decoder& decoder) {
  const auto [request, type, element_count] = take_vector_access(decoder, AccessKind::load, 1);
  const std::vector<Register> destinations = decoder.decode_destinations(0, type, element_count);
  ProgramBuilder& builder = decoder.get_builder();
  if (std::optional<uint64_t> offset = find_parameter_offset(decoder, decoder.get_operand(1))) {
    decoder.require_supported(
        Region{0, builder.get_program().info.parameter_bytes}.contains(*offset, request.bytes),
        "it reads outside the kernel's parameters");
    for (const Register destination : destinations) {
      decoder.emit_instruction(execute_copy, {destination},
                               {builder.make_constant(ConstantRow::Kind::parameter, *offset, type)});
      *offset += type.bits / 8;
    }
    return true;
  }
  const AddressOperand address = decoder.decode_address(1);
  Instruction& load = decoder.emit_instruction(get_load_handler(type.bits, type.is_signed()), destinations,
                                               {address.base}, address.offset);
  load.details = std::make_shared<AccessRequest>(request);
  load.changes_control_flow = request.order != MemoryOrder::weak;  // It may be polling.
  declare_access(decoder, request, address.base);
  return true;
}

bool decode_store(Decoder& decoder) {
  if (decoder.get_statement().has_modifier("async")) return false;
  const auto [request, type, element_count] = take_vector_access(decoder, AccessKind::store, 0);
  const AddressOperand address = decoder.decode_address(0);
  std::vector<Register> sources = decoder.decode_sources(1, type, element_count);
  sources.insert(sources.begin(), address.base);
  // Strong stores may race without a finding.
  if (request.order != MemoryOrder::weak) decoder.get_builder().get_program().info.depends_on_schedule = true;
  const Handler handler = get_store_handler(type.bits, element_count);
  decoder.emit_instruction(handler, {}, sources, address.offset).details =
      std::make_shared<AccessRequest>(request);
  declare_access(decoder, request, address.base);
  return true;
}

struct AsyncCopy {
  AddressOperand destination;
  AddressOperand source;
  Register source_size;  // In bytes, or a predicate that is true to read nothing.
};

template <uint32_t Bytes>
LANECHECK_SIMD void execute_async_copy(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& copy = instruction.get_details<AsyncCopy>();
  Row<uint32_t> sizes = warp.get_row(copy.source_size);
  for (uint32_t& size : sizes)
    size = copy.source_size.bits == 1 ? (size != 0 ? 0 : Bytes) : std::min(size, Bytes);
  const Row<Address> source_addresses = warp.compute_addresses(copy.source);
  Row<std::array<std::byte, Bytes>> values{};
  Row<std::byte*> pointers;
  for (WarpMask remaining_lanes = lanes; remaining_lanes != 0;) {
    const uint32_t size = sizes[find_first_lane(remaining_lanes)];
    WarpMask size_lanes = 0;
    for (uint32_t lane = 0; lane < kLaneCount; ++lane) size_lanes |= WarpMask{sizes[lane] == size} << lane;
    size_lanes &= remaining_lanes;
    remaining_lanes &= ~size_lanes;
    if (size == 0) continue;
    warp.resolve_access(instruction, {StateSpace::global, AccessKind::load, size, Bytes}, size_lanes,
                        source_addresses, pointers);
    for_each_lane(size_lanes, [&](int lane) {
      if (size == Bytes) {
        std::memcpy(&values[lane], pointers[lane], Bytes);
      } else {
        std::memcpy(&values[lane], pointers[lane], size);
      }
    });
  }
  const AsyncId id = warp.create_async_id();
  warp.resolve_access(
      instruction,
      {StateSpace::shared, AccessKind::store, Bytes, Bytes, id, MemoryOrder::weak, values[0].data()}, lanes,
      warp.compute_addresses(copy.destination), pointers);
  for_each_lane(lanes, [&](int lane) { std::memcpy(pointers[lane], &values[lane], Bytes); });
  warp.enqueue_async(AsyncQueue::copy, id, lanes);
}

void execute_commit_copies(Warp& warp, const Instruction& /*instruction*/, WarpMask lanes) {
  warp.commit_async_group(AsyncQueue::copy, lanes);
}

void execute_wait_for_copies(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.wait_for_async_groups(instruction, AsyncQueue::copy, instruction.immediate, lanes);
}

bool decode_async_copy(Decoder& decoder) {
  const Statement& statement = decoder.get_statement();
  if (statement.has_modifier("bulk") || statement.has_modifier("mbarrier") || !decoder.take_modifier("async"))
    return false;
  if (const std::optional<size_t> choice = decoder.take_choice({"commit_group", "wait_all", "wait_group"})) {
    if (choice != 2) decoder.emit_instruction(execute_commit_copies, {}, {});
    if (choice != 0)
      decoder.emit_instruction(execute_wait_for_copies, {}, {}, choice == 2 ? decoder.decode_integer(0) : 0);
    return true;
  }
  decoder.require_supported(decoder.take_state_space() == StateSpace::shared &&
                            decoder.take_state_space() == StateSpace::global);
  const uint64_t bytes = decoder.decode_integer(2);
  decoder.require_supported(bytes == 4 || bytes == 8 || bytes == 16, "its size is not 4, 8 or 16");
  const size_t policy_index = decoder.count_operands() - (statement.has_modifier("L2::cache_hint") ? 1 : 0);
  take_cache_hints(decoder, policy_index);
  AsyncCopy copy{decoder.decode_address(0), decoder.decode_address(1), decoder.make_constant(bytes, 32)};
  if (policy_index == 4) {
    const Binding* binding = decoder.get_builder().find_binding(decoder.get_operand(3));
    const bool is_predicate = binding != nullptr && binding->row.bits == 1;
    copy.source_size = decoder.decode_source(3, is_predicate ? kPredicateType : get_untyped(32));
  }
  const Handler handler = bytes == 4   ? execute_async_copy<4>
                          : bytes == 8 ? execute_async_copy<8>
                                       : execute_async_copy<16>;
  decoder.emit_instruction(handler, {}, {copy.source.base, copy.destination.base, copy.source_size}).details =
      std::make_shared<AsyncCopy>(copy);
  declare_access(decoder, {StateSpace::global, AccessKind::load, 0, 0}, copy.source.base);
  return true;
}

bool decode_fence(Decoder& decoder) {
  // The emulator has one view of memory, so it does not check fences between proxies.
  if (decoder.take_choice({"proxy", "mbarrier_init"}) || decoder.take_prefixed("sync_restrict")) {
    while (decoder.take_prefixed("")) {
    }
    if (decoder.count_operands() > 0) decoder.get_operand(decoder.count_operands() - 1);
    return true;
  }
  decoder.take_choice({"sc", "acq_rel", "acquire", "release"});
  const std::optional<size_t> scope = decoder.take_choice({"cta", "cluster", "gpu", "gl", "sys"});
  decoder.require_supported(scope.has_value(), "it has no scope");
  decoder.emit_instruction(execute_fence, {}, {},
                           std::to_underlying(scope == 0 ? FenceScope::block : FenceScope::device));
  return true;
}

Address get_window(StateSpace space) {
  if (space == StateSpace::shared) return kSharedWindow;
  return space == StateSpace::local ? kLocalWindow : space == StateSpace::parameter ? kParameterWindow : 0;
}

// The result is sources[0] and sources[1], plus `immediate`.
LANECHECK_SIMD void execute_rebase(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  Row<Address> addresses = warp.compute_addresses({instruction.sources[0]});
  const Address kept_bits = warp.read_lane(instruction.sources[1], 0);
  for (Address& address : addresses) address = (address & kept_bits) + instruction.immediate;
  warp.write_row(instruction.destinations[0], addresses, lanes);
}

bool decode_convert_address(Decoder& decoder) {
  const bool is_from_generic = decoder.take_modifier("to");
  const Address window = get_window(decoder.take_state_space());
  const Type type = decoder.take_type();
  decoder.require_supported(type.bits == 64, "generic addresses have 64 bits");
  const Register source = decoder.decode_source(1, type);
  const Register destination = decoder.decode_destination(0, type);
  if (window == 0) {
    decoder.emit_instruction(execute_copy, {destination}, {source});
  } else {
    decoder.emit_instruction(execute_rebase, {destination}, {source, decoder.make_constant(UINT32_MAX, 64)},
                             is_from_generic ? 0 : window);
  }
  return true;
}

template <Address (*Function)(const Warp& warp, Address address, uint64_t operand)>
void execute_address_query(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  for_each_lane(lanes, [&](int lane) {
    warp.write_lane(instruction.destinations[0], lane,
                    Function(warp, warp.read_lane(instruction.sources[0], lane),
                             warp.read_lane(instruction.sources[1], lane)));
  });
}

Address is_in_window(const Warp& /*warp*/, Address address, uint64_t window) {
  return (address & ~kWindowOffsetMask) == window;
}

Address get_block_rank(const Warp& /*warp*/, Address address, uint64_t /*operand*/) {
  return (address & UINT32_MAX) >> kSharedRankShift;
}

Address is_in_own_block(const Warp& warp, Address address, uint64_t window) {
  return is_in_window(warp, address, window) != 0 &&
         get_block_rank(warp, address, 0) == warp.block.cluster_rank;
}

Address map_to_block(const Warp& /*warp*/, Address address, uint64_t rank) {
  return (address & (~kWindowOffsetMask | kSharedOffsetMask)) | (rank & UINT8_MAX) << kSharedRankShift;
}

bool decode_test_space(Decoder& decoder) {
  const bool includes_cluster = decoder.get_statement().has_modifier("shared::cluster");
  const StateSpace space = decoder.take_state_space();
  decoder.require_supported(space != StateSpace::constant && space != StateSpace::generic);
  decoder.emit_instruction(
      space == StateSpace::shared && !includes_cluster ? execute_address_query<is_in_own_block>
                                                       : execute_address_query<is_in_window>,
      {decoder.decode_destination(0, kPredicateType)},
      {decoder.decode_source(1, get_untyped(64)), decoder.make_constant(get_window(space), 64)});
  return true;
}

bool decode_cluster_address(Decoder& decoder) {
  const bool is_map = decoder.get_statement().mnemonic == "mapa";
  decoder.take_modifier("shared::cluster");
  const Type type = decoder.take_type();
  decoder.emit_instruction(
      is_map ? execute_address_query<map_to_block> : execute_address_query<get_block_rank>,
      {decoder.decode_destination(0, is_map ? type : get_untyped(32))},
      {decoder.decode_source(1, type),
       is_map ? decoder.decode_source(2, get_untyped(32)) : decoder.make_constant(0, 32)});
  return true;
}

}  // namespace

MemoryOrder take_memory_order(Decoder& decoder, MemoryOrder default_order) {
  using enum MemoryOrder;
  decoder.take_choice({"cta", "cluster", "gpu", "sys"});
  decoder.take_modifier("mmio");
  const std::optional<size_t> index =
      decoder.take_choice({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  return index ? std::array{weak, relaxed, relaxed, acquire, release, acquire_release}.at(*index)
               : default_order;
}

void take_cache_hints(Decoder& decoder, size_t policy_index) {
  if (decoder.take_modifier("L2::cache_hint")) decoder.get_operand(policy_index);
  while (decoder.take_choice({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"}) ||
         decoder.take_prefixed("L1::") || decoder.take_prefixed("L2::")) {
  }
}

size_t take_vector_size(Decoder& decoder) {
  const std::optional<size_t> index = decoder.take_choice({"v2", "v4", "v8"});
  return index ? size_t{2} << *index : 1;
}

void declare_access(Decoder& decoder, const AccessRequest& request, Register base) {
  if (request.space != StateSpace::global && request.space != StateSpace::generic) return;
  InstructionInfo& info = decoder.get_builder().get_last_info();
  info.global_base = base;
  info.writes_global_memory = request.kind != AccessKind::load;
  if (request.order != MemoryOrder::weak) decoder.get_builder().get_program().has_strong_accesses = true;
}

void add_memory_opcodes(OpcodeTable& table) {
  table.insert({{"ld", decode_load},
                {"ldu", decode_load},
                {"st", decode_store},
                {"cp", decode_async_copy},
                {"fence", decode_fence},
                {"membar", decode_fence},
                {"cvta", decode_convert_address},
                {"isspacep", decode_test_space},
                {"mapa", decode_cluster_address},
                {"getctarank", decode_cluster_address}});
}

}  // namespace lanecheck::emulator::ptx
