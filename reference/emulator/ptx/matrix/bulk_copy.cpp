// cp.async.bulk and cp.reduce.async.bulk, with and without a tensor map.
#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/matrix/tensor_box.h"

namespace lanecheck::emulator::ptx {
namespace {

struct BulkCopy {
  StateSpace
      destination_space;  // A copy to shared memory completes on an mbarrier, and any other in a group.
  StateSpace source_space;
  // The global one of these is the tensor map's generic address in a tensor copy.
  AddressOperand destination{};
  AddressOperand source{};
  std::vector<Register> coordinates{};
  Register size{};
  AddressOperand mbarrier{};
  std::optional<Register> multicast_mask{};
  std::optional<BulkReduction> reduction{};  // A tensor map supplies its type.
};

Address read_bulk_address(const BulkTransfer& transfer, const AddressOperand& operand) {
  const Address address = transfer.warp.read_lane(operand.base, transfer.lane) + operand.offset;
  return operand.base.bits == 64 ? address : static_cast<uint32_t>(address);
}

// Calls write(address, async_id) for each block that receives the copy, and completes it on the block's
// mbarrier.
template <class Writer>
void deliver_to_shared(const BulkTransfer& transfer, const BulkCopy& copy, uint32_t bytes, AsyncId async_id,
                       const Writer& write) {
  Warp& warp = transfer.warp;
  const Address destination = read_bulk_address(transfer, copy.destination);
  const Address mbarrier = read_bulk_address(transfer, copy.mbarrier);
  if (!copy.multicast_mask) {
    write(destination, async_id);
    return complete_transaction(warp, transfer.instruction, transfer.lane, mbarrier, bytes, async_id);
  }
  const auto mask = static_cast<uint16_t>(warp.read_lane(*copy.multicast_mask, transfer.lane));
  const size_t block_count = warp.block.cluster->blocks.size();
  if (std::cmp_greater(std::bit_width(mask), block_count)) {
    return transfer.abort_launch(
        FindingKind::invalid_operand,
        fmt::format("multicast mask {:#x} names a block outside the cluster of {}", mask, block_count));
  }
  for_each_lane(mask, [&](int rank) {
    const Address block_base = static_cast<Address>(rank) << kSharedRankShift;
    const AsyncId block_async_id = warp.create_async_id();
    write(block_base | (destination & kSharedOffsetMask), block_async_id);
    complete_transaction(warp, transfer.instruction, transfer.lane,
                         block_base | (mbarrier & kSharedOffsetMask), bytes, block_async_id);
  });
}

void copy_linear_range(const BulkTransfer& transfer, const BulkCopy& copy) {
  Warp& warp = transfer.warp;
  const auto bytes = static_cast<uint32_t>(warp.read_lane(copy.size, transfer.lane));
  if (bytes % kBulkAlignment != 0 || bytes > kMaxBulkBytes) {
    return transfer.abort_launch(
        FindingKind::invalid_operand,
        fmt::format("a bulk copy has {} bytes, but must have a multiple of {} up to {}", bytes,
                    kBulkAlignment, kMaxBulkBytes));
  }
  const Address source = read_bulk_address(transfer, copy.source);
  const AsyncId async_id = warp.create_async_id();
  std::vector<std::byte> data(bytes);
  transfer.read_ranges({copy.source_space, {&source, 1}, bytes}, data.data(),
                       copy.source_space == StateSpace::shared ? async_id : 0);
  const auto write = [&](Address address, AsyncId id) {
    transfer.write_ranges({copy.destination_space, {&address, 1}, bytes}, data.data(), id, copy.reduction);
  };
  if (copy.destination_space == StateSpace::shared)
    return deliver_to_shared(transfer, copy, bytes, async_id, write);
  write(read_bulk_address(transfer, copy.destination), async_id);
  warp.enqueue_async(AsyncQueue::bulk_copy, async_id, WarpMask{1} << transfer.lane);
}

std::optional<TensorMapDescription> load_tensor_map(const BulkTransfer& transfer, Address address,
                                                    size_t rank) {
  constexpr uint32_t kMapAlignment = 64;
  EncodedTensorMap map;
  const AccessRequest request{.space = StateSpace::generic,
                              .kind = AccessKind::load,
                              .bytes = sizeof map,
                              .alignment = kMapAlignment,
                              .is_control = true};
  std::memcpy(&map, transfer.warp.resolve_range(transfer.instruction, request, transfer.lane, address),
              sizeof map);
  const TensorMapDescription description = decode_tensor_map(map);
  std::optional<std::string> error = description.find_error();
  if (!error && description.rank != rank)
    error = fmt::format("its rank is {}, but the copy has {} coordinates", description.rank, rank);
  if (!error) return description;
  transfer.abort_launch(FindingKind::invalid_operand, "invalid tensor map: " + *error);
  return std::nullopt;
}

BulkReduction make_tensor_reduction(AtomicOperation operation, TensorElementType element_type) {
  using enum TensorElementType;
  constexpr std::array kTypeNames{"u8",  "u16", "u32",  "s32", "u64", "s64", "f16",
                                  "f32", "f64", "bf16", "f32", "f32", "f32"};
  return {operation, find_type(kTypeNames.at(std::to_underlying(element_type))).value_or(Type{}),
          element_type == f32_ftz || element_type == tf32_ftz};
}

bool check_box_position(const BulkTransfer& transfer, const TensorMapDescription& description,
                        std::span<const int64_t> coordinates, bool is_load) {
  if (coordinates[0] * description.get_element_bytes() % kBulkAlignment != 0) {
    transfer.abort_launch(
        FindingKind::misaligned_address,
        fmt::format(
            "misaligned tensor copy: its innermost coordinate is {}, but must be a multiple of {} ({} bytes)",
            coordinates[0], kBulkAlignment / description.get_element_bytes(), kBulkAlignment));
    return false;
  }
  if (is_load || std::ranges::min(coordinates) >= 0) return true;
  transfer.abort_launch(
      FindingKind::invalid_operand,
      fmt::format("a tensor store has the negative coordinate {}", std::ranges::min(coordinates)));
  return false;
}

void copy_tensor_box(const BulkTransfer& transfer, const BulkCopy& copy) {
  constexpr uint64_t kSharedAlignment = 128;
  Warp& warp = transfer.warp;
  const bool is_load = copy.destination_space == StateSpace::shared;
  const std::optional<TensorMapDescription> description =
      load_tensor_map(transfer, read_bulk_address(transfer, is_load ? copy.source : copy.destination),
                      copy.coordinates.size());
  const Address shared_address = read_bulk_address(transfer, is_load ? copy.destination : copy.source);
  std::vector<int64_t> coordinates(copy.coordinates.size());
  for (size_t i = 0; i < coordinates.size(); ++i)
    coordinates[i] = static_cast<int32_t>(warp.read_lane(copy.coordinates[i], transfer.lane));
  if (!description ||
      !transfer.check_alignment("shared memory of a tensor copy", shared_address, kSharedAlignment) ||
      !check_box_position(transfer, *description, coordinates, is_load))
    return;

  const TensorBox box(*description, coordinates, is_load);
  const AsyncId async_id = warp.create_async_id();
  if (is_load) {
    const std::vector<std::byte> data = box.read_global(transfer);
    return deliver_to_shared(transfer, copy, box.count_bytes(), async_id, [&](Address address, AsyncId id) {
      box.write_shared(transfer, address, data, id);
    });
  }
  std::optional<BulkReduction> reduction;
  if (copy.reduction) reduction = make_tensor_reduction(copy.reduction->operation, description->element_type);
  if (reduction && !reduction->is_valid()) {
    return transfer.abort_launch(
        FindingKind::invalid_operand,
        fmt::format("{} does not exist for the tensor map's element type {}",
                    transfer.instruction.statement->format_opcode(), reduction->type.name));
  }
  box.write_global(transfer, box.read_shared(transfer, shared_address, async_id), async_id, reduction);
  warp.enqueue_async(AsyncQueue::bulk_copy, async_id, WarpMask{1} << transfer.lane);
}

void execute_bulk_copy(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& copy = instruction.get_details<BulkCopy>();
  for_each_lane(lanes, [&](int lane) {
    (copy.coordinates.empty() ? copy_linear_range : copy_tensor_box)({warp, instruction, lane}, copy);
  });
}

void execute_bulk_commit(Warp& warp, const Instruction& /*instruction*/, WarpMask lanes) {
  warp.commit_async_group(AsyncQueue::bulk_copy, lanes);
}

void execute_bulk_wait(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.wait_for_async_groups(instruction, AsyncQueue::bulk_copy, instruction.immediate, lanes);
}

// Takes ".tensor" and what goes with it. Returns the number of dimensions, or 0 for a linear copy.
size_t take_tensor_rank(Decoder& decoder) {
  if (!decoder.take_modifier("tensor")) return 0;
  decoder.require_supported(!decoder.take_prefixed("im2col"), "the im2col mode is not implemented");
  decoder.take_modifier("tile");
  const std::optional<size_t> index = decoder.take_choice({"1d", "2d", "3d", "4d", "5d"});
  if (!index) decoder.reject_statement("it has no number of dimensions");
  return *index + 1;
}

// [map, {coordinates}]
std::vector<Register> decode_coordinates(Decoder& decoder, size_t operand_index, size_t rank) {
  const Operand& operand = decoder.get_operand(operand_index);
  decoder.require_supported(operand.elements.size() == 2 && operand.elements[1].elements.size() == rank,
                            "it needs one coordinate for each dimension");
  std::vector<Register> coordinates;
  for (const Operand& element : operand.elements[1].elements)
    coordinates.push_back(decoder.decode_source(element, get_untyped(32)));
  return coordinates;
}

BulkReduction take_bulk_reduction(Decoder& decoder, bool has_tensor_map) {
  const std::optional<AtomicOperation> operation = take_atomic_operation(decoder);
  if (!operation) decoder.reject_statement("it has no operation");
  decoder.take_modifier("noftz");
  const BulkReduction reduction{*operation,
                                has_tensor_map ? find_type("u32").value_or(Type{}) : decoder.take_type()};
  decoder.require_supported(reduction.is_valid(), "its operation does not exist for its type");
  // A tensor map may have any type.
  if (operation == AtomicOperation::add && (has_tensor_map || reduction.type.is_float()))
    decoder.get_builder().get_program().info.depends_on_schedule = true;
  return reduction;
}

void decode_bulk_transfer(Decoder& decoder, size_t rank) {
  using enum StateSpace;
  BulkCopy copy{decoder.take_state_space(), decoder.take_state_space(), decoder.decode_address(0),
                decoder.decode_address(1)};
  if (decoder.take_modifier("reduce")) copy.reduction = take_bulk_reduction(decoder, rank > 0);
  const bool is_load = copy.destination_space == shared && copy.source_space == global && !copy.reduction;
  const bool is_store = copy.destination_space == global && copy.source_space == shared;
  decoder.require_supported(
      is_load || is_store || (rank == 0 && copy.destination_space == shared && copy.source_space == shared),
      "it does not exist for these state spaces");
  decoder.require_supported(decoder.take_modifier(is_store ? "bulk_group" : "mbarrier::complete_tx::bytes"),
                            "it has no completion mechanism");

  size_t next_operand = 2;
  if (rank > 0) copy.coordinates = decode_coordinates(decoder, is_load ? 1 : 0, rank);
  std::vector<Register> sources = copy.coordinates;
  sources.insert(sources.end(), {copy.destination.base, copy.source.base});
  if (rank == 0) copy.size = sources.emplace_back(decoder.decode_source(next_operand++, get_untyped(32)));
  if (!is_store) {
    copy.mbarrier = decoder.decode_address(next_operand++);
    sources.push_back(copy.mbarrier.base);
  }
  if (is_load && decoder.take_modifier("multicast::cluster"))
    copy.multicast_mask = sources.emplace_back(decoder.decode_source(next_operand++, get_untyped(16)));
  take_cache_hints(decoder, next_operand);

  Instruction& instruction = decoder.emit_instruction(execute_bulk_copy, {}, sources);
  instruction.details = std::make_shared<BulkCopy>(copy);
  instruction.changes_control_flow = true;
  ProgramBuilder& builder = decoder.get_builder();
  if (is_store && copy.reduction) builder.get_program().has_strong_accesses = true;
  builder.get_last_info().writes_global_memory = is_store;
  // With a tensor map, the address is not that of the data.
  if (rank == 0 && (is_load || is_store))
    builder.get_last_info().global_base = (is_load ? copy.source : copy.destination).base;
}

}  // namespace

bool decode_bulk_copy(Decoder& decoder) {
  if (!decoder.take_modifier("bulk")) return false;
  require_generation(decoder, 90);
  decoder.require_supported(decoder.take_modifier("async"));
  const size_t rank = take_tensor_rank(decoder);
  if (decoder.take_modifier("commit_group")) {
    decoder.emit_instruction(execute_bulk_commit, {}, {});
  } else if (decoder.take_modifier("wait_group")) {
    // The destination then counts as written too, so an early read of it is not reported.
    decoder.take_modifier("read");
    decoder.emit_instruction(execute_bulk_wait, {}, {}, decoder.decode_integer(0));
  } else if (decoder.take_modifier("prefetch")) {
    decoder.require_supported(decoder.take_modifier("L2") && decoder.take_modifier("global"));
    const size_t operand_count = rank > 0 ? 1 : 2;
    decoder.get_operand(operand_count - 1);
    take_cache_hints(decoder, operand_count);
  } else {
    decode_bulk_transfer(decoder, rank);
  }
  return true;
}

}  // namespace lanecheck::emulator::ptx
