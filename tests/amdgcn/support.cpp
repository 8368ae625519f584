#include "tests/amdgcn/support.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include "reference/process/child_process.h"
#include "reference/process/memory_file.h"

namespace lanecheck::emulator::amdgcn {
namespace {

std::string run_filter(const std::vector<std::string>& command, const std::string& input_text) {
  const FileDescriptor input = create_memory_file();
  const FileDescriptor output = create_memory_file();
  std::ofstream(input.get_proc_path()) << input_text;
  REQUIRE(ChildProcess(command, {input.get(), output.get(), STDERR_FILENO}).wait_for_exit() == 0);
  return read_file_or_empty(output.get_proc_path());
}

std::string link_object(const std::string& object) {
  return run_filter({"ld.lld-22", "-shared", "/proc/self/fd/0", "-o", "-"}, object);
}

}  // namespace

std::string assemble_kernel(const std::string& target, const std::string& body) {
  const int wave_size = find_target(target).wave_size;
  const std::string text = fmt::format(
      R"(.macro wait_all
{}
.endm
.text
.protected kernel
.globl kernel
.p2align 8
.type kernel, @function
kernel:
s_load_dwordx4 s[4:7], s[0:1], 0
v_lshlrev_b32 v1, 2, v0
wait_all
# 1 "body.s"
{}
s_endpgm
.size kernel, . - kernel
.rodata
.p2align 6
.amdhsa_kernel kernel
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_group_segment_fixed_size 1024
.amdhsa_private_segment_fixed_size 16
.amdhsa_float_denorm_mode_32 3
.amdhsa_next_free_vgpr 128
.amdhsa_next_free_sgpr 32
{}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
- {{.name: kernel, .symbol: kernel.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8, .wavefront_size: {},
   .group_segment_fixed_size: 1024, .private_segment_fixed_size: 16, .sgpr_count: 32, .vgpr_count: 32,
   .max_flat_workgroup_size: 128, .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}},
   {{.offset: 8, .size: 8, .value_kind: global_buffer}}]}}
.end_amdgpu_metadata
)",
      target == "gfx1201" ? "s_wait_idle" : "s_waitcnt vmcnt(0) lgkmcnt(0)", body,
      wave_size == 64 ? ".amdhsa_accum_offset 128" : ".amdhsa_wavefront_size32 1", wave_size);
  std::vector<std::string> command{"llvm-mc-22", "-triple=amdgcn-amd-amdhsa", "-mcpu=" + target, "-g",
                                   "-filetype=obj"};
  if (wave_size == 32) command.emplace_back("-mattr=+real-true16");
  return link_object(run_filter(command, text));
}

std::string compile_kernels(const std::string& target, const std::string& source) {
  return link_object(
      run_filter({"clang-22", "-x", "cl", "-cl-std=CL2.0", "-cl-no-stdinc", "--target=amdgcn-amd-amdhsa",
                  "-mcpu=" + target, "-nogpulib", "-O2", "-w", "-g", "-c", "-", "-o", "-"},
                 "#line 1 \"kernels.cl\"\n" + source));
}

TestRun run_code_object(const std::string& code_object, const std::vector<TestBuffer>& buffers,
                        const TestLaunch& launch) {
  Module module(code_object, find_target(launch.target), launch.module_options);
  return ptx::run_module(module, buffers, launch);
}

TestRun AssemblyFixture::run_body(const std::string& target, const std::string& body, unsigned thread_count) {
  if (thread_count == 0) thread_count = find_target(target).wave_size;
  return run_code_object(assemble_kernel(target, body), {{"a", a}, {"b", b}},
                         {.config = {.block = {thread_count, 1, 1}}, .target = target});
}

std::vector<uint32_t> AssemblyFixture::compute_lanes(const std::string& target, const std::string& body) {
  const int wave_size = find_target(target).wave_size;
  const TestRun run =
      run_body(target, fmt::format("global_load_dword v2, v1, s[4:5]\nv_mov_b32 v3, 7\nwait_all\n{}\n"
                                   "wait_all\n{}, -1\nglobal_store_dword v1, v3, s[6:7]",
                                   body, wave_size == 64 ? "s_mov_b64 exec" : "s_mov_b32 exec_lo"));
  REQUIRE(run.text == "");
  return {b.begin(), b.begin() + wave_size};
}

std::vector<uint32_t> make_lane_values(int lane_count,
                                       const std::function<uint32_t(int lane)>& compute_value) {
  std::vector<uint32_t> values(lane_count);
  for (int lane = 0; lane < lane_count; ++lane) values[lane] = compute_value(lane);
  return values;
}

}  // namespace lanecheck::emulator::amdgcn
