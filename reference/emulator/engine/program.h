// A decoded kernel. Each front end derives from Program, to add its syntax and its analyses of addresses.
#pragma once

#include <map>
#include <memory_resource>
#include <tuple>
#include <vector>

#include "reference/emulator/core/memory.h"
#include "reference/emulator/engine/instruction.h"
#include "reference/emulator/engine/module.h"

namespace lanecheck::emulator::engine {

struct ThreadPosition {
  const LaunchConfig& config;
  Index3 block;
  unsigned thread;
  uint64_t static_shared_bytes;
  Address grid_workspace;  // Where cooperative groups keep the grid's barrier.
};

struct SpecialRegister {
  std::string_view name;
  uint64_t (*compute_value)(const ThreadPosition& position, int axis);
  int axis = 0;
  bool varies_by_block = false;  // Then it is the same in all threads of a block.
  bool depends_on_schedule = false;
};

unsigned get_cluster_rank(const LaunchConfig& config, Index3 block);

// A row that holds one value in all lanes throughout a launch.
struct ConstantRow {
  enum class Kind : uint8_t {
    literal,
    shared_address,  // `value` is an offset in the block's shared memory.
    parameter,       // `value` is an offset in the kernel's arguments.
  };

  Register row;
  Kind kind;
  uint64_t value;
  bool is_signed = false;  // Of a parameter, which is extended from `row.bits` bits.
};

struct SpecialRow {
  Register row;
  const SpecialRegister* definition;
  int first_lane = 0;
};

// What the analyses and reports need to know of an instruction.
struct InstructionInfo {
  uint32_t location_index;
  std::optional<Register> global_base{};  // Of its address in global or generic memory.
  bool writes_global_memory = false;
};

// Follows the arithmetic that leads to addresses while a kernel runs, which is slow.
class AddressTracker {
 public:
  virtual ~AddressTracker() = default;

  // Precedes each group of blocks.
  virtual void reset_rows() = 0;
  // Precedes the instruction's execution.
  virtual void track_instruction(Warp& warp, const Instruction& instruction, WarpMask lanes) = 0;
};

class Program {
 public:
  virtual ~Program() = default;

  // By instruction: the tensor from which its address derives, so that its bounds are those of one tensor.
  // Null unless every value of the address is one pointer argument plus integers.
  virtual std::vector<const MappedTensor*> find_origins(std::span<const std::byte> arguments,
                                                        const TensorMap& tensors) const = 0;
  virtual std::unique_ptr<AddressTracker> create_address_tracker(size_t warp_count) const = 0;

  Register allocate_row(int bits);
  Register make_constant(ConstantRow::Kind kind, uint64_t value, int bits, bool is_signed = false);
  // A copy that lives as long as the program.
  std::span<const Register> store_operands(std::span<const Register> operands);
  // Sets the instruction's `index`. The reference is valid until the next call.
  Instruction& append_instruction(Instruction instruction, InstructionInfo instruction_info);
  // Returns its index in `locations`.
  uint32_t add_location(SourceLocation location);
  // Follows the last instruction.
  void finish_program();

  // Throws InvalidInputError for a launch that the GPU's driver rejects too.
  void check_launch(const LaunchConfig& config, size_t argument_bytes, const Target& target) const;

  std::string name;
  KernelInfo info;
  std::optional<uint64_t> required_block_threads;
  std::vector<Instruction> instructions;
  std::vector<InstructionInfo> instruction_infos;
  std::vector<SourceLocation> locations;
  uint64_t location_key = 0;  // Of the first, in a LocationTable. Unique in the process.

  uint32_t register_bytes = 0;
  std::vector<ConstantRow> constants;
  std::vector<SpecialRow> special_rows;
  std::vector<Register> undefined_rows;  // Those that a lane may read before it writes them.

  uint64_t local_bytes = 0;  // Per thread.
  std::vector<SharedArray> static_shared_arrays;
  Address dynamic_shared_offset = 0;
  bool has_strong_accesses = false;
  // The scheduler runs each wave as one group of 32 lanes, and only guards select the wave's active lanes.
  bool has_uniform_control_flow = false;
  // find_origins may be wrong. An access outside its tensor is then confirmed by a run with the
  // AddressTracker, which corrects GroupExecutor::origins.
  bool has_speculative_origins = false;

 private:
  std::pmr::monotonic_buffer_resource operand_storage_;
  std::map<std::tuple<ConstantRow::Kind, uint64_t, int, bool>, Register> constant_rows_;
  std::map<std::tuple<std::string, int, std::string>, uint32_t> location_indices_;
};

// `chain` is an instruction's position, then each call that it was inlined into, and is not empty. Returns
// the innermost position in the kernel's own file, and where that was inlined from.
SourceLocation select_kernel_location(std::vector<SourceLocation> chain);

}  // namespace lanecheck::emulator::engine
