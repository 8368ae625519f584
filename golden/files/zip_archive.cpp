#include "golden/files/zip_archive.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "golden/files/stored_tensor.h"
#include "reference/error.h"
#include "reference/tensor/storage.h"

namespace lanecheck {
namespace {

constexpr const char* kDamagedZip =
    "cannot be read as a ZIP archive (.npz or .pt): it is truncated or damaged";

template <class Integer>
Integer read_field(std::string_view record, size_t offset) {
  require(offset + sizeof(Integer) <= record.size(), kDamagedZip);
  Integer value = 0;
  std::memcpy(&value, &record[offset], sizeof value);
  return value;
}

std::string read_record(const InputFile& file, uint64_t offset, uint64_t size, std::string_view signature) {
  require(file.contains(offset, size), kDamagedZip);
  std::string record = file.read_string(offset, size);
  require(record.starts_with(signature), kDamagedZip);
  return record;
}

struct ZipDirectoryLocation {
  uint64_t offset;
  uint64_t entry_count;
};

ZipDirectoryLocation find_zip_directory(const InputFile& file) {
  // The end record may be followed by a comment of up to 64 KiB, and preceded by the ZIP64 locator.
  constexpr size_t kLocatorBytes = 20;
  const uint64_t tail_bytes = std::min<uint64_t>(file.get_size(), 1 << 17);
  const std::string tail = file.read_string(file.get_size() - tail_bytes, tail_bytes);
  const size_t end = tail.rfind("PK\5\6");
  require(end != std::string::npos, kDamagedZip);
  if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, 4, "PK\6\7") != 0)
    return {read_field<uint32_t>(tail, end + 16), read_field<uint16_t>(tail, end + 10)};
  const std::string end64 =
      read_record(file, read_field<uint64_t>(tail, end - kLocatorBytes + 8), 56, "PK\6\6");
  return {read_field<uint64_t>(end64, 48), read_field<uint64_t>(end64, 32)};
}

// Each field that is saturated in the 32-bit record has a 64-bit value in the extra field with ID 1.
void apply_zip64_fields(std::string_view extra, std::initializer_list<uint64_t*> fields) {
  size_t offset = 0;
  while (offset + 4 <= extra.size() && read_field<uint16_t>(extra, offset) != 1)
    offset += 4 + read_field<uint16_t>(extra, offset + 2);
  offset += 4;
  for (uint64_t* field : fields) {
    if (*field != UINT32_MAX) continue;
    *field = read_field<uint64_t>(extra, offset);
    offset += sizeof(uint64_t);
  }
}

// Advances `offset` to the next record of the central directory.
ZipEntry read_zip_entry(const InputFile& file, uint64_t& offset) {
  const std::string record = read_record(file, offset, 46, "PK\1\2");
  const size_t name_bytes = read_field<uint16_t>(record, 28);
  const size_t extra_bytes = read_field<uint16_t>(record, 30);
  const std::string name_and_extra = read_record(file, offset + record.size(), name_bytes + extra_bytes, "");
  offset += record.size() + name_and_extra.size() + read_field<uint16_t>(record, 32);

  const int method = read_field<uint16_t>(record, 10);
  ZipEntry entry{.name = name_and_extra.substr(0, name_bytes),
                 .is_compressed = method != 0,
                 .checksum = read_field<uint32_t>(record, 16),
                 .size = read_field<uint32_t>(record, 24),
                 .stored_size = read_field<uint32_t>(record, 20),
                 .data_offset = 0};
  const bool is_encrypted = (read_field<uint16_t>(record, 8) & 1) != 0;
  require(!is_encrypted && (method == 0 || method == Z_DEFLATED),
          "the ZIP entry {:?} is encrypted, or compressed with a method other than deflate", entry.name);
  uint64_t header_offset = read_field<uint32_t>(record, 42);
  apply_zip64_fields(name_and_extra.substr(name_bytes), {&entry.size, &entry.stored_size, &header_offset});

  const std::string header = read_record(file, header_offset, 30, "PK\3\4");
  entry.data_offset =
      header_offset + header.size() + read_field<uint16_t>(header, 26) + read_field<uint16_t>(header, 28);
  require(file.contains(entry.data_offset, entry.stored_size) &&
              (entry.is_compressed || entry.size == entry.stored_size),
          kDamagedZip);
  return entry;
}

}  // namespace

std::vector<ZipEntry> read_zip_directory(const InputFile& file) {
  auto [offset, entry_count] = find_zip_directory(file);
  std::vector<ZipEntry> entries;
  while (entries.size() < entry_count) entries.push_back(read_zip_entry(file, offset));
  // A count that is too small would silently drop tensors or parameters.
  require(!file.contains(offset, 4) || file.read_string(offset, 4) != "PK\1\2", kDamagedZip);
  return entries;
}

ZipEntryReader::ZipEntryReader(const InputFile& file, const ZipEntry& entry)
    : file_(file), entry_(entry), stream_(std::make_unique<z_stream>()) {
  if (inflateInit2(stream_.get(), -MAX_WBITS) != Z_OK) throw std::bad_alloc();
}

ZipEntryReader::~ZipEntryReader() { inflateEnd(stream_.get()); }

void ZipEntryReader::inflate_bytes(void* destination, uint32_t byte_count) {
  stream_->next_out = static_cast<Bytef*>(destination);
  stream_->avail_out = byte_count;
  while (stream_->avail_out > 0) {
    if (stream_->avail_in == 0) {
      compressed_block_ =
          file_.read_string(entry_.data_offset + stream_->total_in,
                            std::min<uint64_t>(entry_.stored_size - stream_->total_in, 1 << 16));
      stream_->next_in = reinterpret_cast<Bytef*>(compressed_block_.data());
      stream_->avail_in = compressed_block_.size();
    }
    const int status = inflate(stream_.get(), Z_NO_FLUSH);
    require(status == Z_OK || (status == Z_STREAM_END && stream_->avail_out == 0),
            "the ZIP entry {:?} is damaged: it cannot be decompressed", entry_.name);
  }
}

void ZipEntryReader::read_bytes(void* destination, uint32_t byte_count) {
  require(byte_count <= get_remaining_bytes(), "the ZIP entry {:?} is truncated", entry_.name);
  if (entry_.is_compressed) {
    inflate_bytes(destination, byte_count);
  } else {
    file_.read_bytes(entry_.data_offset + position_, destination, byte_count);
  }
  position_ += byte_count;
  checksum_ = crc32(checksum_, static_cast<const Bytef*>(destination), byte_count);
  require(get_remaining_bytes() > 0 || checksum_ == entry_.checksum,
          "the ZIP entry {:?} is damaged: its CRC-32 does not match", entry_.name);
}

std::string ZipEntryReader::read_string(uint32_t byte_count) {
  std::string text(byte_count, '\0');
  read_bytes(text.data(), byte_count);
  return text;
}

Tensor ZipEntryReader::read_tensor(DType dtype, const Shape& shape) {
  if (!entry_.is_compressed && get_remaining_bytes() >= kMinPoolBytes)
    return file_.read_tensor(entry_.data_offset + position_, dtype, shape);
  return read_sequentially(dtype, shape,
                           [&](std::byte* destination, int64_t count) { read_bytes(destination, count); });
}

}  // namespace lanecheck
