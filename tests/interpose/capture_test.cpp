#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <random>

#include "harness/capture/capture_format.h"
#include "harness/capture/capture_reader.h"
#include "harness/capture/capture_writer.h"
#include "harness/replay/kernel_text.h"
#include "harness/replay/launch_replay.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

// Each thread adds the variable `increment` to one 32-bit element.
constexpr const char* kIncrementPtx = R"(
.version 8.0
.target sm_90
.address_size 64
.global .align 4 .u32 increment;
.visible .entry add_increment(.param .u64 values) {
  .reg .b32 %value, %increment;
  .reg .b64 %address;
  ld.param.u64 %address, [values];
  mov.u32 %value, %tid.x;
  mad.wide.u32 %address, %value, 4, %address;
  ld.global.u32 %value, [%address];
  ld.global.u32 %increment, [increment];
  add.u32 %value, %value, %increment;
  st.global.u32 [%address], %value;
  ret;
})";

constexpr uint64_t kGpuAddress = 0x7f00'0000'0100;
constexpr uint64_t kLaunchBytes = 128;

std::string serialize_pointer(uint64_t address) {
  return {reinterpret_cast<const char*>(&address), sizeof address};
}

// The launch updates kLaunchBytes at `offset` in a pool.
CapturedLaunch make_increment_launch(uint64_t pool_bytes, uint64_t offset) {
  CapturedLaunch launch{
      .code = kIncrementPtx,
      .kernel = "add_increment",
      .config = {.block = {32, 1, 1}},
      .arguments = serialize_pointer(kGpuAddress + offset),
      .tensors = {{"pool", kGpuAddress, "int32", 4, {static_cast<int64_t>(pool_bytes / 8), 2}, {2, 1}}}};
  CapturedBytes& pool = launch.memory[kGpuAddress] = {std::string(pool_bytes, 1), std::string(pool_bytes, 1)};
  pool.after.replace(offset, kLaunchBytes, kLaunchBytes, 3);
  launch.variables["increment"] = {std::string(4, 2), std::string(4, 2)};
  return launch;
}

CaseFile build_capture(const CapturedLaunch& launch, int launch_count = 1) {
  CaptureWriter writer(find_target("sm90"));
  for (int index = 0; index < launch_count; ++index) writer.add_launch(launch, {});
  return writer.build_file();
}

bool reproduces_memory(const CapturedLaunch& launch) {
  LaunchReplay replay(launch, find_target("sm90"), 1);
  replay.run_launch({}, {.timeout_seconds = 0.05});
  return replay.get_emulator().list_findings().empty() &&
         std::ranges::all_of(launch.memory, [&](const auto& range) {
           const std::string& expected = range.second.after;
           return std::ranges::equal(replay.get_memory(range.first, expected.size()),
                                     std::as_bytes(std::span(expected)));
         });
}

TEST_CASE("a capture stores equal contents once, and replays at the GPU's addresses") {
  const CapturedLaunch launch = make_increment_launch(1024, 256);
  const CaseFile file = build_capture(launch, 3);
  CHECK(file.inputs.size() == build_capture(launch).inputs.size());
  const CaptureReader reader(file);
  REQUIRE(reader.get_launch_count() == 3);
  CapturedLaunch stored = reader.read_launch(2);
  CHECK(reproduces_memory(stored));
  stored.variables.at("increment").before[0] = 1;
  CHECK_FALSE(reproduces_memory(stored));
}

TEST_CASE("a large range keeps the pages that the launch accesses or that the GPU changed") {
  constexpr uint64_t kOffset = (1 << 20) - 0x100 - 64;  // The access straddles two pages.
  CapturedLaunch launch = make_increment_launch(4 << 20, kOffset);
  CapturedLaunch stored = CaptureReader(build_capture(launch)).read_launch(0);
  REQUIRE(stored.memory.size() == 1);
  CHECK(stored.memory.begin()->second.before.size() == 2 * emulator::kPageBytes);
  CHECK(reproduces_memory(stored));
  stored.arguments = serialize_pointer(kGpuAddress);
  CHECK_FALSE(reproduces_memory(stored));

  launch.memory.at(kGpuAddress).after.back() = 9;
  stored = CaptureReader(build_capture(launch)).read_launch(0);
  CHECK(stored.memory.size() == 2);
  CHECK_FALSE(reproduces_memory(stored));
}

TEST_CASE("a replay does not reach host memory whose address the file holds") {
  std::vector<char> host_bytes(kLaunchBytes, 7);
  const auto host_address = reinterpret_cast<uintptr_t>(host_bytes.data());
  CapturedLaunch launch = make_increment_launch(kLaunchBytes, 0);
  launch.arguments = serialize_pointer(host_address);
  CHECK_FALSE(reproduces_memory(launch));

  launch.tensors.front().address = host_address;
  launch.memory = {{host_address, launch.memory.at(kGpuAddress)}};
  CHECK(reproduces_memory(launch));
  CHECK(host_bytes == std::vector<char>(kLaunchBytes, 7));
}

TEST_CASE("a change to any dataset is refused") {
  const CaseFile original = build_capture(make_increment_launch(1024, 0));
  for (const auto& [name, tensor] : original.inputs) {
    CaseFile file = original;
    *(file.inputs[name] = tensor.make_copy()).get_address(tensor.size() / 2) ^= std::byte{1};
    CHECK_THROWS_WITH_AS(CaptureReader{file}, doctest::Contains("does not match its digest"),
                         InvalidInputError);
    file.inputs.erase(name);
    CHECK_THROWS_WITH_AS(CaptureReader{file}, doctest::Contains("is missing"), InvalidInputError);
  }
}

// The digests are made valid again, so that each mutation reaches the manifest's parser and the replay.
TEST_CASE("a mutated manifest is refused as invalid input, or replays") {
  using nlohmann::json;
  const CaseFile original = build_capture(make_increment_launch(1024, 256));
  const Tensor& text = original.inputs.at(original.get_attribute("digest"));
  const json manifest = json::parse(text.get_data<char>(), text.get_data<char>() + text.size());
  const json leaves = manifest.flatten();
  json replacements = json::parse(R"([0, 1, 3, 33, 1024, 4097, -1, 0.5, 1e30, 2147483648, 274877906944,
      4611686018427387903, 9223372036854775807, 18446744073709551615, "", "gfx942", "sm80", "a\nb", null, false, [], {}])");
  for (const json& leaf : leaves) replacements.push_back(leaf);

  const char* multiplier = std::getenv("FUZZ_ROUNDS");
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must be repeatable.
  const auto choose_entry = [&](const json& entries) {
    return std::next(entries.begin(), static_cast<int>(random() % entries.size()));
  };
  int refused_count = 0;
  int replayed_count = 0;
  for (int round = 0; round < 500 * (multiplier != nullptr ? std::stoi(multiplier) : 1); ++round) {
    json mutated = manifest;
    for (int count = 0; count <= round % 2; ++count)
      mutated[json::json_pointer(choose_entry(leaves).key())] = *choose_entry(replacements);
    if (round % 10 == 0) {
      const json::json_pointer parent = json::json_pointer(choose_entry(leaves).key()).parent_pointer();
      mutated[parent] = *choose_entry(replacements);
    }
    CaseFile file = original;
    file.attributes["digest"] = store_capture_bytes(file, mutated.dump());
    INFO(mutated.dump());
    try {
      reproduces_memory(CaptureReader(file).read_launch(0));
      ++replayed_count;
    } catch (const InvalidInputError&) {
      ++refused_count;
    }
  }
  CHECK(refused_count > 50);
  CHECK(replayed_count > 50);
}

TEST_CASE("a kernel's name is shown without its return type, template arguments and parameters") {
  CHECK(format_symbol_name("_ZN3ops5scaleIfEEvPT_") == "ops::scale");
  CHECK(format_symbol_name("_ZN12_GLOBAL__N_14fillEPf") == "fill");
  CHECK(format_symbol_name("rope_kernel") == "rope_kernel");
  CHECK(format_symbol_name("_Z") == "_Z");
}

}  // namespace
}  // namespace lanecheck
