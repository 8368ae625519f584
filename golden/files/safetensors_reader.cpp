// A safetensors file is the length of a JSON header, the header, and the tensors' bytes.
#include <nlohmann/json.hpp>

#include "golden/files/flat_layout.h"
#include "golden/files/readers.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

using nlohmann::json;
using Kind = StoredType::Kind;

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kDamagedHeader = "cannot be read as safetensors: the header is damaged";

const std::map<std::string, StoredType> kSafetensorsTypes{{"F16", {Kind::named, 2, DType::f16}},
                                                          {"BF16", {Kind::named, 2, DType::bf16}},
                                                          {"F32", {Kind::named, 4, DType::f32}},
                                                          {"F64", {Kind::float64, 8}},
                                                          {"F8_E4M3", {Kind::named, 1, DType::e4m3fn}},
                                                          {"F8_E5M2", {Kind::named, 1, DType::e5m2}},
                                                          {"F8_E4M3FNUZ", {Kind::named, 1, DType::e4m3fnuz}},
                                                          {"F8_E5M2FNUZ", {Kind::named, 1, DType::e5m2fnuz}},
                                                          {"I8", {Kind::signed_integer, 1}},
                                                          {"I16", {Kind::signed_integer, 2}},
                                                          {"I32", {Kind::signed_integer, 4}},
                                                          {"I64", {Kind::signed_integer, 8}},
                                                          {"U8", {Kind::unsigned_integer, 1}},
                                                          {"BOOL", {Kind::unsigned_integer, 1}},
                                                          {"F8_E8M0", {Kind::unsigned_integer, 1}},
                                                          {"U16", {Kind::unsigned_integer, 2}},
                                                          {"U32", {Kind::unsigned_integer, 4}},
                                                          {"U64", {Kind::unsigned_integer, 8}}};

// The JSON library would convert 1.5 and 1e300 too.
std::vector<int64_t> parse_integers(const json& list) {
  for (const json& item : list) require(item.is_number_integer(), kDamagedHeader);
  return list;
}

CaseFile read_safetensors_data(const InputFile& file, json header, uint64_t data_offset) {
  const json& metadata = header["__metadata__"];
  FlatCaseBuilder builder(metadata.is_null() ? Metadata() : metadata.get<Metadata>());
  header.erase("__metadata__");

  const uint64_t data_bytes = file.get_size() - data_offset;
  uint64_t total_bytes = 0;
  for (const auto& [key, entry] : header.items()) {
    const std::string type = entry.at("dtype");
    require(kSafetensorsTypes.contains(type), "{:?} has type {:?}, which no operator takes", key, type);
    const Shape shape = parse_integers(entry.at("shape"));
    const std::vector<int64_t> offsets = parse_integers(entry.at("data_offsets"));
    require(offsets.size() == 2, kDamagedHeader);
    const uint64_t begin = offsets[0];
    const uint64_t end = offsets[1];
    builder.add_tensor(key, kSafetensorsTypes.at(type), shape, [&](DType dtype, uint64_t byte_count) {
      require(begin <= end && end - begin == byte_count,
              "{:?} has data_offsets that do not fit its shape and type", key);
      require(end <= data_bytes, "{:?} lies past the end: the file is truncated", key);
      // Otherwise a small file could claim any amount of memory.
      total_bytes += byte_count;
      require(total_bytes <= data_bytes, "{:?} has data_offsets that overlap another tensor's", key);
      return file.read_tensor(data_offset + begin, dtype, shape);
    });
  }
  return std::move(builder).build_case_file();
}

}  // namespace

bool is_safetensors(const InputFile& file) {
  return file.contains(kLengthBytes, 1) && file.read_string(kLengthBytes, 1) == "{";
}

CaseFile read_safetensors(const InputFile& file) {
  uint64_t header_bytes = 0;
  file.read_bytes(0, &header_bytes, kLengthBytes);
  require(header_bytes <= kMaxHeaderBytes && file.contains(kLengthBytes, header_bytes),
          "the safetensors header is truncated or damaged");
  try {
    return read_safetensors_data(file, json::parse(file.read_string(kLengthBytes, header_bytes)),
                                 kLengthBytes + header_bytes);
  } catch (const json::exception&) {
    throw_invalid_input(kDamagedHeader);
  }
}

}  // namespace lanecheck
