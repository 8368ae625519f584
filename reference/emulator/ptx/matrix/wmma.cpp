// wmma. Its fragments are opaque in the PTX ISA. These are sm90's: those of the mma instructions that ptxas
// generates, each for 16 x 8 results. The shape m8n32 is computed as its transpose.
#include <algorithm>

#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/emulator/ptx/matrix/multiplication.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::ptx {
namespace {

enum class WmmaOperand : uint8_t { a, b, c, d };

// An f16 fragment of A or B repeats its registers to reach this count.
constexpr size_t kF16FactorRegisterCount = 8;

struct WmmaGeometry {
  MatrixShape shape;

  bool is_transposed() const { return shape.m < shape.n; }
  size_t count_halves() const { return std::max(shape.m, shape.n) == kFragmentRowCount ? 1 : 2; }
  size_t count_tiles() const {
    return shape.m * shape.n / (count_halves() * kFragmentRowCount * kFragmentRowCount);
  }
  size_t count_rows(WmmaOperand operand) const { return operand == WmmaOperand::b ? shape.k : shape.m; }
  size_t count_columns(WmmaOperand operand) const { return operand == WmmaOperand::a ? shape.k : shape.n; }

  size_t count_distinct_registers(WmmaOperand operand, MatrixType type) const {
    return count_registers(type, count_rows(operand) * count_columns(operand));
  }
  size_t count_all_registers(WmmaOperand operand, MatrixType type) const {
    return type == MatrixType::f16 && operand < WmmaOperand::c ? kF16FactorRegisterCount
                                                               : count_distinct_registers(operand, type);
  }

  // The row and column of a lane's element number `index`.
  std::array<size_t, 2> locate_element(WmmaOperand operand, MatrixType type, size_t lane,
                                       size_t index) const {
    const size_t half_count = count_halves();
    size_t outer = lane / 4;  // The row in a fragment.
    size_t inner = 0;
    if (operand >= WmmaOperand::c) {
      outer += index / 2 % half_count * kFragmentRowCount;
      inner = lane % 4 * 2 + index % 2;
      const size_t tile = index / 2 / half_count;
      if (shape.m == shape.n) {
        inner += tile * kFragmentRowCount;
      } else {
        outer += tile * half_count * kFragmentRowCount;
      }
      return is_transposed() ? std::array{inner, outer} : std::array{outer, inner};
    }
    const size_t packed_count = get_register_type(type).bits / 8 / get_element_bytes(type);
    const size_t depth_count = shape.k / (4 * packed_count);
    const size_t group_size = (operand == WmmaOperand::a) != is_transposed() ? half_count : 1;
    const size_t register_index = index / packed_count;
    outer += (register_index % group_size + register_index / (group_size * depth_count) * group_size) *
             kFragmentRowCount;
    inner = (register_index / group_size % depth_count * 4 + lane % 4) * packed_count + index % packed_count;
    return operand == WmmaOperand::a ? std::array{outer, inner} : std::array{inner, outer};
  }
};

void require_wmma_form(const Decoder& decoder, MatrixShape shape, WmmaOperand operand, MatrixType type) {
  using enum MatrixType;
  const auto is_type_among = [&](std::initializer_list<MatrixType> factors,
                                 std::initializer_list<MatrixType> accumulators) {
    return std::ranges::contains(operand < WmmaOperand::c ? factors : accumulators, type);
  };
  const bool is_standard_shape = shape.k == 16 && shape.m * shape.n == 256 && shape.m >= 8 && shape.n >= 8;
  decoder.require_supported((is_standard_shape && is_type_among({f16, bf16, s8, u8}, {f16, f32, s32})) ||
                                (shape == MatrixShape{16, 16, 8} && is_type_among({tf32}, {f32})) ||
                                (shape == MatrixShape{8, 8, 4} && is_type_among({f64}, {f64})),
                            "this shape is not implemented for its types");
}

struct WmmaAccess {
  AccessRequest request;  // For a group of elements that are adjacent both in a lane and in memory.
  AddressOperand address;
  Register stride;  // In elements.
  size_t element_bytes;
  std::vector<Register> registers;
  // For each group and lane: the index along the stride, and along the contiguous dimension.
  std::vector<Row<std::array<uint8_t, 2>>> positions{};
};

void execute_wmma_access(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const auto& access = instruction.get_details<WmmaAccess>();
  const Row<Address> bases = warp.compute_addresses(access.address);
  const Row<uint32_t> strides = warp.get_row(access.stride);
  const size_t register_bytes = access.registers[0].bits / 8;
  AccessRequest request = access.request;
  const bool is_store = request.kind == AccessKind::store;
  Row<std::array<std::byte, 16>> storage;
  std::byte* values = storage[0].data();
  request.stored_values = is_store ? values : nullptr;

  // Copies between `values` and the registers.
  const auto copy_group = [&](size_t group) {
    for (size_t i = 0; i < size_t{kLaneCount} * request.bytes; i += access.element_bytes) {
      const size_t offset = group * request.bytes + i % request.bytes;
      std::byte* element = warp.registers + access.registers[offset / register_bytes].offset +
                           i / request.bytes * register_bytes + offset % register_bytes;
      std::memcpy(is_store ? values + i : element, is_store ? element : values + i, access.element_bytes);
    }
  };
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
  for (size_t group = 0; group < access.positions.size(); ++group) {
    Row<Address> addresses;
    for (size_t lane = 0; lane < kLaneCount; ++lane) {
      const auto [line, index] = access.positions[group][lane];
      addresses[lane] = bases[lane] + (Address{line} * strides[lane] + index) * access.element_bytes;
    }
    if (is_store) copy_group(group);
    Row<std::byte*> pointers;
    warp.resolve_access(instruction, request, lanes, addresses, pointers);
    for (size_t lane = 0; lane < kLaneCount; ++lane) {
      std::byte* lane_values = values + lane * request.bytes;
      std::memcpy(is_store ? pointers[lane] : lane_values, is_store ? lane_values : pointers[lane],
                  request.bytes);
    }
    if (!is_store) copy_group(group);
  }
  warp.emit_collective(instruction, CollectiveKind::wave_barrier, lanes);
}

bool take_is_row_major(Decoder& decoder) {
  const std::optional<size_t> layout = decoder.take_choice({"row", "col"});
  decoder.require_supported(layout.has_value(), "it has no layout");
  return layout == 0;
}

void decode_wmma_access(Decoder& decoder, const WmmaGeometry& geometry, bool is_store) {
  const std::optional<size_t> operand_index = decoder.take_choice({"a", "b", "c", "d"});
  if (!operand_index || is_store != (operand_index == 3)) decoder.reject_statement("it names no matrix");
  const auto operand = static_cast<WmmaOperand>(*operand_index);
  const bool is_row_major = take_is_row_major(decoder);
  const MatrixType type = take_matrix_type(decoder);
  require_wmma_form(decoder, geometry.shape, operand, type);

  const Type register_type = get_register_type(type);
  const size_t register_count = geometry.count_all_registers(operand, type);
  const std::vector<Register> registers = is_store
                                              ? decoder.decode_sources(1, register_type, register_count)
                                              : decoder.decode_destinations(0, register_type, register_count);
  const size_t distinct_count = geometry.count_distinct_registers(operand, type);
  const size_t default_stride = is_row_major ? geometry.count_columns(operand) : geometry.count_rows(operand);
  const auto locate_element = [&](size_t lane, size_t index) {
    const auto [row, column] = geometry.locate_element(operand, type, lane, index);
    return std::array{static_cast<uint8_t>(is_row_major ? row : column),
                      static_cast<uint8_t>(is_row_major ? column : row)};
  };
  const size_t element_count = geometry.count_rows(operand) * geometry.count_columns(operand) / kLaneCount;
  uint32_t group_size = 1;
  while (group_size < element_count &&
         locate_element(0, group_size) == std::array<uint8_t, 2>{0, static_cast<uint8_t>(group_size)})
    ++group_size;
  const auto group_bytes = static_cast<uint32_t>(group_size * get_element_bytes(type));

  WmmaAccess access{
      {decoder.take_state_space(), is_store ? AccessKind::store : AccessKind::load, group_bytes, group_bytes},
      decoder.decode_address(is_store ? 0 : 1),
      decoder.count_operands() > 2 ? decoder.decode_source(2, get_untyped(32))
                                   : decoder.make_constant(default_stride, 32),
      get_element_bytes(type),
      {registers.begin(), registers.begin() + static_cast<ptrdiff_t>(distinct_count)}};
  access.positions.resize(element_count / group_size);
  for (size_t group = 0; group < access.positions.size(); ++group) {
    for (size_t lane = 0; lane < kLaneCount; ++lane)
      access.positions[group][lane] = locate_element(lane, group * group_size);
  }
  std::vector<Register> sources{access.address.base, access.stride};
  if (is_store) sources.insert(sources.end(), registers.begin(), registers.end());
  emit_warp_instruction(decoder, execute_wmma_access, is_store ? std::vector<Register>{} : access.registers,
                        sources)
      .details = std::make_shared<WmmaAccess>(access);
  declare_access(decoder, access.request, access.address.base);
  for (size_t i = distinct_count; i < register_count; ++i)
    decoder.emit_instruction(execute_copy, {registers[i]}, {registers[i % distinct_count]});
}

// `immediate` is the position of the source's f16.
void execute_widen_accumulator(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  Row<uint32_t> row = warp.get_row(instruction.sources[0]);
  for (uint32_t& word : row)
    word = std::bit_cast<uint32_t>(widen(F16{static_cast<uint16_t>(word >> instruction.immediate)}));
  warp.write_row(instruction.destinations[0], row, lanes);
}

void execute_narrow_accumulators(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  Row<uint32_t> row{};
  for (size_t half = 0; half < 2; ++half) {
    const Row<uint32_t>& source = warp.get_row(instruction.sources[half]);
    for (size_t lane = 0; lane < kLaneCount; ++lane)
      row[lane] |= uint32_t{narrow<F16>(std::bit_cast<float>(source[lane])).bits} << 16 * half;
  }
  warp.write_row(instruction.destinations[0], row, lanes);
}

// Part `index` of `count` equal parts.
std::span<const Register> select_part(std::span<const Register> registers, size_t index, size_t count) {
  return registers.subspan(index * registers.size() / count, registers.size() / count);
}

void decode_wmma_multiplication(Decoder& decoder, const WmmaGeometry& geometry) {
  using enum MatrixType;
  // The layouts in memory do not affect the fragments.
  take_is_row_major(decoder);
  take_is_row_major(decoder);
  const MatrixType d_type = take_matrix_type(decoder);
  const bool has_f16_factors =
      std::ranges::count_if(decoder.get_statement().modifiers,
                            [](const std::string& modifier) { return find_type(modifier).has_value(); }) == 2;
  const MatrixType a_type = has_f16_factors ? f16 : take_matrix_type(decoder);
  const MatrixType b_type = has_f16_factors ? f16 : take_matrix_type(decoder);
  const MatrixType c_type = take_matrix_type(decoder);
  const bool is_mixed = (c_type == f16 && d_type == f32) || (c_type == f32 && d_type == f16);
  decoder.require_supported(a_type == b_type && (c_type == d_type || (is_mixed && a_type == f16)),
                            "its types do not go together");
  Multiplication multiplication{a_type, b_type, is_mixed ? f32 : c_type};
  multiplication.decode_arithmetic(decoder, MatrixInstruction::mma);
  require_wmma_form(decoder, geometry.shape, WmmaOperand::a, a_type);
  const Rounding rounding = take_mma_rounding(decoder, d_type);

  const Type register_type = get_register_type(d_type);
  const auto decode_matrix = [&](WmmaOperand operand, MatrixType type) {
    std::vector<Register> registers = decoder.decode_sources(std::to_underlying(operand) + 1, register_type,
                                                             geometry.count_all_registers(operand, type));
    registers.resize(geometry.count_distinct_registers(operand, type));
    return registers;
  };
  std::vector<Register> left = decode_matrix(WmmaOperand::a, a_type);
  std::vector<Register> right = decode_matrix(WmmaOperand::b, b_type);
  if (geometry.is_transposed()) std::swap(left, right);
  std::vector<Register> addends = decode_matrix(WmmaOperand::c, c_type);
  // Temporaries, since D may share registers with the operands of a later tile.
  std::vector<Register> sums(
      geometry.count_distinct_registers(WmmaOperand::d, multiplication.accumulator_type));
  for (Register& sum : sums) sum = decoder.allocate_temporary(register_type.bits);
  if (is_mixed && c_type == f16) {
    for (size_t i = 0; i < sums.size(); ++i)
      decoder.emit_instruction(execute_widen_accumulator, {sums[i]}, {addends[i / 2]}, i % 2 * 16).flow =
          make_narrow_flow({FloatOperation::convert,
                            {{{0, DType::f32}, {{0, DType::f16, static_cast<uint8_t>(i % 2 * 2)}}}}});
    addends = sums;
  }

  const size_t tile_count = geometry.count_tiles();
  const size_t left_count = geometry.shape.m == geometry.shape.n ? 1 : tile_count;
  const size_t step_count = a_type == tf32 ? 2 : 1;  // ptxas uses m16n8k4 twice.
  for (size_t tile = 0; tile < tile_count; ++tile) {
    for (size_t step = 0; step < step_count; ++step) {
      emit_mma(decoder, multiplication, select_part(sums, tile, tile_count),
               select_part(select_part(left, tile % left_count, left_count), step, step_count),
               select_part(select_part(right, tile / left_count, tile_count / left_count), step, step_count),
               select_part(step == 0 ? addends : sums, tile, tile_count), rounding);
    }
  }
  const std::vector<Register> results = decoder.decode_destinations(
      0, register_type, geometry.count_distinct_registers(WmmaOperand::d, d_type));
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_mixed && d_type == f16) {
      decoder.emit_instruction(execute_narrow_accumulators, {results[i]}, {sums[2 * i], sums[2 * i + 1]})
          .flow = make_narrow_flow(
          {FloatOperation::convert,
           {{{0, DType::f16, 0}, {{0, DType::f32}}}, {{0, DType::f16, 2}, {{1, DType::f32}}}}});
    } else {
      decoder.emit_instruction(execute_copy, {results[i]}, {sums[i]});
    }
  }
}

}  // namespace

bool decode_wmma(Decoder& decoder) {
  require_generation(decoder, 80);
  const std::optional<size_t> operation = decoder.take_choice({"load", "store", "mma"});
  decoder.require_supported(operation.has_value());
  take_warp_modifiers(decoder);
  const WmmaGeometry geometry{take_matrix_shape(decoder)};
  if (operation == 2) {
    decode_wmma_multiplication(decoder, geometry);
  } else {
    decode_wmma_access(decoder, geometry, operation == 1);
  }
  return true;
}

}  // namespace lanecheck::emulator::ptx
