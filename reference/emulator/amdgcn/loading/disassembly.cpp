// Runs llvm-objdump on one kernel.
#include <fmt/ranges.h>
#include <xxhash.h>

#include "reference/emulator/amdgcn/loading/code_object.h"
#include "reference/error.h"
#include "reference/process/child_process.h"
#include "reference/process/llvm_tools.h"
#include "reference/process/memory_file.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// Ends a cached listing, so that a reader rejects one that is only partly written.
constexpr std::string_view kEndOfListing = "\nend of listing\n";

std::string run_disassembler(std::vector<std::string> command, const std::string& code_object) {
  const FileDescriptor input = create_memory_file();
  const FileDescriptor listing = create_memory_file();
  const FileDescriptor errors = create_memory_file();
  std::ofstream(input.get_proc_path()) << code_object;
  command.emplace_back("/proc/self/fd/0");
  std::optional<ChildProcess> process;
  try {
    process.emplace(command, std::vector{input.get(), listing.get(), errors.get()});
  } catch (const EnvironmentError& error) {
    throw EnvironmentError(fmt::format("{}; {}", error.what(), kLlvmInstallHint));
  }
  if (process->wait_for_exit() != 0) {
    const std::string text = read_file_or_empty(errors.get_proc_path());
    throw EnvironmentError(fmt::format("{} failed ({}); {}", command.front(), text.substr(0, text.find('\n')),
                                       kLlvmInstallHint));
  }
  return read_file_or_empty(listing.get_proc_path());
}

}  // namespace

std::vector<Statement> CodeObject::disassemble_kernel(const KernelDeclaration& kernel,
                                                      const std::filesystem::path& cache_directory) const {
  std::vector<std::string> command{get_llvm_command("llvm-objdump"),
                                   "--disassemble",
                                   "--disassemble-zeroes",
                                   fmt::format("--mcpu={}", target_.name),
                                   fmt::format("--start-address={}", kernel.code.begin),
                                   fmt::format("--stop-address={}", kernel.code.begin + kernel.code.bytes)};
  // Without it, some instructions on halves of registers do not decode.
  if (target_.wave_size == 32) command.emplace_back("--mattr=+real-true16");

  const std::span<const std::byte> code = get_image_range(kernel.code.begin, kernel.code.bytes);
  const std::string command_text = fmt::format("{}", fmt::join(command, " "));
  const XXH128_hash_t hash =
      XXH3_128bits_withSeed(code.data(), code.size(), XXH3_64bits(command_text.data(), command_text.size()));
  const std::filesystem::path path =
      cache_directory / fmt::format("listing-{:016x}{:016x}", hash.high64, hash.low64);
  std::string listing = cache_directory.empty() ? "" : read_file_or_empty(path);
  if (!listing.ends_with(kEndOfListing)) {
    listing = run_disassembler(std::move(command), bytes_);
    if (!cache_directory.empty()) {
      std::error_code error;  // A cache that cannot be written only costs time.
      std::filesystem::create_directories(cache_directory, error);
      const std::filesystem::path partial_path = fmt::format("{}.{}", path.string(), gettid());
      std::ofstream(partial_path) << listing << kEndOfListing;
      std::filesystem::rename(partial_path, path, error);
    }
  }
  return parse_listing(listing, target_.wave_size);
}

}  // namespace lanecheck::emulator::amdgcn
