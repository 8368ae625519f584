#include "reference/emulator/ptx/decoding/special_registers.h"

#include <algorithm>
#include <array>
#include <map>
#include <string>

#include "reference/emulator/core/geometry.h"

namespace lanecheck::emulator::ptx {
namespace {

uint64_t get_coordinate(Index3 index, int axis) { return std::array{index.x, index.y, index.z}.at(axis); }
uint64_t get_own_lane_bit(const ThreadPosition& position) { return uint64_t{1} << position.thread % 32; }

std::map<std::string, SpecialRegister, std::less<>> make_special_registers() {
#define LANECHECK_VALUE(expression)                                                            \
  []([[maybe_unused]] const ThreadPosition& position, [[maybe_unused]] int axis) -> uint64_t { \
    return expression;                                                                         \
  }
  const auto vectors = std::to_array<SpecialRegister>({
      {"%tid",
       LANECHECK_VALUE(get_coordinate(unflatten_index(position.config.block, position.thread), axis))},
      {"%ntid", LANECHECK_VALUE(get_coordinate(position.config.block, axis))},
      {"%ctaid", LANECHECK_VALUE(get_coordinate(position.block, axis)), 0, true},
      {"%nctaid", LANECHECK_VALUE(get_coordinate(position.config.grid, axis))},
      {"%clusterid",
       LANECHECK_VALUE(get_coordinate(position.block, axis) / get_coordinate(position.config.cluster, axis)),
       0, true},
      {"%nclusterid", LANECHECK_VALUE(get_coordinate(position.config.grid, axis) /
                                      get_coordinate(position.config.cluster, axis))},
      {"%cluster_ctaid",
       LANECHECK_VALUE(get_coordinate(position.block, axis) % get_coordinate(position.config.cluster, axis)),
       0, true},
      {"%cluster_nctaid", LANECHECK_VALUE(get_coordinate(position.config.cluster, axis))},
  });
  const auto scalars = std::to_array<SpecialRegister>({
      {"%laneid", LANECHECK_VALUE(position.thread % 32)},
      {"%lanemask_eq", LANECHECK_VALUE(get_own_lane_bit(position))},
      {"%lanemask_lt", LANECHECK_VALUE(get_own_lane_bit(position) - 1)},
      {"%lanemask_le", LANECHECK_VALUE(2 * get_own_lane_bit(position) - 1)},
      {"%lanemask_ge", LANECHECK_VALUE(UINT32_MAX & -get_own_lane_bit(position))},
      {"%lanemask_gt", LANECHECK_VALUE(UINT32_MAX & -(2 * get_own_lane_bit(position)))},
      {"%cluster_ctarank", LANECHECK_VALUE(get_cluster_rank(position.config, position.block)), 0, true},
      {"%cluster_nctarank", LANECHECK_VALUE(count_elements(position.config.cluster))},
      {"%is_explicit_cluster", LANECHECK_VALUE(count_elements(position.config.cluster) > 1)},
      {"%dynamic_smem_size", LANECHECK_VALUE(position.config.dynamic_shared_bytes)},
      {"%total_smem_size",
       LANECHECK_VALUE(position.config.dynamic_shared_bytes + position.static_shared_bytes)},
      {"%envreg1", LANECHECK_VALUE(position.grid_workspace >> 32)},
      {"%envreg2", LANECHECK_VALUE(position.grid_workspace & UINT32_MAX)},
      {"%nwarpid", LANECHECK_VALUE(64)},
      {"%warpid", LANECHECK_VALUE(position.thread / 32), 0, false, true},
      {"%smid", LANECHECK_VALUE(0), 0, false, true},
      {"%nsmid", LANECHECK_VALUE(1), 0, false, true},
      {"%gridid", LANECHECK_VALUE(1), 0, false, true},
  });
#undef LANECHECK_VALUE
  std::map<std::string, SpecialRegister, std::less<>> registers;
  for (const SpecialRegister& scalar : scalars) registers.emplace(scalar.name, scalar);
  for (SpecialRegister vector : vectors) {
    for (const char* suffix : {".x", ".y", ".z"}) {
      registers.emplace(std::string(vector.name) + suffix, vector);
      ++vector.axis;
    }
  }
  return registers;
}

}  // namespace

const SpecialRegister* find_special_register(std::string_view name) {
  static const auto registers = make_special_registers();
  const auto entry = registers.find(name);
  return entry != registers.end() ? &entry->second : nullptr;
}

bool is_clock_register(std::string_view name) {
  return name == "%clock" || name == "%clock64" || name == "%globaltimer" || name == "%globaltimer_lo";
}

}  // namespace lanecheck::emulator::ptx
