#include "harness/interpose/offload_bundle.h"

#include <elf.h>
#include <fmt/ranges.h>
#include <zstd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "harness/interpose/binary_records.h"

namespace lanecheck::interpose {
namespace {

constexpr std::string_view kBundleMagic = "__CLANG_OFFLOAD_BUNDLE__";
constexpr std::string_view kCompressedMagic = "CCOB";

struct BundleWrapper {
  static constexpr uint32_t kMagic = 0x48495046;

  uint32_t magic;
  uint32_t version;
  const void* bundle;
};

// The identifier follows: "hipv4-amdgcn-amd-amdhsa--gfx942:xnack-".
struct BundleEntry {
  uint64_t offset;
  uint64_t bytes;
  uint64_t identifier_bytes;
};

// Version 2 has 32-bit sizes, and version 3 has 64-bit sizes.
template <class Size>
struct CompressedHeader {
  static constexpr uint16_t kZstdMethod = 1;

  uint32_t magic;
  uint16_t version;
  uint16_t method;
  Size total_bytes;
  Size decompressed_bytes;
  uint64_t hash;
};

std::string_view get_code_object_bytes(std::string_view image) {
  const auto header = read_record<Elf64_Ehdr>(image);
  uint64_t end = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
  for (uint64_t index = 0; index < header.e_shnum; ++index) {
    const auto section = read_record<Elf64_Shdr>(image, header.e_shoff + index * sizeof(Elf64_Shdr));
    if (section.sh_type != SHT_NOBITS) end = std::max(end, section.sh_offset + section.sh_size);
  }
  return get_subrange(image, 0, end);
}

template <class Size>
std::string decompress_bundle(std::string_view image) {
  const auto header = read_record<CompressedHeader<Size>>(image);
  require(header.method == header.kZstdMethod && (header.version == 2 || header.version == 3),
          "its device code is compressed in an unsupported format; compile with --no-offload-compress");
  require(header.decompressed_bytes <= INT32_MAX, "its fat binary is damaged");
  const std::string_view source = get_subrange(image, sizeof header, header.total_bytes - sizeof header);
  std::string bundle(header.decompressed_bytes, '\0');
  require(ZSTD_decompress(bundle.data(), bundle.size(), source.data(), source.size()) == bundle.size(),
          "its compressed device code is damaged");
  return bundle;
}

std::string_view select_bundle_entry(std::string_view bundle, const Target& target) {
  require(bundle.starts_with(kBundleMagic), "its device code is neither an ELF file nor an offload bundle");
  uint64_t offset = kBundleMagic.size() + sizeof(uint64_t);
  std::vector<std::string_view> architectures;
  for (auto count = read_record<uint64_t>(bundle, kBundleMagic.size()); count > 0; --count) {
    const auto entry = read_record<BundleEntry>(bundle, offset);
    const std::string_view identifier = get_subrange(bundle, offset + sizeof entry, entry.identifier_bytes);
    offset += sizeof entry + identifier.size();
    const size_t start = identifier.find("gfx");
    if (start == std::string_view::npos) continue;
    const std::string_view architecture = identifier.substr(start, identifier.find(':', start) - start);
    if (architecture == target.name) return get_subrange(bundle, entry.offset, entry.bytes);
    architectures.push_back(architecture);
  }
  require(
      architectures.empty(),
      "its code is for {0}, not for {1}; pass one of those as --target, or compile with --offload-arch={1}",
      fmt::join(architectures, ", "), target.name);
  throw_invalid_input("it contains no machine code; compile with --offload-arch={}", target.name);
}

}  // namespace

std::string extract_code_object(std::string_view image, const Target& target) {
  if (image.starts_with(ELFMAG)) return std::string(get_code_object_bytes(image));
  if (!image.starts_with(kCompressedMagic)) return std::string(select_bundle_entry(image, target));
  const std::string bundle = read_record<CompressedHeader<uint32_t>>(image).version == 2
                                 ? decompress_bundle<uint32_t>(image)
                                 : decompress_bundle<uint64_t>(image);
  return std::string(select_bundle_entry(bundle, target));
}

std::string extract_registered_code_object(const void* wrapper_address, const Target& target) {
  const auto& wrapper = *static_cast<const BundleWrapper*>(wrapper_address);
  require(wrapper.magic == BundleWrapper::kMagic, "its device code is not in HIP's fat binary format");
  return extract_code_object(make_unsized_view(wrapper.bundle), target);
}

}  // namespace lanecheck::interpose
