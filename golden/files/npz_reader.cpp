// An .npz file is a ZIP archive of .npy files. Each is a Python dictionary literal followed by the elements.
#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <ranges>
#include <utility>

#include "golden/files/flat_layout.h"
#include "golden/files/readers.h"
#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

constexpr uint32_t kMaxNpyTextBytes = 1 << 16;

struct NpyHeader {
  std::string descr;  // byte order, kind and size, such as "<f4"
  char kind;
  int64_t element_bytes;
  bool is_big_endian;
  bool is_fortran_order;
  Shape shape;
};

// The text between `prefix` and the next `terminator`.
std::optional<std::string_view> find_field(std::string_view text, std::string_view prefix, char terminator) {
  const size_t start = text.find(prefix);
  if (start == std::string_view::npos) return std::nullopt;
  text.remove_prefix(start + prefix.size());
  if (!text.contains(terminator)) return std::nullopt;
  return text.substr(0, text.find(terminator));
}

std::optional<int64_t> parse_size(std::string_view text) {
  if (text.starts_with(' ')) text.remove_prefix(1);
  int64_t size = 0;
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), size);
  if (error != std::errc() || end != std::to_address(text.end()) || size < 0) return std::nullopt;
  return size;
}

NpyHeader read_npy_header(ZipEntryReader& reader, const std::string& key) {
  const std::string prefix = reader.read_string(8);
  require(prefix.starts_with("\x93NUMPY"), "the ZIP entry {:?} is not a NumPy array", key);
  uint32_t text_bytes = 0;
  reader.read_bytes(&text_bytes, prefix[6] == 1 ? 2 : 4);
  const std::string damage_message = fmt::format("{:?} has a damaged .npy header", key);
  require(text_bytes <= kMaxNpyTextBytes, "{}", damage_message);
  const std::string text = reader.read_string(text_bytes);

  require(!text.contains("'descr': ["), "{:?} is a structured array, which no operator takes", key);
  const std::string_view descr = find_field(text, "'descr': '", '\'').value_or("");
  require(
      descr != "|O",
      "{:?} is a pickled Python object, which lanecheck does not load; store each value under its own key",
      key);
  const auto order = find_field(text, "'fortran_order': ", ',');
  const auto dims = find_field(text, "'shape': (", ')');
  if (descr.size() < 3 || !dims || (order != "True" && order != "False"))
    throw InvalidInputError(damage_message);
  const std::optional<int64_t> size = parse_size(descr.substr(2));
  if (!size || *size > kMaxNpyTextBytes)
    throw_invalid_input("{:?} has type {:?}, which no operator takes", key, descr);

  const int64_t element_bytes = descr[1] == 'U' ? *size * 4 : *size;
  NpyHeader header{std::string(descr), descr[1], element_bytes, descr[0] == '>', order == "True", {}};
  for (const auto dim_text : std::views::split(*dims, ',')) {
    if (dim_text.empty()) continue;
    const std::optional<int64_t> dim = parse_size(std::string_view(dim_text));
    if (!dim) throw InvalidInputError(damage_message);
    header.shape.push_back(*dim);
  }
  require(std::cmp_equal(count_elements(header.shape) * element_bytes, reader.get_remaining_bytes()),
          "{:?} has {} bytes, which do not fit its shape {} and type {:?}", key, reader.get_remaining_bytes(),
          format_shape(header.shape), descr);
  return header;
}

StoredType get_npy_type(const NpyHeader& header, const std::string& key) {
  using enum StoredType::Kind;
  const int64_t size = header.element_bytes;
  if (header.kind == 'i') return {signed_integer, size};
  if (header.kind == 'u' || header.kind == 'b') return {unsigned_integer, size};
  // NumPy saves the types of ml_dtypes as void, except float8_e5m2, which it saves as "f1".
  if (header.kind == 'V' || (header.kind == 'f' && size == 1)) return {opaque, size};
  if (header.kind == 'f' && size == 8) return {float64, size};
  if (header.kind == 'f' && (size == 2 || size == 4))
    return {named, size, size == 2 ? DType::f16 : DType::f32};
  throw_invalid_input("{:?} has type {:?}, which no operator takes", key, header.descr);
}

Tensor read_npy_elements(ZipEntryReader& reader, const NpyHeader& header, DType dtype) {
  Tensor tensor = reader.read_tensor(dtype, header.shape);
  if (header.is_big_endian) {
    for (int64_t i = 0; i < tensor.size(); ++i)
      std::reverse(tensor.get_address(i), tensor.get_address(i + 1));
  }
  if (!header.is_fortran_order) return tensor;
  Shape strides = make_dense_strides({header.shape.rbegin(), header.shape.rend()});
  std::ranges::reverse(strides);
  Tensor row_major(dtype, header.shape);
  StridedLayout(header.shape, strides).load_tensor(tensor.get_address(0), row_major);
  return row_major;
}

std::string read_npy_value(ZipEntryReader& reader, const NpyHeader& header, const std::string& key) {
  require(count_elements(header.shape) == 1,
          "the .npz array {:?} must be named inputs.NAME or outputs.NAME, or be a single value", key);
  if (header.kind == 'U' || header.kind == 'S') {
    // Valid values are ASCII, so UTF-32 in either byte order differs from them only by zero bytes.
    std::string text = reader.read_string(header.element_bytes);
    std::erase(text, '\0');
    return text;
  }
  const int64_t size = header.element_bytes;
  const bool is_integer = std::string_view("biu").contains(header.kind) && size >= 1 && size <= 8;
  require(is_integer || (header.kind == 'f' && (size == 2 || size == 4 || size == 8)),
          "{:?} must be a string, an integer or a float", key);
  std::string bytes = reader.read_string(size);
  if (header.is_big_endian) std::ranges::reverse(bytes);
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data(), bytes.size());
  if (!is_integer)
    return to_string(size == 8 ? std::bit_cast<double>(bits)
                               : widen_bits(get_npy_type(header, key).named, bits));
  const uint64_t sign_bit = uint64_t{1} << (8 * size - 1);
  return header.kind == 'i' ? std::to_string(static_cast<int64_t>((bits ^ sign_bit) - sign_bit))
                            : std::to_string(bits);
}

std::string get_npz_key(const ZipEntry& entry) {
  constexpr std::string_view kExtension = ".npy";
  require(entry.name.ends_with(kExtension),
          "is a ZIP archive, but not from numpy.savez or torch.save: it contains {:?}", entry.name);
  return entry.name.substr(0, entry.name.size() - kExtension.size());
}

}  // namespace

CaseFile read_npz(const InputFile& file, const std::vector<ZipEntry>& entries) {
  Metadata metadata;
  uint64_t total_bytes = 0;
  for (const ZipEntry& entry : entries) {
    require_file_within_limit(entry.size);
    require_file_within_limit(total_bytes += entry.size);
    const std::string key = get_npz_key(entry);
    if (is_tensor_key(key)) continue;
    ZipEntryReader reader(file, entry);
    const NpyHeader header = read_npy_header(reader, key);
    require(metadata.emplace(key, read_npy_value(reader, header, key)).second, "{:?} is given twice", key);
  }

  FlatCaseBuilder builder(std::move(metadata));
  for (const ZipEntry& entry : entries) {
    const std::string key = get_npz_key(entry);
    if (!is_tensor_key(key)) continue;
    ZipEntryReader reader(file, entry);
    const NpyHeader header = read_npy_header(reader, key);
    builder.add_tensor(
        key, get_npy_type(header, key), header.shape,
        [&](DType dtype, uint64_t /*byte_count*/) { return read_npy_elements(reader, header, dtype); });
  }
  return std::move(builder).build_case_file();
}

}  // namespace lanecheck
