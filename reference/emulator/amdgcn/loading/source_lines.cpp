// Finds each statement's source line in the code object's DWARF sections.
#include <dwarf.h>
#include <elfutils/libdw.h>
#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "reference/emulator/amdgcn/loading/code_object.h"
#include "reference/emulator/engine/program.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// By statement: the calls that it was inlined into, outermost first, and then its own line.
using CallChains = std::vector<std::vector<SourceLocation>>;

Dwarf_Word read_number(Dwarf_Die* entry, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr(entry, name, &attribute), &value);
  return value;
}

void add_call_site(Dwarf_Die* call, Dwarf_Files* files, std::span<const Statement> statements,
                   CallChains& chains) {
  const char* path = dwarf_filesrc(files, read_number(call, DW_AT_call_file), nullptr, nullptr);
  const auto line = static_cast<int>(read_number(call, DW_AT_call_line));
  if (path == nullptr || line == 0) return;
  Dwarf_Addr base = 0;
  Dwarf_Addr begin = 0;
  Dwarf_Addr end = 0;
  for (ptrdiff_t next = 0; (next = dwarf_ranges(call, next, &base, &begin, &end)) > 0;) {
    for (auto statement = std::ranges::lower_bound(statements, begin, {}, &Statement::address);
         statement != statements.end() && statement->address < end; ++statement)
      chains[statement - statements.begin()].push_back({path, line});
  }
}

void add_call_sites(Dwarf_Die* parent, Dwarf_Files* files, std::span<const Statement> statements,
                    CallChains& chains) {
  Dwarf_Die child;
  for (int status = dwarf_child(parent, &child); status == 0; status = dwarf_siblingof(&child, &child)) {
    const int tag = dwarf_tag(&child);
    if (tag == DW_TAG_subprogram && dwarf_haspc(&child, statements.front().address) != 1) continue;
    if (tag == DW_TAG_inlined_subroutine) add_call_site(&child, files, statements, chains);
    add_call_sites(&child, files, statements, chains);
  }
}

CallChains find_call_chains(Elf* elf, std::span<const Statement> statements) {
  CallChains chains(statements.size());
  const std::unique_ptr<Dwarf, int (*)(Dwarf*)> dwarf(dwarf_begin_elf(elf, DWARF_C_READ, nullptr), dwarf_end);
  Dwarf_Die unit;
  for (Dwarf_CU* cursor = nullptr;
       dwarf && dwarf_get_units(dwarf.get(), cursor, &cursor, nullptr, nullptr, &unit, nullptr) == 0;) {
    Dwarf_Files* files = nullptr;
    if (dwarf_haspc(&unit, statements.front().address) != 1 || dwarf_getsrcfiles(&unit, &files, nullptr) != 0)
      continue;
    add_call_sites(&unit, files, statements, chains);
    for (auto [statement, chain] : std::views::zip(statements, chains)) {
      Dwarf_Line* row = dwarf_getsrc_die(&unit, statement.address);
      const char* path = dwarf_linesrc(row, nullptr, nullptr);
      int line = 0;
      if (path != nullptr && dwarf_lineno(row, &line) == 0 && line > 0) chain.push_back({path, line});
    }
  }
  return chains;
}

}  // namespace

std::vector<SourceLocation> CodeObject::locate_statements(std::span<const Statement> statements) const {
  std::vector<SourceLocation> locations;
  CallChains chains = find_call_chains(elf_.get(), statements);
  // The compiler gives no line to an instruction that it merged from several.
  std::optional<SourceLocation> latest_location;
  for (auto [statement, chain] : std::views::zip(statements, chains)) {
    std::ranges::reverse(chain);
    if (!chain.empty()) latest_location = select_kernel_location(std::move(chain));
    locations.push_back(
        latest_location ? *latest_location
                        : SourceLocation{"amdgcn", static_cast<int>(locations.size()) + 1, 0,
                                         fmt::format("{} at {:#x}", statement.mnemonic, statement.address)});
  }
  return locations;
}

}  // namespace lanecheck::emulator::amdgcn
