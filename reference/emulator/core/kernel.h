// The interface that a front end implements.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "reference/emulator/core/events.h"

namespace lanecheck::emulator {

class FindingList;
class MemoryTags;

// Executes blocks of one launch, one after another, on the thread that created it.
class BlockExecutor {
 public:
  virtual ~BlockExecutor() = default;

  // Runs the context's current block until all of its threads have exited.
  virtual void run_block() = 0;
  // The core calls it for shared addresses that it has accepted. The bytes of one access are contiguous on
  // the host.
  virtual std::byte* get_host_pointer(AddressSpace space, Address address) = 0;
};

// Code with its arguments bound. Its methods may be called concurrently.
class Kernel {
 public:
  virtual ~Kernel() = default;

  virtual std::unique_ptr<BlockExecutor> create_executor(BlockContext& block) const = 0;

  // Precedes each run of the grid, before any executor is created.
  virtual void prepare_launch(const TensorMap& /*tensors*/) const {}
  // Follows prepare_launch. If false, no instruction stores to the tensor through an address derived from it.
  virtual bool may_write(const MappedTensor& /*tensor*/) const { return true; }
  // Follows a run of a compiled kernel's grid that can be rolled back. If true, it is, its findings are
  // dropped, and the grid runs again.
  virtual bool request_rerun(const FindingList& /*findings*/) const { return false; }

  KernelMemory memory;
  bool is_traced = true;  // It passes every memory access to BlockContext::check_access.
  bool has_shared_symbols = true;
  bool supports_threads = true;
  // Its invalid accesses are never performed, its undefined values are findings only if they reach an output,
  // and its threads may meet at barriers on different lines.
  bool is_compiled = false;
  bool is_checked = true;  // If false, only bounds are checked.
  // It has atomic, volatile, acquire or release accesses to global memory, so its blocks may communicate.
  bool has_strong_accesses = true;
  bool needs_undo_log = false;  // For request_rerun, even if it is unchecked and has no strong accesses.
  MemoryTags* tags = nullptr;   // Rolled back with the bytes.
  std::function<void(std::string_view)> print_text{};  // Receives printf's output; stdout if empty.
};

struct Launch {
  LaunchConfig config;
  LocationId location;
  std::shared_ptr<const Kernel> kernel;
};

}  // namespace lanecheck::emulator
