#include "harness/program/replay_verdict.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "harness/capture/capture_format.h"
#include "harness/replay/kernel_text.h"
#include "harness/verdict/compare.h"
#include "harness/worker/protocol.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

class MemoryComparison {
 public:
  explicit MemoryComparison(LaunchReplay& replay) : replay_(replay), launch_(replay.get_launch()) {
    for (const CapturedTensor& tensor : launch_.tensors) tensors_.push_back(map_captured_tensor(tensor));
    for (const auto& [address, bytes] : launch_.memory) compare_range(address, bytes.after);
    for (const auto& [name, bytes] : launch_.variables) {
      const std::span<const std::byte> actual = replay.get_variable(name);
      compared_bytes += bytes.after.size();
      for (size_t offset = 0; offset < bytes.after.size(); ++offset)
        compare_byte(format_symbol_name(name), offset, actual[offset], bytes.after[offset]);
    }
  }

  std::map<std::string, Difference> differences;
  uint64_t compared_bytes = 0;

 private:
  // Returns null once the difference has enough examples.
  MismatchedElement* count_mismatch(const std::string& name, const char* description, int64_t total_count) {
    Difference& difference = differences.try_emplace(name, name, description, 0, total_count).first->second;
    return std::cmp_greater(++difference.count, Difference::kMaxListedCount)
               ? nullptr
               : &difference.examples.emplace_back();
  }

  void compare_byte(const std::string& name, uint64_t index, std::byte actual, char expected) {
    if (actual == static_cast<std::byte>(expected)) return;
    if (MismatchedElement* example = count_mismatch(name, "bytes differ from the GPU's", 0)) {
      *example = {{static_cast<int64_t>(index)},
                  fmt::format("{:#04x}", std::to_integer<int>(actual)),
                  fmt::format("{:#04x}", static_cast<uint8_t>(expected))};
    }
  }

  // Returns the number of bytes from `address` to the end of the element.
  uint64_t count_mismatched_element(size_t tensor_index, uint64_t address) {
    const emulator::MappedTensor& tensor = tensors_[tensor_index];
    const uint64_t size = tensor.element_bytes;
    const uint64_t start = address - (address - tensor.address) % size;
    if (MismatchedElement* example =
            count_mismatch(tensor.name, "elements differ from the GPU's", count_elements(tensor.shape))) {
      const CapturedTensor& captured = launch_.tensors[tensor_index];
      *example = {
          tensor.get_coordinates(tensor.get_element_index(start)),
          format_captured_value(captured, replay_.get_memory(start, size)),
          format_captured_value(captured, std::as_bytes(std::span(find_gpu_bytes(launch_, start, size))))};
    }
    return start + size - address;
  }

  void compare_range(uint64_t address, std::string_view expected) {
    throw_if_cancelled();
    compared_bytes += expected.size();
    const std::span<const std::byte> actual = replay_.get_memory(address, expected.size());
    if (std::memcmp(actual.data(), expected.data(), expected.size()) == 0) return;
    for (size_t offset = 0; offset < expected.size(); ++offset) {
      if (actual[offset] == static_cast<std::byte>(expected[offset])) continue;
      const auto tensor = std::ranges::find_if(tensors_, [&](const emulator::MappedTensor& candidate) {
        return candidate.find_contiguous_region(address + offset).bytes > 0;
      });
      if (tensor == tensors_.end()) {
        compare_byte("memory outside the tensors", address + offset, actual[offset], expected[offset]);
      } else {
        offset += count_mismatched_element(tensor - tensors_.begin(), address + offset) - 1;
      }
    }
  }

  LaunchReplay& replay_;
  const CapturedLaunch& launch_;
  std::vector<emulator::MappedTensor> tensors_;
};

}  // namespace

EmulatorReport get_emulator_report(LaunchReplay& replay) {
  return parse_emulator_report(replay.get_emulator().serialize_report());
}

Result compute_replay_verdict(LaunchReplay& replay) {
  const CapturedLaunch& launch = replay.get_launch();
  Result result{.id = {},
                .op = std::string(kCaptureOperator),
                .config = {},
                .kernel = format_symbol_name(launch.kernel)};
  MemoryComparison comparison(replay);
  for (auto& [name, difference] : comparison.differences) result.differences.push_back(std::move(difference));
  if (!launch.gpu_error.empty()) result.reason = "the launch failed on the GPU: " + launch.gpu_error;

  const std::vector<emulator::ReportedFinding> findings = replay.get_emulator().list_findings();
  if (!findings.empty()) {
    const auto texts = findings | std::views::take(Difference::kMaxListedCount) |
                       std::views::transform(&emulator::ReportedFinding::text);
    result.verdict = Verdict::mismatch;
    result.diagnosis = {std::string(get_kind_name(findings.front().kind)), Confidence::confirmed,
                        fmt::format("{}", fmt::join(texts, "\n"))};
  } else if (!launch.gpu_error.empty()) {
    result.verdict = Verdict::error;
  } else if (comparison.compared_bytes == 0) {
    result.verdict = Verdict::skipped;
    result.reason = "the launch has no memory to compare";
  } else if (result.differences.empty()) {
    result.verdict = Verdict::exact;
  } else if (replay.get_kernel_info().is_exact()) {
    result.verdict = Verdict::mismatch;
  } else {
    result.verdict = Verdict::skipped;
    result.reason = "the bits differ, as they may: " + format_inexact_reason(replay.get_kernel_info());
  }
  return result;
}

emulator::MappedTensor map_captured_tensor(const CapturedTensor& tensor) {
  return emulator::MappedTensor({tensor.name, tensor.address, tensor.element_bytes, tensor.shape,
                                 tensor.strides, /*is_writable=*/true});
}

std::optional<DType> find_captured_dtype(const CapturedTensor& tensor) {
  const std::optional<DType> dtype = find_dtype(tensor.dtype);
  return dtype && get_element_bytes(*dtype) == tensor.element_bytes ? dtype : std::nullopt;
}

std::string_view find_gpu_bytes(const CapturedLaunch& launch, uint64_t address, uint64_t byte_count) {
  const auto next = launch.memory.upper_bound(address);
  if (next == launch.memory.begin()) return {};
  const auto& [start, bytes] = *std::prev(next);
  if (address - start + byte_count > bytes.after.size()) return {};
  return std::string_view(bytes.after).substr(address - start, byte_count);
}

std::optional<Tensor> make_captured_element(const CapturedTensor& tensor, std::span<const std::byte> bytes) {
  return find_captured_dtype(tensor).transform([&](DType dtype) {
    Tensor element(dtype, {1});
    std::ranges::copy(bytes, element.get_address(0));
    return element;
  });
}

std::string format_captured_value(const CapturedTensor& tensor, std::span<const std::byte> bytes) {
  if (bytes.empty()) return "an unrecorded value";
  if (const std::optional<Tensor> element = make_captured_element(tensor, bytes))
    return format_element(*element, 0);
  std::string text = "0x";
  for (const std::byte byte : bytes | std::views::reverse)
    text += fmt::format("{:02x}", std::to_integer<int>(byte));
  return text;
}

}  // namespace lanecheck
