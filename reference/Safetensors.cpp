// A file is the header's length as eight little-endian bytes, a JSON header, and the data.
#include "reference/Safetensors.h"

#include "support/FileUtils.h"
#include "support/Json.h"
#include "support/StringUtils.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <bit>
#include <cstring>
#include <set>

namespace attnc::cli {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);
constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000; // The limit of the safetensors library.

const std::map<std::string, DLDataType> kTypes{{"BOOL", kBoolDataType},
                                               {"F16", dataTypeOf(Dtype::F16)},
                                               {"BF16", dataTypeOf(Dtype::BF16)},
                                               {"F32", dataTypeOf(Dtype::F32)},
                                               {"F64", dataTypeOf(Dtype::F64)},
                                               {"U8", {kDLUInt, 8, 1}},
                                               {"U16", {kDLUInt, 16, 1}},
                                               {"U32", {kDLUInt, 32, 1}},
                                               {"U64", {kDLUInt, 64, 1}},
                                               {"I8", {kDLInt, 8, 1}},
                                               {"I16", {kDLInt, 16, 1}},
                                               {"I32", dataTypeOf(TensorType::I32)},
                                               {"I64", dataTypeOf(TensorType::I64)}};

Json getFieldOrNull(const Json& entry, const char* key) {
  return entry.contains(key) ? entry[key] : Json();
}

std::vector<int64_t> readNonNegativeIntegers(const std::string& name, const Json& entry,
                                             const char* key) {
  const Json list = getFieldOrNull(entry, key);
  std::vector<int64_t> counts;
  for (const Json& item : list) counts.push_back(getIntegerValue(item).value_or(-1));
  if (!list.is_array() || std::ranges::any_of(counts, [](int64_t count) { return count < 0; }))
    fail<InputError>(name, " has ", key, " ", excerpt(list.dump()),
                     ", but must be a list of non-negative integers");
  return counts;
}

HostTensor readTensor(const OpenFile& file, const std::string& name, const Json& entry,
                      int64_t dataStart, int64_t dataBytes) {
  const Json typeName = getFieldOrNull(entry, "dtype");
  const auto type = kTypes.find(typeName.is_string() ? typeName.get<std::string>() : "");
  if (type == kTypes.end())
    fail<InputError>(name, " has dtype ", excerpt(typeName.dump()),
                     ", but must be F16, BF16, F32, F64, BOOL or an integer type");
  std::vector<int64_t> shape = readNonNegativeIntegers(name, entry, "shape");
  const std::vector<int64_t> range = readNonNegativeIntegers(name, entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1] || range[1] > dataBytes)
    fail<InputError>(name, " has data_offsets [", excerpt(joined(range)),
                     "], but they must be a start and an end within the file's ", dataBytes,
                     " bytes of data. Is the file cut short?");
  if (HostTensor::computeByteCount(type->second, shape) != range[1] - range[0])
    fail<InputError>(name, " has ", range[1] - range[0], " bytes, which does not fit dtype ",
                     type->first, " and shape (", excerpt(joined(shape)), ")");

  HostTensor tensor(name, type->second, std::move(shape));
  if (!file.read(tensor.bytes().data(), tensor.bytes().size(), dataStart + range[0]))
    fail<InputError>("cannot read the data of ", name);
  return tensor;
}

/// Keeps only the entries in `requested`, and appends the other names to `skipped`. The header of a
/// checkpoint lists too many tensors for `parseJsonObject`.
Json parseHeader(const std::string& text, const std::vector<std::string>& requested,
                 std::vector<std::string>& skipped) {
  constexpr int maxDepth = 16, maxEntryValues = 1000;
  std::set<std::string> found;
  bool isRequested = true;
  int valueCount = 0;
  const auto filter = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > maxDepth) fail<InputError>("its header is nested deeper than ", maxDepth);
    if (depth == 1 && event == Json::parse_event_t::key) {
      const std::string& name = parsed.get_ref<const std::string&>();
      isRequested = std::ranges::count(requested, name);
      valueCount = 0;
      if (!isRequested && name != "__metadata__") skipped.push_back(name);
      if (isRequested && !found.insert(name).second)
        fail<InputError>("its header has the tensor ", name, " twice");
      return isRequested;
    }
    if (isRequested && ++valueCount > maxEntryValues)
      fail<InputError>("its header has an entry with more than ", maxEntryValues, " values");
    return true;
  };
  try {
    Json header = Json::parse(text, filter);
    if (!header.is_object()) fail<InputError>("its header must be a JSON object");
    return header;
  } catch (const Json::exception& error) {
    fail<InputError>("its header is not valid JSON: ", excerpt(error.what(), /*limit=*/240));
  }
}

TensorFile readFile(const std::string& path, const std::vector<std::string>& requested) {
  const OpenFile file(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0)
    fail<InputError>("cannot read it: ", std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail<InputError>("it must be a regular file");

  uint64_t headerBytes = 0;
  if (!file.read(&headerBytes, kLengthBytes, 0))
    fail<InputError>("it has only ", status.st_size, " bytes, so it is not a safetensors file");
  if (headerBytes > static_cast<uint64_t>(status.st_size - kLengthBytes))
    fail<InputError>("it is not a safetensors file, or is cut short: it has ", status.st_size,
                     " bytes, but claims a header of ", headerBytes);
  if (headerBytes > kMaxHeaderBytes)
    fail<InputError>("its header has ", headerBytes, " bytes, but the limit is ", kMaxHeaderBytes);
  std::string text(headerBytes, '\0');
  if (!file.read(text.data(), text.size(), kLengthBytes))
    fail<InputError>("cannot read its header");

  TensorFile result;
  const Json header = parseHeader(text, requested, result.skipped);
  const int64_t dataStart = kLengthBytes + headerBytes;
  for (const std::string& name : requested)
    if (header.contains(name) && !result.tensors.contains(name))
      result.tensors.emplace(
          name, readTensor(file, name, header[name], dataStart, status.st_size - dataStart));
  return result;
}

} // namespace

TensorFile readSafetensors(const std::string& path, const std::vector<std::string>& requested) {
  try {
    return readFile(path, requested);
  } catch (const InputError& error) {
    fail<InputError>(path, ": ", error.what());
  }
}

void writeSafetensors(const std::string& path,
                      const std::map<std::string, const HostTensor*>& tensors) {
  checkOutputPath(path);
  Json entries;
  std::vector<std::string_view> chunks;
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const DLDataType dtype = tensor->dtype();
    const auto type = std::ranges::find_if(
        kTypes, [&](const auto& entry) { return isSameType(entry.second, dtype); });
    const size_t size = chunks.emplace_back(tensor->bytes().data(), tensor->bytes().size()).size();
    entries[name] = {{"dtype", type->first},
                     {"shape", tensor->shape()},
                     {"data_offsets", {offset, offset + size}}};
    offset += size;
  }
  std::string header = entries.dump();
  header.append(-header.size() % kLengthBytes, ' '); // Aligns the data.
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  chunks.insert(chunks.begin(), {{length.data(), length.size()}, header});
  writeAtomically(fs::weakly_canonical(path), chunks);
}

} // namespace attnc::cli
