// Reads ZIP and ZIP64 archives with zlib. Debian's libzip links OpenSSL, its libarchive links libxml2 and
// ICU, and its minizip misreads ZIP64, which Python writes from 2 GiB.
#pragma once

#include <memory>

#include "golden/files/input_file.h"

struct z_stream_s;

namespace lanecheck {

struct ZipEntry {
  std::string name;
  bool is_compressed;
  uint32_t checksum;
  uint64_t size;
  uint64_t stored_size;
  uint64_t data_offset;
};

std::vector<ZipEntry> read_zip_directory(const InputFile& file);

// Reads an entry from its start, and verifies its checksum when the last byte is read.
class ZipEntryReader {
 public:
  ZipEntryReader(const InputFile& file, const ZipEntry& entry);
  ZipEntryReader(const ZipEntryReader&) = delete;
  ZipEntryReader& operator=(const ZipEntryReader&) = delete;
  ~ZipEntryReader();

  uint64_t get_remaining_bytes() const { return entry_.size - position_; }
  void read_bytes(void* destination, uint32_t byte_count);
  std::string read_string(uint32_t byte_count);
  // Reads the rest of the entry. A large uncompressed tensor is mapped, so its checksum is not verified.
  Tensor read_tensor(DType dtype, const Shape& shape);

 private:
  void inflate_bytes(void* destination, uint32_t byte_count);

  const InputFile& file_;
  const ZipEntry& entry_;
  std::unique_ptr<z_stream_s> stream_;
  std::string compressed_block_;
  uint64_t position_ = 0;
  uint32_t checksum_ = 0;
};

}  // namespace lanecheck
