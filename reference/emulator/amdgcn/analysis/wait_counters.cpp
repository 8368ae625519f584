#include "reference/emulator/amdgcn/analysis/wait_counters.h"

#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/analysis/memory_operation.h"
#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// Operations of the first two queues complete in order. Scalar loads do not.
enum Queue : uint8_t { kVectorQueue, kSharedQueue, kScalarQueue, kQueueCount };

struct CounterEffect {
  std::vector<int> accessed_registers{};
  std::vector<int> loaded_registers{};
  std::array<bool, kQueueCount> enters_queue{};
  std::array<std::optional<int64_t>, kQueueCount> max_pending_counts{};  // Of a wait.
};

void add_registers(std::vector<int>& ids, const Operand* operand) {
  for (int word = 0; operand != nullptr && word < operand->register_count; ++word)
    ids.push_back(operand->get_register_id(word));
}

void describe_wait(const Statement& statement, CounterEffect& effect) {
  auto& [vector_count, shared_count, scalar_count] = effect.max_pending_counts;
  const std::string_view mnemonic = statement.mnemonic;
  const int field = statement.immediate_field;
  if (const Modifier* option = statement.find_option("vmcnt")) vector_count = parse_integer(option->value);
  if (const Modifier* option = statement.find_option("lgkmcnt"))
    shared_count = scalar_count = parse_integer(option->value);
  if (mnemonic == "s_waitcnt_vmcnt" || mnemonic == "s_wait_loadcnt") vector_count = field;
  if (mnemonic == "s_waitcnt_lgkmcnt" || mnemonic == "s_wait_dscnt") shared_count = field;
  if (mnemonic == "s_waitcnt_lgkmcnt" || mnemonic == "s_wait_kmcnt") scalar_count = field;
  if (mnemonic == "s_wait_loadcnt_dscnt") vector_count = field >> 8 & 63;
  if (mnemonic.ends_with("cnt_dscnt")) shared_count = field & 63;
  if (mnemonic == "s_wait_idle") effect.max_pending_counts.fill(0);
  if (scalar_count != 0) scalar_count.reset();
}

CounterEffect describe_counter_effect(const Statement& statement, const Target& target) {
  using Unit = MemoryOperation::Unit;
  CounterEffect effect;
  const std::string_view mnemonic = statement.mnemonic;
  if (mnemonic.starts_with("s_wait")) {
    describe_wait(statement, effect);
  } else if (const std::optional<MemoryOperation> operation = describe_memory_operation(statement)) {
    for (const Operand* operand : {operation->vector_address, operation->scalar_address,
                                   operation->scalar_offset, operation->data[0], operation->data[1]})
      add_registers(effect.accessed_registers, operand);
    // The other half of the register stays usable.
    if (operation->part == Operand::Part::whole)
      add_registers(effect.loaded_registers, operation->destination);
    const Unit unit = operation->unit;
    const bool has_store_counter = target.wave_size == 32;
    effect.enters_queue = {unit != Unit::scalar && unit != Unit::shared &&
                               (operation->destination != nullptr || !has_store_counter),
                           unit == Unit::shared || unit == Unit::flat, unit == Unit::scalar};
  } else {
    const bool is_exchange = mnemonic.starts_with("ds_");
    for (const auto& [index, operand] : std::views::enumerate(statement.operands))
      add_registers(is_exchange && index == 0 ? effect.loaded_registers : effect.accessed_registers,
                    &operand);
    effect.enters_queue = {mnemonic == "buffer_inv" || mnemonic == "buffer_wbl2" || mnemonic == "global_inv",
                           is_exchange, false};
  }
  return effect;
}

struct PendingLoads {
  static constexpr uint8_t kNewest = UINT8_MAX;

  // Returns a register that the statement must not access yet, and the queue of its load.
  std::optional<std::pair<int, Queue>> find_pending_register(const CounterEffect& effect) const {
    for (const int id : effect.accessed_registers) {
      for (const Queue queue : {kVectorQueue, kSharedQueue, kScalarQueue}) {
        if (ranks[queue][id] != 0) return std::pair(id, queue);
      }
    }
    return std::nullopt;
  }

  void apply_effect(const CounterEffect& effect) {
    for (auto [queue_ranks, is_entered, max_count] :
         std::views::zip(ranks, effect.enters_queue, effect.max_pending_counts)) {
      if (max_count) {
        const auto newest_complete = static_cast<uint8_t>(kNewest - std::min<int64_t>(*max_count, kNewest));
        for (uint8_t& rank : queue_ranks) rank = rank > newest_complete ? rank : 0;
      }
      if (!is_entered) continue;
      for (uint8_t& rank : queue_ranks) rank -= rank != 0;
      for (const int id : effect.loaded_registers) queue_ranks[id] = kNewest;
    }
  }

  // By queue and register: 0 if no load is pending, else kNewest minus the number of later operations.
  std::array<std::array<uint8_t, kRegisterCount>, kQueueCount> ranks{};
};

struct WaveCounters {
  PendingLoads pending_loads;
  std::array<uint32_t, kRegisterCount> load_instructions;
};

WaveCounters& get_wave_counters(const Warp& warp, const Instruction& instruction) {
  return *reinterpret_cast<WaveCounters*>(warp.registers + instruction.immediate);
}

std::string format_register(int id) {
  if (id < kScalarRegisterCount) return fmt::format("s{}", id);
  id -= kScalarRegisterCount;
  return fmt::format("{}{}", id < kVectorRegisterCount ? 'v' : 'a', id % kVectorRegisterCount);
}

void execute_counter_reset(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  get_wave_counters(warp, instruction) = {};
}

void execute_counter_check(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  GroupExecutor& executor = warp.executor;
  if (!executor.kernel.is_checked) return;
  const auto& effect = instruction.get_details<CounterEffect>();
  WaveCounters& counters = get_wave_counters(warp, instruction);
  if (const auto pending = counters.pending_loads.find_pending_register(effect)) {
    const auto [id, queue] = *pending;
    const Instruction& load = executor.program.instructions[counters.load_instructions[id]];
    const bool has_split_counters = executor.context.get_launch().target.generation >= 0x1200;
    const char* counter = has_split_counters ? std::array{"loadcnt", "dscnt", "kmcnt"}.at(queue)
                                             : std::array{"vmcnt", "lgkmcnt", "lgkmcnt"}.at(queue);
    const int max_count =
        queue == kScalarQueue ? 0 : PendingLoads::kNewest - counters.pending_loads.ranks[queue][id];
    executor.context.report_violation(FindingKind::load_not_awaited, warp.make_event(instruction, 1), [&] {
      return fmt::format("{} accesses {} while {} at {} may still be loading it; wait for {} <= {} first",
                         instruction.statement->mnemonic, format_register(id), load.statement->mnemonic,
                         executor.context.format_location(executor.kernel.get_location(load.index)), counter,
                         max_count);
    });
    counters.pending_loads.ranks[queue][id] = 0;  // Later accesses have the same cause.
  }
  counters.pending_loads.apply_effect(effect);
  for (const int id : effect.loaded_registers) counters.load_instructions[id] = instruction.index;
}

}  // namespace

bool may_access_pending_load(std::span<const Statement> statements, const ControlFlow& control_flow,
                             const Target& target) {
  std::vector<CounterEffect> effects;
  effects.reserve(statements.size());
  for (const Statement& statement : statements) effects.push_back(describe_counter_effect(statement, target));
  bool has_hazard = false;
  control_flow.propagate_states(
      PendingLoads{},
      [&](PendingLoads& state, size_t index) {
        has_hazard = has_hazard || state.find_pending_register(effects[index]);
        state.apply_effect(effects[index]);
      },
      [](PendingLoads& state, const PendingLoads& other) {
        const auto previous_ranks = state.ranks;
        for (auto [ranks, other_ranks] : std::views::zip(state.ranks, other.ranks))
          std::ranges::transform(ranks, other_ranks, ranks.begin(), std::ranges::max);
        return state.ranks != previous_ranks;
      });
  return has_hazard;
}

WaitChecker::WaitChecker(ProgramBuilder& builder) : state_offset_(builder.get_program().register_bytes) {
  while (builder.get_program().register_bytes < state_offset_ + sizeof(WaveCounters))
    builder.get_program().allocate_row(32);
  builder.append_instruction(execute_counter_reset, {}, {}).immediate = state_offset_;
}

void WaitChecker::emit_check(ProgramBuilder& builder, const Statement& statement) const {
  Instruction& check = builder.append_instruction(execute_counter_check, {}, {});
  check.immediate = state_offset_;
  check.details = std::make_shared<CounterEffect>(describe_counter_effect(statement, builder.get_target()));
}

}  // namespace lanecheck::emulator::amdgcn
