#include "reference/emulator/amdgcn/loading/code_object.h"

#include <fmt/ranges.h>
#include <gelf.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <ranges>

#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {
namespace {

constexpr uint64_t kMaxImageBytes = uint64_t{1} << 30;
constexpr uint64_t kMaxArgumentBytes = 1 << 20;
constexpr uint32_t kMetadataNoteType = 32;
constexpr uint32_t kAbsoluteRelocation = 3;
constexpr uint32_t kRelativeRelocation = 13;

struct Processor {
  std::string_view name;
  uint32_t machine_flag;  // The low byte of e_flags.
};

constexpr auto kProcessors = std::to_array<Processor>(
    {{"gfx942", 0x4c}, {"gfx950", 0x4f}, {"gfx1100", 0x41}, {"gfx1151", 0x4a}, {"gfx1201", 0x4e}});

Elf* open_elf(std::string& bytes) {
  elf_version(EV_CURRENT);
  return elf_memory(bytes.data(), bytes.size());
}

void read_arguments(const nlohmann::json& entry, KernelDeclaration& kernel) {
  kernel.argument_bytes = entry.at(".kernarg_segment_size");
  for (const nlohmann::json& argument : entry.value(".args", nlohmann::json::array())) {
    const Parameter parameter{argument.at(".offset"), argument.at(".size")};
    require(std::max(parameter.offset, parameter.bytes) <= kMaxArgumentBytes,
            "kernel {} has an argument of {} bytes at offset {}", kernel.name, parameter.bytes,
            parameter.offset);
    kernel.argument_bytes = std::max(kernel.argument_bytes, parameter.offset + parameter.bytes);
    std::string kind = argument.at(".value_kind");
    if (kind.starts_with("hidden_")) {
      kernel.hidden_arguments.push_back({parameter, std::move(kind)});
    } else {
      kernel.parameters.push_back(parameter);
    }
  }
  require(kernel.argument_bytes <= kMaxArgumentBytes, "the arguments of kernel {} exceed {} bytes",
          kernel.name, kMaxArgumentBytes);
}

}  // namespace

CodeObject::CodeObject(std::string bytes, const Target& target)
    : bytes_(std::move(bytes)), target_(target), elf_(open_elf(bytes_), elf_end) {
  check_header();
  load_segments();
  read_sections();
}

void CodeObject::check_header() const {
  const auto processor = std::ranges::find(kProcessors, target_.name, &Processor::name);
  require(processor != kProcessors.end(), "AMD code objects run on the targets {}, not on {}",
          fmt::join(kProcessors | std::views::transform(&Processor::name), ", "), target_.name);
  GElf_Ehdr header;
  require(gelf_getehdr(elf_.get(), &header) != nullptr && header.e_machine == EM_AMDGPU,
          "the code object is not an ELF file for an AMD GPU");
  require(header.e_type == ET_DYN, "the code object is not linked");
  const uint32_t machine_flag = header.e_flags & 0xff;
  const auto actual = std::ranges::find(kProcessors, machine_flag, &Processor::machine_flag);
  require(
      actual == processor, "the code object is for {}, which target {} cannot run",
      actual != kProcessors.end() ? std::string(actual->name) : fmt::format("processor {:#x}", machine_flag),
      target_.name);
}

std::span<std::byte> CodeObject::get_image_range(uint64_t address, uint64_t bytes) const {
  require(address <= image_.size() && bytes <= image_.size() - address,
          "the code object refers to {} bytes at {:#x}, outside its segments", bytes, address);
  return image_.subspan(address, bytes);
}

void CodeObject::load_segments() {
  std::vector<GElf_Phdr> segments;
  uint64_t image_bytes = 0;
  GElf_Phdr header;
  for (int index = 0; gelf_getphdr(elf_.get(), index, &header) != nullptr; ++index) {
    if (header.p_type != PT_LOAD) continue;
    require(std::max(header.p_vaddr, header.p_memsz) <= kMaxImageBytes,
            "the code object's segments exceed 1 GiB");
    require(header.p_filesz <= header.p_memsz && header.p_offset <= bytes_.size() &&
                header.p_filesz <= bytes_.size() - header.p_offset,
            "the code object is truncated");
    image_bytes = std::max(image_bytes, header.p_vaddr + header.p_memsz);
    segments.push_back(header);
  }
  image_storage_.resize(image_bytes + kPageBytes);
  image_ = std::span(image_storage_)
               .subspan(-reinterpret_cast<Address>(image_storage_.data()) % kPageBytes, image_bytes);
  for (const GElf_Phdr& segment : segments) {
    std::memcpy(image_.data() + segment.p_vaddr, bytes_.data() + segment.p_offset, segment.p_filesz);
    ((segment.p_flags & PF_W) != 0 ? regions_.variables : regions_.constants)
        .push_back({get_load_address() + segment.p_vaddr, segment.p_memsz});
  }
}

void CodeObject::read_sections() {
  Elf* elf = elf_.get();
  std::map<std::string, Region> symbols;
  std::vector<std::string_view> notes;
  for (Elf_Scn* section = elf_nextscn(elf, nullptr); section != nullptr;
       section = elf_nextscn(elf, section)) {
    GElf_Shdr header;
    Elf_Data* data = elf_getdata(section, nullptr);
    if (gelf_getshdr(section, &header) == nullptr || data == nullptr) continue;
    GElf_Sym symbol;
    if (header.sh_type == SHT_DYNSYM || header.sh_type == SHT_SYMTAB) {
      for (int index = 0; gelf_getsym(data, index, &symbol) != nullptr; ++index) {
        const char* name = elf_strptr(elf, header.sh_link, symbol.st_name);
        GElf_Shdr owner;
        if (name == nullptr || gelf_getshdr(elf_getscn(elf, symbol.st_shndx), &owner) == nullptr) continue;
        if (GELF_ST_TYPE(symbol.st_info) == STT_OBJECT) symbols[name] = {symbol.st_value, symbol.st_size};
        // A function that is written in assembly may have no size.
        if (GELF_ST_TYPE(symbol.st_info) == STT_FUNC)
          function_ends_[symbol.st_value] =
              symbol.st_size != 0 ? symbol.st_value + symbol.st_size : owner.sh_addr + owner.sh_size;
      }
    } else if (header.sh_type == SHT_RELA && (header.sh_flags & SHF_ALLOC) != 0) {
      Elf_Data* symbol_table = elf_getdata(elf_getscn(elf, header.sh_link), nullptr);
      GElf_Rela relocation;
      for (int index = 0; gelf_getrela(data, index, &relocation) != nullptr; ++index) {
        const uint32_t type = GELF_R_TYPE(relocation.r_info);
        Address value = get_load_address() + relocation.r_addend;
        if (type != kRelativeRelocation) {
          require(type == kAbsoluteRelocation &&
                      gelf_getsym(symbol_table, GELF_R_SYM(relocation.r_info), &symbol) != nullptr &&
                      symbol.st_shndx != SHN_UNDEF,
                  "the code object has a relocation of type {} that the emulator cannot resolve", type);
          value += symbol.st_value;
        }
        std::memcpy(get_image_range(relocation.r_offset, sizeof value).data(), &value, sizeof value);
      }
    } else if (header.sh_type == SHT_NOTE) {
      GElf_Nhdr note;
      size_t name_offset = 0;
      size_t content_offset = 0;
      for (size_t next = 0; (next = gelf_getnote(data, next, &note, &name_offset, &content_offset)) != 0;) {
        if (note.n_type == kMetadataNoteType)
          notes.emplace_back(static_cast<const char*>(data->d_buf) + content_offset, note.n_descsz);
      }
    }
  }
  require(!notes.empty(), "the code object has no metadata note; it needs code object version 3 or later");
  try {
    for (const std::string_view note : notes) read_metadata(note, symbols);
  } catch (const nlohmann::json::exception& error) {
    throw_invalid_input("the code object's metadata is malformed: {}", error.what());
  }
  for (const auto& [name, region] : symbols) {
    if (!name.ends_with(".kd")) variables_[name] = get_image_range(region.begin, region.bytes);
  }
}

void CodeObject::read_metadata(std::string_view note, const std::map<std::string, Region>& symbols) {
  const nlohmann::json metadata = nlohmann::json::from_msgpack(note.begin(), note.end());
  for (const nlohmann::json& entry : metadata.at("amdhsa.kernels")) {
    KernelDeclaration kernel{entry.at(".name")};
    const auto symbol = symbols.find(entry.at(".symbol"));
    require(symbol != symbols.end(), "the code object has no descriptor for kernel {}", kernel.name);
    const Address descriptor_address = symbol->second.begin;
    std::memcpy(&kernel.descriptor, get_image_range(descriptor_address, sizeof kernel.descriptor).data(),
                sizeof kernel.descriptor);
    const auto function = function_ends_.find(descriptor_address + kernel.descriptor.entry_offset);
    require(function != function_ends_.end(), "the code object has no function for kernel {}", kernel.name);
    kernel.code = {function->first, function->second - function->first};
    read_arguments(entry, kernel);
    kernel.max_block_threads = entry.at(".max_flat_workgroup_size");
    kernel.register_count = entry.at(".vgpr_count");
    if (const auto size = entry.find(".reqd_workgroup_size"); size != entry.end())
      kernel.required_block_threads =
          size->at(0).get<uint64_t>() * size->at(1).get<uint64_t>() * size->at(2).get<uint64_t>();
    std::string name = kernel.name;
    kernels_.emplace(std::move(name), std::move(kernel));
  }
}

}  // namespace lanecheck::emulator::amdgcn
