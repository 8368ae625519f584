#include "harness/replay/launch_replay.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <tuple>

#include "reference/error.h"

namespace lanecheck {
namespace {

using emulator::kPageBytes;

// It names no program, so ptxas never runs.
emulator::ptx::ModuleOptions make_replay_options(const CapturedLaunch& launch) {
  emulator::ptx::ModuleOptions options{.allows_fusion = launch.allows_fusion};
  if (!launch.fusion_record.empty()) options.fusion_records[launch.kernel] = launch.fusion_record;
  return options;
}

// Appends the accessed or changed pages of a range, joining adjacent ones.
void append_pages(uint64_t address, const CapturedBytes& bytes, const std::set<uint64_t>& accessed_pages,
                  std::map<uint64_t, CapturedBytes>& memory) {
  CapturedBytes* current = nullptr;
  for (uint64_t offset = 0; offset < bytes.before.size();) {
    const uint64_t count = kPageBytes - (address + offset) % kPageBytes;
    const std::string_view before = std::string_view(bytes.before).substr(offset, count);
    const std::string_view after =
        bytes.after.empty() ? "" : std::string_view(bytes.after).substr(offset, count);
    if (accessed_pages.contains((address + offset) / kPageBytes) || (!after.empty() && after != before)) {
      if (current == nullptr) current = &memory[address + offset];
      current->before += before;
      current->after += after;
    } else {
      current = nullptr;
    }
    offset += count;
  }
}

}  // namespace

LaunchReplay::LaunchReplay(const CapturedLaunch& launch, const Target& target, int thread_count)
    : launch_(launch),
      emulator_(target, thread_count),
      module_(launch.code, target, make_replay_options(launch)) {
  validate_launch(launch);
  const uint64_t parameter_bytes = module_.load_kernel(launch.kernel).parameter_bytes;
  require(launch.arguments.size() == parameter_bytes, "the arguments have {} bytes, but the kernel takes {}",
          launch.arguments.size(), parameter_bytes);
  reserve_memory();
}

// Overlapping tensors and ranges share a mapping. Only the pages in use take memory.
void LaunchReplay::reserve_memory() {
  std::vector<std::pair<uint64_t, uint64_t>> spans;
  const auto append_span = [&](uint64_t address, uint64_t bytes) {
    spans.emplace_back(address / kPageBytes * kPageBytes, ((address + bytes) / kPageBytes + 1) * kPageBytes);
  };
  for (const CapturedTensor& tensor : launch_.tensors) append_span(tensor.address, tensor.get_span_bytes());
  for (const auto& [address, bytes] : launch_.memory) append_span(address, bytes.before.size());
  std::ranges::sort(spans);
  for (auto span = spans.begin(); span != spans.end();) {
    auto [begin, end] = *span;
    for (; span != spans.end() && span->first <= end; ++span) end = std::max(end, span->second);
    const uint64_t bytes = end - begin;
    void* data =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED)
      throw EnvironmentError(fmt::format("cannot reserve {} bytes for a replay", bytes));
    mappings_[begin] = {{static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }},
                        bytes};
  }
}

std::span<std::byte> LaunchReplay::get_memory(uint64_t address, uint64_t bytes) const {
  const auto& [begin, mapping] = *std::prev(mappings_.upper_bound(address));
  return std::span(mapping.data.get(), mapping.bytes).subspan(address - begin, bytes);
}

void LaunchReplay::restore_memory() {
  for (const auto& [address, bytes] : launch_.memory)
    std::memcpy(get_memory(address, bytes.before.size()).data(), bytes.before.data(), bytes.before.size());
  for (const auto& [name, bytes] : launch_.variables) {
    const std::span<std::byte> variable = module_.get_variable(name);
    require(variable.size() == bytes.before.size(), "variable {:?} has {} bytes, but the code declares {}",
            name, bytes.before.size(), variable.size());
    std::ranges::copy(std::as_bytes(std::span(bytes.before)), variable.begin());
  }
}

// An access to a page that was not captured is a finding.
emulator::PageState LaunchReplay::map_page(uint64_t address) {
  accessed_pages_.insert(address / kPageBytes);
  const auto next = launch_.memory.lower_bound(address + kPageBytes);
  const bool is_captured = next != launch_.memory.begin() &&
                           std::prev(next)->first + std::prev(next)->second.before.size() > address;
  return is_captured ? emulator::PageState::in_use : emulator::PageState::unallocated;
}

void LaunchReplay::run_launch(emulator::CaseSettings settings, emulator::ptx::LaunchOptions options,
                              const std::function<void()>& modify_memory) {
  restore_memory();
  if (modify_memory) modify_memory();
  for (const CapturedTensor& tensor : launch_.tensors) {
    settings.memory.tensors.push_back({tensor.name, tensor.address, tensor.element_bytes, tensor.shape,
                                       tensor.strides, /*is_writable=*/true,
                                       get_memory(tensor.address, 0).data()});
  }
  settings.memory.map_page = [this](uint64_t address) { return map_page(address); };
  emulator_.begin_case(std::move(settings));
  kernel_info_ = module_.load_kernel(launch_.kernel);
  options.launch_info = &kernel_info_;
  options.print_text = [](std::string_view /*text*/) {};
  emulator::EmulatedDevice& device = emulator_.get_device();
  device.submit_launch(module_.make_launch(device, launch_.kernel, launch_.config,
                                           std::as_bytes(std::span(launch_.arguments)), std::move(options)));
  std::ignore = device.take_launch_error();  // It is also a finding.
}

void drop_unaccessed_pages(CapturedLaunch& launch, const Target& target) {
  constexpr size_t kMaxWholeRangeBytes = 1 << 20;
  const auto is_large = [](const auto& range) { return range.second.before.size() > kMaxWholeRangeBytes; };
  if (std::ranges::none_of(launch.memory, is_large)) return;
  std::set<uint64_t> accessed_pages;
  try {
    LaunchReplay replay(launch, target, static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U)));
    replay.run_launch({}, {.is_checked = false});
    const auto stops_launch = [](const emulator::ReportedFinding& finding) {
      using enum emulator::FindingKind;
      return finding.kind == deadlock || finding.kind == timeout || finding.kind == assertion_failed;
    };
    if (std::ranges::any_of(replay.get_emulator().list_findings(), stops_launch)) return;
    accessed_pages = replay.get_accessed_pages();
  } catch (const InvalidInputError&) {
    return;
  }
  std::map<uint64_t, CapturedBytes> memory;
  for (auto& range : launch.memory) {
    if (is_large(range)) {
      append_pages(range.first, range.second, accessed_pages, memory);
    } else {
      memory[range.first] = std::move(range.second);
    }
  }
  launch.memory = std::move(memory);
}

std::string read_fusion_record(emulator::engine::Module& module, const std::string& kernel) {
  try {
    const emulator::ptx::KernelInfo& info = module.load_kernel(kernel);
    return info.fusion == emulator::ptx::FusionSource::ptxas ? info.fusion_record : "";
  } catch (const InvalidInputError&) {
    return {};
  }
}

}  // namespace lanecheck
