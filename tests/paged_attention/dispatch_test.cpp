#include <doctest/doctest.h>

#include "tests/paged_attention/support.h"

namespace lanecheck::test {
namespace {

struct DispatchCase {
  std::string settings;  // relative to the default case
  Params launch_options;
  std::string target;
  std::string kernel;
  std::string reason;  // a part of it
};

void check_rows(const std::string& policy, const std::vector<DispatchCase>& rows) {
  for (DispatchCase row : rows) {
    row.launch_options["policy"] = policy;
    const LaunchResult launch =
        run_in_emulator(make_test_call("batch=2 context=20 " + row.settings), row.launch_options, row.target);
    INFO(row.settings, " on ", row.target, ": ", launch.reason);
    CHECK(launch.kernel == row.kernel);
    CHECK(launch.reason.find(row.reason) != std::string::npos);
  }
}

Params make_memory_limit(int64_t bytes) { return {{"shared_memory_limit", bytes}}; }

TEST_CASE("policy ort takes each of ONNX Runtime's fallbacks, and says why") {
  check_rows("ort",
             {{"", {}, "sm90", "xqa", "conditions for XQA hold"},
              {"metadata=0", {}, "sm90", "flash", "needs attention_metadata"},
              {"tokens=9", {}, "sm90", "flash", "one token per sequence is not proven"},
              {"tokens=2 steps=ragged", {}, "sm90", "flash", "one token per sequence is not proven"},
              {"dtype=bf16", {}, "sm90", "flash", "must be f16"},
              {"q_heads=32", {}, "sm90", "flash", "a group of 6"},
              {"head_dim=128", {}, "sm90", "flash", "head size 256"},
              {"softcap=50", {}, "sm90", "flash", "soft cap"},
              {"block_size=64", {}, "sm90", "flash", "no multiple of 128"},
              {"block_size=16", {}, "sm90", "portable", "not flash, as the block size is no multiple of 64"},
              {"", {{"disable", "xqa"}}, "sm90", "flash", "not xqa, as it is disabled"},
              {"", {{"disable", "decoder"}}, "sm90", "flash", "not xqa, as it is disabled"},
              {"", {}, "sm75", "portable", "from sm80 on"},
              {"", {}, "gfx942", "portable", "NVIDIA"},
              {"", make_memory_limit(65536), "sm90", "portable", "shared memory do not fit"},
              {"metadata=0", {{"disable", "flash"}}, "sm90", "portable", "not flash, as it is disabled"},
              {"cache_dtype=int8 metadata=0", {{"read_back_new_tokens", int64_t{1}}}, "sm90", "xqa", "hold"},
              {"cache_dtype=int8 metadata=0", {}, "sm90", "portable", "not proven"},
              {"cache_dtype=e4m3fn", {}, "sm80", "portable", "from sm89 on"},
              {"cache_dtype=e4m3fn", {}, "sm89", "xqa", "hold"}});
}

TEST_CASE("policy best takes the fastest kernel that is valid") {
  check_rows("best", {{"metadata=0 dtype=bf16 head_dim=96 block_size=16", {}, "sm90", "xqa", "few tokens"},
                      {"tokens=8", {}, "sm90", "xqa", "few tokens"},
                      {"tokens=9", {}, "sm86", "flash", "many tokens"},
                      {"tokens=9", make_memory_limit(90000), "sm90", "xqa", "not flash, as its 98320 bytes"},
                      {"", make_memory_limit(49152), "sm90", "portable", "not xqa, as its 68352 bytes"},
                      {"block_size=8", {}, "sm90", "portable", "multiple of 16"},
                      {"cache_dtype=e5m2", {}, "sm90", "portable", "e4m3fn"}});
}

TEST_CASE("a requested kernel that cannot run is reported as unsupported, not replaced") {
  check_rows("best", {{"", {{"kernel", "xqa"}}, "sm75", "", "xqa cannot run"},
                      {"", make_memory_limit(1024), "sm90", "", "portable cannot run"}});
}

}  // namespace
}  // namespace lanecheck::test
