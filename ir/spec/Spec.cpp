// Parses, validates and serializes specs.
#include "ir/spec/Spec.h"

#include "ir/spec/StoredSpec.h"
#include "support/Json.h"
#include "support/SpellingSuggestion.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>

namespace attnc {
namespace {

constexpr size_t kMaxSpecBytes = 1 << 20;
constexpr int64_t kSampleLength = 1024;
constexpr int64_t kSamplePageSize = 16;

constexpr std::array<std::string_view, 22> kKeys{
    "dtype",    "batch",      "heads",     "kv_heads",       "q_len",   "kv_len",
    "head_dim", "v_head_dim", "scale",     "causal",         "align",   "window",
    "mask",     "dropout",    "seed",      "deterministic",  "softcap", "score",
    "keep",     "tensors",    "page_size", "batch_invariant"};

struct SizeField {
  std::string_view key;
  std::optional<int64_t> Spec::* member;
  int64_t minValue;
};

constexpr std::array<SizeField, 8> kSizes{{{"batch", &Spec::batch, 0},
                                           {"heads", &Spec::heads, 0},
                                           {"kv_heads", &Spec::kvHeads, 0},
                                           {"q_len", &Spec::qLen, 0},
                                           {"kv_len", &Spec::kvLen, 0},
                                           {"head_dim", &Spec::headDim, 1},
                                           {"v_head_dim", &Spec::vHeadDim, 0},
                                           {"page_size", &Spec::pageSize, 1}}};

/// The spellings of one value of an enum. The first is canonical.
using Spellings = std::array<std::string_view, 5>;

// Each table is in the order of its enum.
constexpr std::array<Spellings, 4> kDtypes{{{"f16", "float16", "fp16", "half"},
                                            {"bf16", "bfloat16"},
                                            {"f32", "float32", "fp32", "float", "single"},
                                            {"f64", "float64", "fp64", "double"}}};
constexpr std::array<Spellings, 7> kTensorTypes{{{"bool", "boolean"},
                                                 kDtypes[0],
                                                 kDtypes[1],
                                                 kDtypes[2],
                                                 kDtypes[3],
                                                 {"i32", "int32"},
                                                 {"i64", "int64", "long"}}};
constexpr std::array<Spellings, 2> kAligns{
    {{"top_left", "upper_left"}, {"bottom_right", "lower_right"}}};
constexpr std::array<Spellings, 2> kMasks{{{"bool", "boolean"}, {"additive"}}};

[[noreturn]] void reject(std::string_view key, std::string_view value, std::string_view allowed) {
  fail<InputError>(key, " is ", excerpt(value), ", but must be ", allowed);
}

[[noreturn]] void rejectSize(const SizeField& field, std::string_view value) {
  reject(field.key, value, concat("a whole number from ", field.minValue, " to ", kMaxSize));
}

[[noreturn]] void rejectWindow(std::string_view value) {
  reject("window", value,
         "[left, right], each side a whole number of keys from 0 up, or null for no limit");
}

[[noreturn]] void rejectScale(std::string_view value) {
  reject("scale", value, "a finite number within the range of f32");
}

[[noreturn]] void rejectDropout(std::string_view value) {
  reject("dropout", value, "a probability from 0 to 1");
}

[[noreturn]] void rejectSoftcap(std::string_view value) {
  reject("softcap", value, "a positive number within the range of f32, or 0 for none");
}

/// Converts `word` to lower case, and replaces hyphens with underscores.
std::string normalizeSpelling(std::string_view word) {
  std::string result = toLowerCase(word);
  std::ranges::replace(result, '-', '_');
  return result;
}

[[noreturn]] void rejectKey(std::string_view key) {
  const std::string word = normalizeSpelling(excerpt(key));
  if (word == kSinks || std::ranges::count(kRaggedNames, word))
    fail<InputError>(word, " is a tensor, so it belongs in tensors, as in \"tensors\": {\"", word,
                     "\": \"", word == kSinks ? "f32" : "i32", "\"}");
  fail<InputError>("unknown key \"", excerpt(key), "\"; the nearest is \"", nearest(word, kKeys),
                   "\". The keys are ", joined(kKeys));
}

template <typename Enum, size_t Count>
Enum readEnum(std::string_view key, const Json& value,
              const std::array<Spellings, Count>& choices) {
  std::string word = value.is_string() ? normalizeSpelling(value.get<std::string>()) : "";
  if (word.starts_with("torch.")) word.erase(0, std::strlen("torch."));
  std::vector<std::string_view> names;
  for (const Spellings& spellings : choices) {
    if (!word.empty() && std::ranges::count(spellings, word))
      return static_cast<Enum>(names.size());
    names.push_back(spellings[0]);
  }
  reject(key, value.dump(), "one of " + joined(names));
}

Window readWindow(const Json& value) {
  if (!value.is_array() || value.size() != 2) rejectWindow(value.dump());
  const auto readBound = [&](const Json& bound) {
    const std::optional<int64_t> count = getIntegerValue(bound);
    if (!count && !bound.is_null()) rejectWindow(value.dump());
    return count;
  };
  return {readBound(value[0]), readBound(value[1])};
}

bool readFlag(std::string_view key, const Json& value) {
  if (!value.is_boolean()) reject(key, value.dump(), "true or false");
  return value.get<bool>();
}

uint64_t readSeed(const Json& value) {
  if (value.is_number_unsigned()) return value.get<uint64_t>();
  const int64_t seed = getIntegerValue(value).value_or(-1);
  if (seed < 0) reject("seed", value.dump(), "a whole number from 0 to 2^64 - 1");
  return seed;
}

std::string readExpression(std::string_view key, const Json& value) {
  if (!value.is_string()) reject(key, value.dump(), "the text of an expression");
  return value.get<std::string>();
}

void readTensors(Spec& spec, const Json& value) {
  if (!value.is_object())
    reject("tensors", value.dump(), R"(an object of names and dtypes, such as {"slope": "f32"})");
  for (const auto& [name, type] : value.items())
    if (!type.is_null())
      spec.tensors[name] =
          readEnum<TensorType>("the dtype of " + excerpt(name), type, kTensorTypes);
}

/// The checks that `validate` omits, because each call performs them on its actual tensors.
void checkTensorsAndExpressions(const Spec& spec) {
  if (spec.tensors.size() > kMaxNamedTensors)
    fail<InputError>("tensors has ", spec.tensors.size(), " names, but the limit is ",
                     kMaxNamedTensors);
  for (const auto& [name, type] : spec.tensors) checkNamedTensor(name, elementOf(type));
  if (spec.tensors.empty())
    parseScoreAndKeep(spec.score, spec.keep, std::nullopt);
  else
    parseSpecExpressions(spec);
}

void readField(Spec& spec, std::string_view key, const Json& value) {
  if (const auto* size = std::ranges::find(kSizes, key, &SizeField::key); size != kSizes.end()) {
    spec.*size->member = getIntegerValue(value);
    if (!(spec.*size->member)) rejectSize(*size, value.dump());
  } else if (key == "dtype") {
    spec.dtype = readEnum<Dtype>(key, value, kDtypes);
  } else if (key == "scale") {
    if (!value.is_number()) rejectScale(value.dump());
    spec.scale = value.get<double>();
  } else if (key == "causal") {
    spec.causal = readFlag(key, value);
  } else if (key == "align") {
    spec.align = readEnum<Align>(key, value, kAligns);
  } else if (key == "window") {
    spec.window = readWindow(value);
  } else if (key == "mask") {
    spec.mask = readEnum<MaskKind>(key, value, kMasks);
  } else if (key == "dropout") {
    if (!value.is_number()) rejectDropout(value.dump());
    spec.dropout = value.get<double>();
  } else if (key == "seed") {
    spec.seed = readSeed(value);
  } else if (key == "deterministic") {
    spec.deterministic = readFlag(key, value);
  } else if (key == "softcap") {
    if (!value.is_number()) rejectSoftcap(value.dump());
    spec.softcap = value.get<double>();
  } else if (key == "score") {
    spec.score = readExpression(key, value);
  } else if (key == "keep") {
    spec.keep = readExpression(key, value);
  } else if (key == "tensors") {
    readTensors(spec, value);
  } else if (key == "batch_invariant") {
    spec.batchInvariant = readFlag(key, value);
  }
}

Json serializeWindow(const Window& window) {
  const auto serializeBound = [](std::optional<int64_t> bound) {
    return bound ? Json(*bound) : Json();
  };
  return Json::array({serializeBound(window.left), serializeBound(window.right)});
}

std::string readSpecFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxSpecBytes + 1, '\0');
  file.read(text.data(), text.size());
  if (!file.is_open() || file.bad()) fail<InputError>("cannot read it: ", std::strerror(errno));
  text.resize(file.gcount());
  return text;
}

} // namespace

Spec Spec::parse(std::string_view json) {
  if (json.size() > kMaxSpecBytes) fail<InputError>("the spec is larger than the limit of 1 MiB");
  const Json object = parseJsonObject(json, "the spec");
  Spec spec;
  std::set<std::string> seenKeys;
  for (const auto& [spelling, value] : object.items()) {
    const std::string key = normalizeSpelling(spelling);
    if (!std::ranges::count(kKeys, key)) rejectKey(spelling);
    if (!seenKeys.insert(key).second) fail<InputError>("the spec has the key \"", key, "\" twice");
    if (!value.is_null()) readField(spec, key, value);
  }
  validate(spec);
  checkTensorsAndExpressions(spec);
  return spec;
}

Spec Spec::load(const std::string& path) {
  try {
    const Spec spec = parseSpecFile(readSpecFile(path));
    const char* missingKey = !spec.dtype     ? "dtype"
                             : !spec.heads   ? "heads"
                             : !spec.headDim ? "head_dim"
                                             : nullptr;
    if (missingKey)
      fail<InputError>(missingKey, " is missing. A spec file needs dtype, heads and head_dim");
    parseSpecExpressions(spec);
    return spec;
  } catch (const InputError& error) {
    fail<InputError>(path, ": ", error.what());
  }
}

std::string Spec::toJson() const {
  Json object = Json::object();
  if (dtype) object["dtype"] = nameOf(*dtype);
  for (const SizeField& size : kSizes)
    if (this->*size.member) object[size.key] = *(this->*size.member);
  if (scale) object["scale"] = *scale;
  if (causal) object["causal"] = true;
  if (align) object["align"] = kAligns.at(static_cast<size_t>(*align))[0];
  if (window != Window{}) object["window"] = serializeWindow(window);
  if (mask) object["mask"] = kMasks.at(static_cast<size_t>(*mask))[0];
  if (dropout != 0) object["dropout"] = dropout;
  if (seed) object["seed"] = *seed;
  if (deterministic) object["deterministic"] = true;
  if (softcap != 0) object["softcap"] = softcap;
  if (!score.empty()) object["score"] = score;
  if (!keep.empty()) object["keep"] = keep;
  for (const auto& [name, type] : tensors) object["tensors"][name] = nameOf(elementOf(type));
  if (batchInvariant) object["batch_invariant"] = true;
  return object.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Spec Spec::withSampleShape() const {
  validate(*this);
  if (!dtype || !headDim)
    fail<InputError>(dtype ? "head_dim" : "dtype",
                     " is missing. With no tensors at hand, a spec needs dtype and head_dim");
  Spec sample = *this;
  sample.batch = batch.value_or(1);
  sample.heads = heads.value_or(kvHeads.value_or(1));
  sample.kvHeads = kvHeads.value_or(*sample.heads);
  sample.qLen = qLen.value_or(kvLen.value_or(kSampleLength));
  sample.kvLen = kvLen.value_or(*sample.qLen);
  sample.vHeadDim = vHeadDim.value_or(*headDim);
  if (tensors.contains(kPageTable)) sample.pageSize = pageSize.value_or(kSamplePageSize);
  return sample;
}

void validate(const Spec& spec) {
  for (const SizeField& field : kSizes) {
    const std::optional<int64_t>& size = spec.*field.member;
    if (size && (*size < field.minValue || *size > kMaxSize)) rejectSize(field, concat(*size));
  }
  if (spec.heads.value_or(0) && spec.kvHeads && (!*spec.kvHeads || *spec.heads % *spec.kvHeads))
    reject("kv_heads", concat(*spec.kvHeads), concat("a divisor of heads, which is ", *spec.heads));
  if (spec.scale && !(std::abs(*spec.scale) <= FLT_MAX)) rejectScale(concat(*spec.scale));
  if (spec.window.left.value_or(0) < 0 || spec.window.right.value_or(0) < 0)
    rejectWindow(serializeWindow(spec.window).dump());
  if (!(spec.dropout >= 0 && spec.dropout <= 1)) rejectDropout(concat(spec.dropout));
  if (spec.softcap != 0 && !(spec.softcap >= FLT_MIN && spec.softcap <= FLT_MAX))
    rejectSoftcap(concat(spec.softcap));
}

void checkNamedTensor(std::string_view name, DataType element) {
  constexpr size_t kMaxNameLength = 128;
  constexpr std::array<std::string_view, 8> kReservedNames{"q",   "k",   "v",          "mask",
                                                           "out", "lse", "statistics", "workspace"};
  if (!isUnreservedName(name) || name.size() > kMaxNameLength || name.starts_with("d_") ||
      std::ranges::count(kReservedNames, name))
    fail<InputError>("a tensor may not be named \"", excerpt(name), "\". A name has up to ",
                     kMaxNameLength,
                     " letters, digits and underscores, starts with neither a "
                     "digit nor d_, and has no other meaning in attnc");
  if (name == kSinks && !isFloatType(element))
    fail<InputError>("sinks has dtype ", nameOf(element), ", but must be floating");
  if (element != DataType::I32 && std::ranges::count(kRaggedNames, name))
    fail<InputError>(name, " has dtype ", nameOf(element), ", but must be i32");
}

void checkAlign(const Spec& spec, bool usesDiagonal,
                std::optional<std::pair<int64_t, int64_t>> lengths) {
  if (spec.align || !(spec.causal || spec.window != Window{} || usesDiagonal)) return;
  const auto [queryLength, kvLength] = lengths.value_or(std::pair(0, 0));
  if (lengths && (queryLength == kvLength || queryLength == 0 || kvLength == 0)) return;
  fail<InputError>("align is missing, but ",
                   spec.causal    ? "causal"
                   : usesDiagonal ? "diag"
                                  : "window",
                   " needs it when ",
                   lengths ? concat("q_len (", queryLength, ") and kv_len (", kvLength, ") differ")
                           : "each sequence has lengths of its own",
                   ". Use \"top_left\" to pair the first query with the first key, as "
                   "PyTorch does, or \"bottom_right\" to pair the last ones, as decoding does");
}

const char* nameOf(DataType element) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): these are literals.
  return kTensorTypes.at(static_cast<size_t>(element))[0].data();
}

std::string_view nameOf(Dtype dtype) { return kDtypes.at(static_cast<size_t>(dtype))[0]; }

DataType elementOf(Dtype dtype) {
  constexpr std::array elements{DataType::F16, DataType::BF16, DataType::F32, DataType::F64};
  return elements.at(static_cast<size_t>(dtype));
}

DLDataType dataTypeOf(DataType element) {
  if (element == DataType::Bool) return kBoolDataType;
  const DLDataTypeCode code = !isFloatType(element)       ? kDLInt
                              : element == DataType::BF16 ? kDLBfloat
                                                          : kDLFloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * getByteWidth(element)), 1};
}

DLDataType dataTypeOf(TensorType type) { return dataTypeOf(elementOf(type)); }

DLDataType dataTypeOf(Dtype dtype) { return dataTypeOf(elementOf(dtype)); }

} // namespace attnc
