// The functions that GCC calls under -fsanitize=thread,alignment, and the linker under --wrap. They replace
// the sanitizers' runtimes.
#include <cstring>

#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/source/executor.h"
#include "reference/emulator/source/fibers.h"

namespace lanecheck::emulator {
namespace {

// Null while host code runs.
const Lane* get_traced_lane() {
  return running_lane != nullptr && running_lane->stack_top != 0 ? running_lane : nullptr;
}

[[gnu::noinline]] void check_lane_access(const Lane& lane, AccessKind kind, const volatile void* pointer,
                                         size_t bytes, const void* return_address) {
  if (!lane.executor->check_access(lane, kind, pointer, bytes, return_address)) terminate_lane();
}

[[gnu::always_inline]] inline void trace_access(AccessKind kind, const volatile void* pointer, size_t bytes,
                                                const void* return_address) {
  const Lane* lane = get_traced_lane();
  if (lane == nullptr) return;
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const bool is_on_lane_stack =
      address >= reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) && address < lane->stack_top;
  if (!is_on_lane_stack) check_lane_access(*lane, kind, pointer, bytes, return_address);
}

void trace_misaligned_access(const void* pointer, size_t alignment, const void* return_address) {
  const Lane* lane = get_traced_lane();
  if (lane == nullptr) return;
  SourceExecutor& executor = *lane->executor;
  const auto [space, address] = executor.translate_pointer(pointer);
  report_misaligned_access(executor.get_block(), executor.make_event(*lane, return_address), space, address,
                           alignment);
}

struct TypeMismatchData {
  const char* file;
  uint32_t line;
  uint32_t column;
  const void* type;
  uint8_t log_alignment;
};

}  // namespace

void begin_atomic(const volatile void* address, size_t bytes) {
  if (running_lane != nullptr && !running_lane->executor->get_kernel().is_traced)
    running_lane->executor->get_block().wait_for_earlier_blocks();
  trace_access(AccessKind::atomic, address, bytes, __builtin_return_address(0));
}

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the compiler chooses these names.
#define TRACE_ACCESS(kind, address, bytes) \
  trace_access(AccessKind::kind, address, bytes, __builtin_return_address(0))

#define ACCESS_HOOKS(bytes)                                                      \
  void __tsan_read##bytes(void* address) { TRACE_ACCESS(load, address, bytes); } \
  void __tsan_write##bytes(void* address) { TRACE_ACCESS(store, address, bytes); }

#define UPDATE_HOOK(bits, name, builtin)                                                            \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* address, uint##bits##_t value, int) { \
    TRACE_ACCESS(atomic, address, bits / 8);                                                        \
    return builtin(address, value, __ATOMIC_SEQ_CST);                                               \
  }

#define COMPARE_HOOK(bits, strength)                                                                         \
  bool __tsan_atomic##bits##_compare_exchange_##strength(uint##bits##_t* address, uint##bits##_t* expected,  \
                                                         uint##bits##_t value, int, int) {                   \
    TRACE_ACCESS(atomic, address, bits / 8);                                                                 \
    return __atomic_compare_exchange_n(address, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }

// A plugin's host code needs these, for static variables and shared pointers.
#define ATOMIC_HOOKS(bits)                                                        \
  uint##bits##_t __tsan_atomic##bits##_load(const uint##bits##_t* address, int) { \
    TRACE_ACCESS(atomic, address, bits / 8);                                      \
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);                            \
  }                                                                               \
  UPDATE_HOOK(bits, store, __atomic_exchange_n)                                   \
  UPDATE_HOOK(bits, exchange, __atomic_exchange_n)                                \
  UPDATE_HOOK(bits, fetch_add, __atomic_fetch_add)                                \
  UPDATE_HOOK(bits, fetch_sub, __atomic_fetch_sub)                                \
  UPDATE_HOOK(bits, fetch_and, __atomic_fetch_and)                                \
  UPDATE_HOOK(bits, fetch_or, __atomic_fetch_or)                                  \
  UPDATE_HOOK(bits, fetch_xor, __atomic_fetch_xor)                                \
  COMPARE_HOOK(bits, strong)                                                      \
  COMPARE_HOOK(bits, weak)

extern "C" {

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
ATOMIC_HOOKS(8)
ATOMIC_HOOKS(16)
ATOMIC_HOOKS(32)
ATOMIC_HOOKS(64)

void __tsan_read_range(void* address, size_t bytes) { TRACE_ACCESS(load, address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { TRACE_ACCESS(store, address, bytes); }
void __tsan_vptr_update(void* address, void* /*table*/) { TRACE_ACCESS(store, address, sizeof(void*)); }
void __tsan_atomic_thread_fence(int /*order*/) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int /*order*/) {}
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(const TypeMismatchData* data, const void* address) {
  trace_misaligned_access(address, size_t{1} << data->log_alignment, __builtin_return_address(0));
}
void __ubsan_handle_alignment_assumption(const void* /*data*/, const void* address, size_t alignment) {
  trace_misaligned_access(address, alignment, __builtin_return_address(0));
}

void* __wrap_memmove(void* destination, const void* source, size_t bytes) {
  TRACE_ACCESS(load, source, bytes);
  TRACE_ACCESS(store, destination, bytes);
  return std::memmove(destination, source, bytes);
}
[[gnu::alias("__wrap_memmove")]] void* __wrap_memcpy(void* destination, const void* source, size_t bytes);

void* __wrap_memset(void* destination, int byte, size_t bytes) {
  TRACE_ACCESS(store, destination, bytes);
  return std::memset(destination, byte, bytes);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

}  // namespace lanecheck::emulator
