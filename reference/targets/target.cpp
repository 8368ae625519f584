#include "reference/targets/target.h"

#include <array>
#include <charconv>
#include <map>
#include <mutex>
#include <string>

#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr int64_t kKiB = 1024;

constexpr Target make_nvidia_target(std::string_view name, int generation, int64_t shared_kib,
                                    Evidence matrix_unit) {
  const bool is_measured = matrix_unit == Evidence::measured;
  const Evidence documented_evidence = is_measured ? Evidence::measured : Evidence::published;
  const Evidence special_functions = is_measured ? Evidence::measured : Evidence::assumed;
  return {name,
          Vendor::nvidia,
          generation,
          32,
          DType::e4m3fn,
          shared_kib * kKiB,
          documented_evidence,
          documented_evidence,
          special_functions,
          matrix_unit};
}

constexpr Target make_amd_target(std::string_view name, int generation, int wave_size, DType e4m3,
                                 int64_t shared_kib) {
  return {name,
          Vendor::amd,
          generation,
          wave_size,
          e4m3,
          shared_kib * kKiB,
          Evidence::published,
          Evidence::published,
          Evidence::assumed,
          Evidence::assumed};
}

constexpr Target exclude_from_fallback(Target target) {
  target.is_fallback = false;
  return target;
}

// Ascending within a vendor.
constexpr std::array kTargets{
    make_nvidia_target("sm75", 75, 64, Evidence::assumed),
    make_nvidia_target("sm80", 80, 163, Evidence::published),
    make_nvidia_target("sm86", 86, 99, Evidence::published),
    // Later GPUs have less shared memory, as sm86 does.
    exclude_from_fallback(make_nvidia_target("sm87", 87, 163, Evidence::assumed)),
    make_nvidia_target("sm89", 89, 99, Evidence::published),
    make_nvidia_target("sm90", 90, 227, Evidence::measured),
    make_nvidia_target("sm100", 100, 227, Evidence::published),
    make_nvidia_target("sm120", 120, 99, Evidence::published),
    make_amd_target("gfx90a", 0x90a, 64, DType::e4m3fn, 64),
    make_amd_target("gfx942", 0x942, 64, DType::e4m3fnuz, 64),
    make_amd_target("gfx950", 0x950, 64, DType::e4m3fn, 160),
    make_amd_target("gfx1100", 0x1100, 32, DType::e4m3fn, 64),
    make_amd_target("gfx1151", 0x1151, 32, DType::e4m3fn, 64),
    make_amd_target("gfx1201", 0x1201, 32, DType::e4m3fn, 64),
    make_amd_target("gfx1250", 0x1250, 32, DType::e4m3fn, 320),
};

// RDNA (gfx1000 and later) and CDNA differ in wave size, so neither is a substitute for the other.
int get_architecture_family(Vendor vendor, int generation) {
  return vendor == Vendor::nvidia ? 0 : generation < 0x1000 ? 1 : 2;
}

// "sm90" for nvcc's "sm_90a", and "gfx942" for ROCm's "gfx942:xnack-".
std::string normalize_target_name(std::string_view name) {
  if (name.starts_with("gfx")) return std::string(name.substr(0, name.find(':')));
  if (!name.starts_with("sm")) return std::string(name);
  name.remove_prefix(name.starts_with("sm_") ? 3 : 2);
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  return "sm" + std::string(name);
}

Target make_nearest_target(std::string_view name) {
  const Vendor vendor = name.starts_with("gfx") ? Vendor::amd : Vendor::nvidia;
  const std::string_view prefix = vendor == Vendor::amd ? "gfx" : "sm";
  const std::string_view digits = name.starts_with(prefix) ? name.substr(prefix.size()) : "";
  int generation = 0;
  const auto [end, error] =
      std::from_chars(digits.begin(), digits.end(), generation, vendor == Vendor::amd ? 16 : 10);
  const bool is_plausible = vendor == Vendor::amd ? generation >= 0x900 && generation < 0x2000
                                                  : generation >= 50 && generation < 200;
  require(error == std::errc{} && end == digits.end() && is_plausible,
          "unknown target '{}'; `lanecheck list targets` shows the known ones", name);

  const Target* nearest = nullptr;
  for (const Target& listed_target : kTargets) {
    if (get_architecture_family(listed_target.vendor, listed_target.generation) !=
        get_architecture_family(vendor, generation))
      continue;
    if (!listed_target.is_fallback) continue;
    // AMD's last digit is a stepping, and gfx940 and gfx941 have the FP8 dialect of gfx942.
    const int max_generation = vendor == Vendor::amd ? generation | 0xf : generation;
    if (nearest == nullptr || listed_target.generation <= max_generation) nearest = &listed_target;
  }
  Target target = nearest != nullptr ? *nearest : kTargets.front();
  target.generation = generation;
  target.geometry = target.conversions = target.special_functions = target.matrix_unit = Evidence::assumed;
  return target;
}

}  // namespace

std::string_view get_name(Evidence evidence) {
  constexpr std::array<std::string_view, 3> kNames{"assumed", "published", "measured"};
  return kNames.at(static_cast<size_t>(evidence));
}

std::span<const Target> get_all_targets() { return kTargets; }

const Target& find_target(std::string_view name) {
  const std::string normalized_name = normalize_target_name(name);
  for (const Target& target : kTargets) {
    if (target.name == normalized_name) return target;
  }
  static std::mutex mutex;
  static std::map<std::string, Target> unlisted_targets;
  const std::scoped_lock lock(mutex);
  auto& [stored_name, target] =
      *unlisted_targets.try_emplace(normalized_name, make_nearest_target(normalized_name)).first;
  target.name = stored_name;
  return target;
}

}  // namespace lanecheck
