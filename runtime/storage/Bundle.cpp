#include "runtime/storage/Bundle.h"

#include "runtime/storage/FormatV1.h"
#include "runtime/storage/Serialize.h"
#include "support/Environment.h"
#include "support/FileUtils.h"
#include "support/StringUtils.h"

#include <zstd.h>

#include <map>

namespace attnc {
namespace {

constexpr std::string_view kMagic = "attnc bundle ";
constexpr int64_t kMaxBundleBytes = int64_t{4} << 30;
constexpr size_t kMaxArtifactBytes = 256 << 20;
constexpr int kCompressionLevel = 9;

/// Calls `read`, and logs an InputError instead of propagating it. A later release may store
/// kernels and records with unknown fields; they apply only to calls that this release cannot make.
void skipIfUnsupported(const std::filesystem::path& path, auto read) {
  try {
    read();
  } catch (const InputError& error) {
    logEvent(concat("skipping a part of ", path.string(), ": ", error.what()));
  }
}

Bundle::Row readEntry(const Json& entry, std::string_view packed) {
  const KernelVersions versions{readMember<int>(entry, "abi_version"),
                                readMember<int>(entry, "numerics_version"),
                                readMember<int>(entry, "compiler_revision")};
  if (versions.abi != KernelVersions().abi)
    fail<InputError>("abi_version is ", versions.abi, "; expected ", KernelVersions().abi);
  return {readMember<KernelKey>(entry, "key"), packed, versions};
}

} // namespace

Bundle::Bundle(const std::filesystem::path& file) : path(file) {
  try {
    bytes_ = readWholeFile(file, kMaxBundleBytes);
    parse();
  } catch (const InputError& error) {
    fail<InputError>("the bundle ", file.string(), ": ", error.what());
  } catch (const Json::exception&) {
    fail<InputError>("the bundle ", file.string(), ": its table is malformed");
  }
}

void Bundle::parse() {
  std::string_view remaining = bytes_;
  const std::string_view headerLine = consumeLine(remaining);
  if (!headerLine.starts_with(kMagic)) fail<InputError>("it is not a file from `attnc build`");
  const std::string_view version = headerLine.substr(kMagic.size());
  for (int supportedVersion = 1; supportedVersion <= kFormatVersion; ++supportedVersion)
    if (version == std::to_string(supportedVersion)) formatVersion_ = supportedVersion;
  if (!formatVersion_)
    fail<InputError>("it has format version ", excerpt(version), ", but attnc ", attnc_version(),
                     " reads versions 1 to ", kFormatVersion);
  if (const std::string_view checksum = consumeLine(remaining); checksum != sha256(remaining))
    fail<InputError>("it is damaged or cut short. Copy or build it again");

  const Json table = Json::parse(consumeLine(remaining));
  for (const Json& row : table.at("kernels")) {
    const size_t offset = row.at("offset"), size = row.at("bytes");
    if (offset > remaining.size() || size > remaining.size() - offset)
      fail<InputError>("its table points past its end");
    skipIfUnsupported(path, [&] {
      rows.push_back(readEntry(formatVersion_ == 1 ? v1::upgradeKernelKey(row.at("key")) : row,
                               remaining.substr(offset, size)));
    });
  }
  for (const Json& record : table.at("records"))
    skipIfUnsupported(path, [&] { records.push_back(TuningRecord::parse(record)); });
}

std::string Bundle::pack(const Artifact& artifact) {
  const std::string uncompressed = serialize(artifact);
  std::string packed(ZSTD_compressBound(uncompressed.size()), '\0');
  const size_t size = ZSTD_compress(packed.data(), packed.size(), uncompressed.data(),
                                    uncompressed.size(), kCompressionLevel);
  if (ZSTD_isError(size)) fail<SystemError>("cannot compress a kernel: ", ZSTD_getErrorName(size));
  packed.resize(size);
  return packed;
}

Artifact Bundle::unpack(const Row& row) const {
  const auto size = ZSTD_getFrameContentSize(row.packed.data(), row.packed.size());
  if (size <= kMaxArtifactBytes) {
    std::string uncompressed(size, '\0');
    if (ZSTD_decompress(uncompressed.data(), size, row.packed.data(), row.packed.size()) == size)
      if (std::optional<Artifact> artifact = deserializeArtifact(uncompressed, formatVersion_))
        return std::move(*artifact);
  }
  fail<InputError>("the bundle ", path.string(), " holds a kernel that attnc ", attnc_version(),
                   " cannot read");
}

std::string Bundle::serializeBundle(std::span<const Row> rows,
                                    std::span<const TuningRecord> records, const Json& notes) {
  Json table{{"notes", notes}, {"kernels", Json::array()}, {"records", Json::array()}};
  std::string code;
  std::map<std::string_view, size_t> offsets; // Different keys may compile to the same code.
  for (const auto& [key, packed, versions] : rows) {
    const auto [offset, isNew] = offsets.emplace(packed, code.size());
    if (isNew) code += packed;
    table["kernels"].push_back({{"key", toJson(key)},
                                {"abi_version", versions.abi},
                                {"numerics_version", versions.numerics},
                                {"compiler_revision", versions.compilerRevision},
                                {"offset", offset->second},
                                {"bytes", packed.size()}});
  }
  for (const TuningRecord& record : records) table["records"].push_back(record.toJson());
  const std::string body = concat(table.dump(), "\n", code);
  return concat(kMagic, kFormatVersion, "\n", sha256(body), "\n", body);
}

} // namespace attnc
