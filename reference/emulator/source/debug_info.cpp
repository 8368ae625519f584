#include "reference/emulator/source/debug_info.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <boost/core/demangle.hpp>
#include <map>
#include <mutex>
#include <span>

namespace lanecheck::emulator {
namespace {

// Guards the libdw session and the cache of layouts, which describe the process and not a device.
std::mutex debug_info_mutex;

// The standard callback would also query debuginfod servers.
int skip_separate_debug_info(Dwfl_Module*, void**, const char*, Dwarf_Addr, const char*, const char*,
                             GElf_Word, char**) {
  return -1;
}

Dwfl_Module* find_module(uintptr_t address) {
  static constexpr Dwfl_Callbacks kCallbacks{dwfl_linux_proc_find_elf, skip_separate_debug_info, nullptr,
                                             nullptr};
  static Dwfl* const session = dwfl_begin(&kCallbacks);
  // Reading the process's mappings is slow, since every fiber stack and device page range has one.
  if (Dwfl_Module* module = dwfl_addrmodule(session, address)) return module;
  // Modules that are reported again keep their handles and tables.
  dwfl_report_begin(session);
  dwfl_linux_proc_report(session, getpid());
  dwfl_report_end(session, nullptr, nullptr);
  return dwfl_addrmodule(session, address);
}

Dwarf_Word read_attribute(Dwarf_Die* entry, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr(entry, name, &attribute), &value);
  return value;
}

// Appends the inlined calls below `parent` that contain `address`, innermost first. dwarf_getscopes does not
// search the member functions of local classes, which include lambdas.
bool collect_call_sites(Dwarf_Die* parent, Dwarf_Addr address, Dwarf_Files* files,
                        std::vector<SourceLocation>& frames) {
  Dwarf_Die child;
  for (int status = dwarf_child(parent, &child); status == 0; status = dwarf_siblingof(&child, &child)) {
    if (!collect_call_sites(&child, address, files, frames) && dwarf_haspc(&child, address) != 1) continue;
    if (dwarf_tag(&child) == DW_TAG_inlined_subroutine && dwarf_haspc(&child, address) == 1) {
      const char* path = dwarf_filesrc(files, read_attribute(&child, DW_AT_call_file), nullptr, nullptr);
      if (path != nullptr)
        frames.push_back({path, static_cast<int>(read_attribute(&child, DW_AT_call_line))});
    }
    return true;
  }
  return false;
}

// The instruction's line, then the call sites that it was inlined into. Empty without a line table.
std::vector<SourceLocation> find_inlined_frames(uintptr_t address) {
  Dwfl_Module* module = find_module(address);
  Dwarf_Addr bias = 0;
  Dwarf_Die* unit = dwfl_module_addrdie(module, address, &bias);
  int line = 0;
  const char* path =
      dwfl_lineinfo(dwfl_module_getsrc(module, address), nullptr, &line, nullptr, nullptr, nullptr);
  Dwarf_Files* files = nullptr;
  if (path == nullptr || dwarf_getsrcfiles(unit, &files, nullptr) != 0) return {};
  std::vector<SourceLocation> frames{{path, line}};
  collect_call_sites(unit, address - bias, files, frames);
  return frames;
}

bool is_library_frame(const SourceLocation& frame) {
  return frame.path.starts_with("/usr/include/") || frame.path.contains("/include/c++/") ||
         frame.path.contains("kernels/device/") || frame.path.contains("reference/emulator/");
}

// "tile" for the mangled name of "void scan<4>(float*)::tile"
std::string get_unqualified_name(const char* symbol) {
  const std::string name = boost::core::demangle(symbol);
  return name.substr(name.rfind(':') + 1);
}

std::vector<ThreadLocalVariable> find_thread_local_variables(uintptr_t code_address) {
  Dwarf_Addr bias = 0;
  Elf* elf = dwfl_module_getelf(find_module(code_address), &bias);
  std::vector<ThreadLocalVariable> variables;
  for (Elf_Scn* section = elf_nextscn(elf, nullptr); section != nullptr;
       section = elf_nextscn(elf, section)) {
    GElf_Shdr header;
    if (gelf_getshdr(section, &header) == nullptr || header.sh_type != SHT_SYMTAB) continue;
    Elf_Data* table = elf_getdata(section, nullptr);
    GElf_Sym symbol;
    for (int index = 0; gelf_getsym(table, index, &symbol) != nullptr; ++index) {
      if (GELF_ST_TYPE(symbol.st_info) != STT_TLS || symbol.st_size == 0) continue;
      // In a shared object, a thread-local symbol's value is its offset in the thread-local block.
      variables.push_back({get_unqualified_name(elf_strptr(elf, header.sh_link, symbol.st_name)),
                           symbol.st_value, symbol.st_size});
    }
  }
  std::ranges::sort(variables, {}, &ThreadLocalVariable::offset);
  return variables;
}

struct LayoutSearch {
  uintptr_t anchor_address;
  LibraryLayout layout{};
};

// Returns 1, which ends the iteration, if the library contains the anchor.
int read_segments(dl_phdr_info* library, size_t /*size*/, void* argument) {
  auto& [anchor_address, layout] = *static_cast<LayoutSearch*>(argument);
  layout = {};
  layout.anchor_offset = anchor_address - reinterpret_cast<uintptr_t>(library->dlpi_tls_data);
  for (const ElfW(Phdr) & segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type == PT_TLS) {
      layout.thread_local_bytes = segment.p_memsz;
    } else if (segment.p_type == PT_LOAD) {
      ((segment.p_flags & PF_W) != 0 ? layout.writable_segments : layout.read_only_segments)
          .push_back({library->dlpi_addr + segment.p_vaddr, segment.p_memsz});
    }
  }
  return layout.anchor_offset < layout.thread_local_bytes ? 1 : 0;
}

}  // namespace

SourceLocation find_source_location(const void* return_address) {
  const std::scoped_lock lock(debug_info_mutex);
  std::vector<SourceLocation> frames = find_inlined_frames(reinterpret_cast<uintptr_t>(return_address) - 1);
  std::erase_if(frames, is_library_frame);
  if (frames.empty()) return {};
  const auto kernel_frame = std::ranges::find(frames, frames.back().path, &SourceLocation::path);
  if (kernel_frame != frames.begin()) kernel_frame->inlined_location = frames.front().format_brief();
  return *kernel_frame;
}

const LibraryLayout& get_library_layout(const void* (*get_anchor)()) {
  static std::map<uintptr_t, LibraryLayout> layouts;
  const std::scoped_lock lock(debug_info_mutex);
  const auto code_address = reinterpret_cast<uintptr_t>(get_anchor);
  const auto [entry, is_new] = layouts.try_emplace(code_address);
  if (is_new) {
    LayoutSearch search{reinterpret_cast<uintptr_t>(get_anchor())};
    dl_iterate_phdr(read_segments, &search);
    entry->second = std::move(search.layout);
    entry->second.thread_local_variables = find_thread_local_variables(code_address);
  }
  return entry->second;
}

}  // namespace lanecheck::emulator
