// An AMD code object: an ELF file with kernels, their descriptors and a MessagePack note.
#pragma once

#include <map>
#include <memory>

#include "reference/emulator/amdgcn/module.h"
#include "reference/emulator/amdgcn/syntax.h"

struct Elf;

namespace lanecheck::emulator::amdgcn {

// As LLVM's "User Guide for AMDGPU Backend" lays it out.
struct KernelDescriptor {
  uint32_t shared_bytes;
  uint32_t private_bytes;
  uint32_t argument_bytes;
  uint32_t reserved_word;
  int64_t entry_offset;  // From the descriptor.
  std::array<uint32_t, 5> reserved_words;
  uint32_t resource_3;
  uint32_t resource_1;
  uint32_t resource_2;
  uint16_t properties;
  uint16_t argument_preload;
  uint32_t last_reserved_word;
};
static_assert(sizeof(KernelDescriptor) == 64);

struct HiddenArgument : Parameter {
  std::string kind;  // "hidden_block_count_x"
};

struct KernelDeclaration {
  std::string name;
  KernelDescriptor descriptor{};
  Region code{};  // In the code object's addresses.
  std::vector<Parameter> parameters{};
  std::vector<HiddenArgument> hidden_arguments{};
  uint64_t argument_bytes = 0;  // Including the hidden ones.
  uint64_t max_block_threads = 0;
  std::optional<uint64_t> required_block_threads{};
  uint64_t register_count = 0;
};

// Not thread-safe.
class CodeObject {
 public:
  // Throws InvalidInputError if `bytes` is malformed, or is for another target.
  CodeObject(std::string bytes, const Target& target);

  const std::map<std::string, KernelDeclaration, std::less<>>& get_kernels() const { return kernels_; }
  const std::map<std::string, std::span<std::byte>, std::less<>>& get_variables() const { return variables_; }
  const KernelMemory& get_regions() const { return regions_; }
  // The host address of the code object's address 0.
  Address get_load_address() const { return reinterpret_cast<Address>(image_.data()); }

  // Runs llvm-objdump, unless `cache_directory` has its output.
  std::vector<Statement> disassemble_kernel(const KernelDeclaration& kernel,
                                            const std::filesystem::path& cache_directory) const;
  // By statement. Without line information, a location is the statement's number and address.
  std::vector<SourceLocation> locate_statements(std::span<const Statement> statements) const;

 private:
  std::span<std::byte> get_image_range(uint64_t address, uint64_t bytes) const;
  void check_header() const;
  void load_segments();
  void read_sections();
  void read_metadata(std::string_view note, const std::map<std::string, Region>& symbols);

  std::string bytes_;
  const Target& target_;
  std::unique_ptr<Elf, int (*)(Elf*)> elf_;
  std::vector<std::byte> image_storage_;
  std::span<std::byte> image_;
  KernelMemory regions_;
  std::map<uint64_t, uint64_t> function_ends_;  // By address.
  std::map<std::string, KernelDeclaration, std::less<>> kernels_;
  std::map<std::string, std::span<std::byte>, std::less<>> variables_;
};

}  // namespace lanecheck::emulator::amdgcn
