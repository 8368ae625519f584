#include "harness/interpose/fatbinary.h"

#include <lz4.h>
#include <zstd.h>

#include <cstring>
#include <optional>
#include <sstream>
#include <string_view>
#include <utility>

#include "harness/interpose/binary_records.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

struct FatbinaryHeader {
  static constexpr uint32_t kMagic = 0xba55ed50;

  uint32_t magic;
  uint16_t version;
  uint16_t header_bytes;
  uint64_t entry_bytes;
};

struct FatbinaryWrapper {
  static constexpr uint32_t kMagic = 0x466243b1;
  static constexpr uint32_t kLinkedVersion = 2;  // nvlink's output, for relocatable device code.

  uint32_t magic;
  uint32_t version;
  const char* container;
};

struct EntryHeader {
  static constexpr uint16_t kPtxKind = 1;
  static constexpr uint64_t kLz4Flag = 0x2000;
  static constexpr uint64_t kZstdFlag = 0x8000;
  static constexpr uint64_t kArchitectureSpecificFlag = 0x100000;  // The suffix of compute_90a.

  uint16_t kind;
  uint16_t version;
  uint32_t header_bytes;
  uint64_t payload_bytes;
  uint32_t compressed_bytes;
  uint32_t options_offset;  // Of an OptionsReference in the header, or 0.
  uint32_t ptx_version;
  int32_t architecture;
  uint32_t name_offset;
  uint32_t name_bytes;
  uint64_t flags;
  uint64_t unused;
  uint64_t decompressed_bytes;

  bool is_architecture_specific() const { return (flags & kArchitectureSpecificFlag) != 0; }
  auto get_specificity() const { return std::pair(architecture, is_architecture_specific()); }
};

struct OptionsReference {
  uint32_t offset;
  uint32_t bytes;
};

std::string decompress_payload(const EntryHeader& header, std::string_view payload) {
  if ((header.flags & (EntryHeader::kLz4Flag | EntryHeader::kZstdFlag)) == 0) return std::string(payload);
  const std::string_view source = get_subrange(payload, 0, header.compressed_bytes);
  require(header.decompressed_bytes <= INT32_MAX, "its fat binary is damaged");
  std::string text(header.decompressed_bytes, '\0');
  const bool is_complete =
      (header.flags & EntryHeader::kZstdFlag) != 0
          ? ZSTD_decompress(text.data(), text.size(), source.data(), source.size()) == text.size()
          : LZ4_decompress_safe(source.data(), text.data(), static_cast<int>(source.size()),
                                static_cast<int>(text.size())) == std::ssize(text);
  require(is_complete, "its compressed PTX is damaged");
  return text;
}

// Only these are passed on, since other options of ptxas name files to read or write.
void parse_ptxas_options(std::string_view text, CodeImage& image) {
  std::istringstream options{std::string(text)};
  for (std::string option; options >> option;) {
    std::string value;
    if (option == "--fmad" && options >> value) {
      image.allows_fusion = value != "false";
    } else if (option == "--opt-level" && options >> value) {
      image.ptxas_options.push_back("-O" + value);
    } else if (option == "--fmad=false" || option == "-fmad=false") {
      image.allows_fusion = false;
    } else if (option == "-g" || option == "--device-debug") {
      image.ptxas_options.emplace_back("-O0");
    } else if (option.size() == 3 && option.starts_with("-O")) {
      image.ptxas_options.push_back(option);
    }
  }
}

CodeImage read_entry(std::string_view entry) {
  const auto header = read_record<EntryHeader>(entry);
  CodeImage image{decompress_payload(header, get_subrange(entry, header.header_bytes, header.payload_bytes)),
                  header.architecture};
  image.code.resize(std::strlen(image.code.c_str()));
  if (header.options_offset != 0) {
    const auto options = read_record<OptionsReference>(entry, header.options_offset);
    parse_ptxas_options(get_subrange(entry, options.offset, options.bytes), image);
  }
  return image;
}

}  // namespace

CodeImage extract_ptx(const void* wrapper_address, const Target& target) {
  const auto& wrapper = *static_cast<const FatbinaryWrapper*>(wrapper_address);
  require(wrapper.magic == FatbinaryWrapper::kMagic, "its device code is not in nvcc's fat binary format");
  require(wrapper.version != FatbinaryWrapper::kLinkedVersion,
          "its device code is relocatable, and linking leaves no PTX; compile without -rdc=true or -dc");
  const auto container = read_record<FatbinaryHeader>({wrapper.container, sizeof(FatbinaryHeader)});
  require(container.magic == FatbinaryHeader::kMagic, "its fat binary is damaged");

  std::optional<std::string_view> best_entry;
  int newer_architecture = 0;
  for (std::string_view entries(wrapper.container + container.header_bytes, container.entry_bytes);
       !entries.empty();) {
    const auto header = read_record<EntryHeader>(entries);
    require(header.header_bytes >= sizeof header, "its fat binary is damaged");
    const std::string_view entry = get_subrange(entries, 0, header.header_bytes + header.payload_bytes);
    entries.remove_prefix(entry.size());
    if (header.kind != EntryHeader::kPtxKind) continue;
    if (header.is_architecture_specific() ? header.architecture != target.generation
                                          : header.architecture > target.generation) {
      newer_architecture = header.architecture;
    } else if (!best_entry ||
               header.get_specificity() > read_record<EntryHeader>(*best_entry).get_specificity()) {
      best_entry = entry;
    }
  }
  if (best_entry) return read_entry(*best_entry);
  require(
      newer_architecture == 0,
      "its PTX is for compute_{0}, which {1} cannot run; pass --target sm{0}, or compile with -arch=sm_{2}",
      newer_architecture, target.name, target.generation);
  throw_invalid_input(
      "it contains no PTX; compile with -arch=sm_{0}, or add -gencode "
      "arch=compute_{0},code=compute_{0}",
      target.generation);
}

}  // namespace lanecheck::interpose
