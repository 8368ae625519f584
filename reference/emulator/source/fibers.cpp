#include "reference/emulator/source/fibers.h"

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <memory>
#include <utility>
#include <vector>

#include "reference/emulator/source/executor.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace lanecheck::emulator {
namespace {

using boost::context::fiber;

constexpr size_t kStackBytes = 256 * 1024;
// Stacks whose tops had the same page offset would compete for the same cache sets.
constexpr size_t kStackOffsetBytes = 320;
constexpr size_t kStackOffsetCount = 64;

// A fiber never moves to another thread, since compiled code caches thread-local addresses.
struct FiberPool {
  fiber host;
  std::array<fiber, kMaxBlockThreads> suspended;  // By GPU thread. Empty for a lane that has not started.
  std::vector<fiber> idle;
  fiber* previous_slot = nullptr;  // Where to store the fiber that was just switched from.
  size_t created_count = 0;
};

// Never destroyed: that would unwind each stack, including the running one if a kernel calls exit().
thread_local constinit FiberPool* fiber_pool = nullptr;

struct StackBounds {
  const void* bottom = nullptr;
  size_t bytes = 0;
};

// AddressSanitizer must know the current stack, to unpoison it after a throw or a longjmp.
StackBounds exchange_sanitizer_stack([[maybe_unused]] StackBounds current) {
  StackBounds previous;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, current.bottom, current.bytes);
  __sanitizer_finish_switch_fiber(nullptr, &previous.bottom, &previous.bytes);
#endif
  return previous;
}

// A switch leaves the processor's return predictor off by one, so each frame between it and the kernel costs
// a misprediction.
[[gnu::always_inline]] inline void switch_fiber(FiberPool& pool, fiber next, fiber& current_slot) {
  pool.previous_slot = &current_slot;
  const StackBounds current_stack = exchange_sanitizer_stack({});
  fiber previous = std::move(next).resume();
  exchange_sanitizer_stack(current_stack);
  *pool.previous_slot = std::move(previous);
}

Lane* select_next_lane(SourceExecutor& executor) {
  Lane* lane = running_lane = executor.pop_ready_lane();
  if (lane != nullptr) lanecheck_thread_index = lane->thread_index;
  return lane;
}

[[gnu::noinline]] void run_traced_lane(Lane& lane) {
  std::jmp_buf exit_point;
  lane.exit_point = &exit_point;
  // The compiler assumes that no hook throws, so an exception cannot terminate the lane.
  if (setjmp(exit_point) == 0) lane.executor->get_kernel().launch.body();
  lane.stack_top = 0;
}

[[noreturn]] fiber run_fiber(FiberPool& pool, fiber&& previous) {
  *pool.previous_slot = std::move(previous);
  for (;;) {
    Lane& lane = *running_lane;
    if (const SourceKernel& kernel = lane.executor->get_kernel(); kernel.is_traced) {
      run_traced_lane(lane);
    } else {
      kernel.launch.body();
    }
    lane.wave->live_lanes &= ~get_lane_bit(lane.index);
    const Lane* next_lane = select_next_lane(*lane.executor);
    fiber& next = next_lane != nullptr ? pool.suspended[next_lane->thread] : pool.host;
    if (next) switch_fiber(pool, std::move(next), pool.idle.emplace_back());
  }
}

[[gnu::noinline]] fiber create_fiber(FiberPool& pool) {
  boost::context::protected_fixedsize_stack allocator(kStackBytes);
  const boost::context::stack_context stack = allocator.allocate();
  const size_t offset = pool.created_count++ % kStackOffsetCount * kStackOffsetBytes;
  const boost::context::preallocated offset_stack(static_cast<char*>(stack.sp) - offset, stack.size - offset,
                                                  stack);
  return {std::allocator_arg, offset_stack, allocator, [stack, &pool](fiber&& previous) {
            exchange_sanitizer_stack({static_cast<char*>(stack.sp) - stack.size, stack.size});
            return run_fiber(pool, std::move(previous));
          }};
}

fiber acquire_fiber(FiberPool& pool) {
  if (pool.idle.empty()) return create_fiber(pool);
  fiber idle_fiber = std::move(pool.idle.back());
  pool.idle.pop_back();
  return idle_fiber;
}

}  // namespace

void run_lanes(SourceExecutor& executor) {
  if (fiber_pool == nullptr) fiber_pool = new FiberPool;
  select_next_lane(executor);
  switch_fiber(*fiber_pool, acquire_fiber(*fiber_pool), fiber_pool->host);
}

void suspend_lane(const Lane& lane) {
  const Lane* next_lane = select_next_lane(*lane.executor);
  if (next_lane == &lane) return;
  FiberPool& pool = *fiber_pool;
  fiber& next = pool.suspended[next_lane->thread];
  switch_fiber(pool, next ? std::move(next) : acquire_fiber(pool), pool.suspended[lane.thread]);
}

void begin_tracing() { running_lane->stack_top = reinterpret_cast<uintptr_t>(running_lane->exit_point); }

void terminate_lane() { std::longjmp(*running_lane->exit_point, 1); }

}  // namespace lanecheck::emulator
