// Compares a replay with what the GPU left in memory.
#pragma once

#include "harness/replay/launch_replay.h"
#include "harness/verdict/result.h"
#include "harness/worker/emulator_report.h"

namespace lanecheck {

// Of the latest run.
EmulatorReport get_emulator_report(LaunchReplay& replay);

// For the latest run, which must have had the captured inputs. The caller sets `id`.
Result compute_replay_verdict(LaunchReplay& replay);

emulator::MappedTensor map_captured_tensor(const CapturedTensor& tensor);

// Its type, if that is known and has its element size.
std::optional<DType> find_captured_dtype(const CapturedTensor& tensor);

// The bytes that the GPU left at `address`. Empty if the capture does not have them.
std::string_view find_gpu_bytes(const CapturedLaunch& launch, uint64_t address, uint64_t byte_count);

// One element of the tensor, if its type is known.
std::optional<Tensor> make_captured_element(const CapturedTensor& tensor, std::span<const std::byte> bytes);

// "1.5 (0x3e00)", or only the bits if the type is unknown.
std::string format_captured_value(const CapturedTensor& tensor, std::span<const std::byte> bytes);

}  // namespace lanecheck
