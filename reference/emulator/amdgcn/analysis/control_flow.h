// A kernel's branches, and forward data-flow analysis along them.
#pragma once

#include <map>
#include <set>
#include <span>

#include "reference/emulator/amdgcn/syntax.h"

namespace lanecheck::emulator::amdgcn {

// All indices are of statements.
class ControlFlow {
 public:
  ControlFlow() = default;
  ControlFlow(std::span<const Statement> statements, size_t entry);

  size_t get_entry() const { return entry_; }
  // Empty unless the statement is a branch to a statement of the kernel.
  std::optional<size_t> get_target(size_t index) const { return nodes_[index].target; }

  // Calls `apply_statement(state, index)` until the states reach a fixed point, so its last call for a
  // reachable statement has the join of all paths. `join_states(state, other)` returns whether it changed
  // `state`.
  template <class State, class Transfer, class Join>
  void propagate_states(State entry_state, Transfer apply_statement, Join join_states) const {
    std::map<size_t, State> states{{entry_, std::move(entry_state)}};
    std::set<size_t> pending{entry_};
    const auto enter_block = [&](size_t index, const State& state) {
      const auto [entry, is_new] = states.try_emplace(index, state);
      if (is_new || join_states(entry->second, state)) pending.insert(index);
    };
    while (!pending.empty()) {
      size_t index = pending.extract(pending.begin()).value();
      for (State state = states.at(index);;) {
        apply_statement(state, index);
        const Node& node = nodes_[index++];
        if (node.target) enter_block(*node.target, state);
        if (!node.falls_through || index == nodes_.size()) break;
        if (!nodes_[index].is_target) continue;
        enter_block(index, state);
        break;
      }
    }
  }

 private:
  struct Node {
    std::optional<size_t> target{};
    bool falls_through = true;
    bool is_target = false;
  };

  std::vector<Node> nodes_;
  size_t entry_ = 0;
};

// The index of the first statement at `address`.
std::optional<size_t> find_statement(std::span<const Statement> statements, uint64_t address);

}  // namespace lanecheck::emulator::amdgcn
