#include "runtime/storage/Serialize.h"

#include "runtime/storage/FormatSupport.h"
#include "runtime/storage/FormatV1.h"
#include "runtime/storage/Schema.h"
#include "support/StringUtils.h"

#include <sha2.h>

namespace attnc {
namespace {

template <typename Value>
concept Scalar = std::is_arithmetic_v<Value> || std::is_same_v<Value, std::string>;
template <typename Value>
concept Optional = requires(Value value) { value.has_value(); };

template <typename Struct> void forEachField(auto visit) {
  std::apply([&](const auto&... fields) { (visit(fields.key, fields.member), ...); },
             schema::kFields<Struct>);
}

/// The keys that lead to a value. They are formatted only for an error message.
struct Path {
  std::string_view key;
  const Path* parent = nullptr;

  std::string format() const { return parent ? concat(parent->format(), ".", key) : concat(key); }
};

[[noreturn]] void rejectValue(const Path& path, const Json& json, std::string_view expected) {
  fail<InputError>(path.format(), " is ", formatJsonExcerpt(json), "; expected ", expected);
}

template <typename Value> Value fromJson(const Json& json, const Path& path);

template <typename Enum> Enum readEnum(const Json& json, const Path& path) {
  const std::string stored = toLowerCase(fromJson<std::string>(json, path));
  for (const auto& [value, name] : schema::kNames<Enum>)
    if (name == stored) return value;
  std::vector<std::string_view> names;
  names.reserve(schema::kNames<Enum>.size());
  for (const auto& [value, name] : schema::kNames<Enum>) names.push_back(name);
  rejectValue(path, json, "one of " + joined(names));
}

template <typename Struct> Struct readStruct(const Json& json, const Path& path) {
  if (!json.is_object()) rejectValue(path, json, "an object");
  for (const auto& item : json.items()) {
    const std::string stored = toLowerCase(item.key());
    bool isKnown = false;
    forEachField<Struct>([&](std::string_view key, auto) { isKnown |= key == stored; });
    if (!isKnown)
      fail<InputError>(path.format(), " has the unknown key \"", excerpt(item.key()), "\"");
  }
  Struct value{};
  forEachField<Struct>([&]<typename Member>(std::string_view key, Member Struct::* member) {
    const Json* stored = findMember(json, key);
    if (!stored) fail<InputError>(path.format(), ".", key, " is missing");
    value.*member = fromJson<Member>(*stored, {key, &path});
  });
  return value;
}

template <typename Value> Value fromJson(const Json& json, const Path& path) {
  if constexpr (std::is_same_v<Value, bool>) {
    if (!json.is_boolean()) rejectValue(path, json, "true or false");
    return json.get<bool>();
  } else if constexpr (std::is_integral_v<Value>) {
    const std::optional<int64_t> number = getIntegerValue(json);
    if (!number || !std::in_range<Value>(*number))
      rejectValue(path, json, concat("a ", 8 * sizeof(Value), "-bit integer"));
    return static_cast<Value>(*number);
  } else if constexpr (std::is_same_v<Value, std::string>) {
    if (!json.is_string()) rejectValue(path, json, "a string");
    return json.get<Value>();
  } else if constexpr (std::is_same_v<Value, Program>) {
    if (json.is_null()) return {};
    // A stored expression is only compared, so it needs no syntax tree.
    const auto [inCompiler, stored] = schema::kFloatTypeName;
    return {{}, replaceAll(toLowerCase(fromJson<std::string>(json, path)), stored, inCompiler)};
  } else if constexpr (std::is_enum_v<Value>) {
    return readEnum<Value>(json, path);
  } else if constexpr (Optional<Value>) {
    return json.is_null() ? Value() : fromJson<typename Value::value_type>(json, path);
  } else if constexpr (std::ranges::range<Value>) {
    if (!json.is_array()) rejectValue(path, json, "an array");
    Value elements;
    for (const Json& element : json)
      elements.push_back(fromJson<typename Value::value_type>(element, path));
    return elements;
  } else {
    return readStruct<Value>(json, path);
  }
}

using NameColumn = std::string_view schema::ParameterName::*;

void renameParameters(std::vector<std::string>& parameters, NameColumn from, NameColumn to) {
  for (std::string& parameter : parameters)
    for (const schema::ParameterName& name : schema::kParameterNames)
      if (const size_t length = (name.*from).size();
          parameter.starts_with(name.*from) &&
          (parameter.size() == length || parameter[length] == '.')) {
        parameter.replace(0, length, name.*to);
        break;
      }
}

} // namespace

template <typename Value> Json toJson(const Value& value) {
  if constexpr (Scalar<Value>) {
    return value;
  } else if constexpr (std::is_same_v<Value, Program>) {
    const auto [inCompiler, stored] = schema::kFloatTypeName;
    return value ? Json(replaceAll(std::string(value.text()), inCompiler, stored)) : Json();
  } else if constexpr (std::is_enum_v<Value>) {
    for (const auto& [enumerator, name] : schema::kNames<Value>)
      if (enumerator == value) return name;
    fail<CompilerError>("enumerator ", static_cast<int>(value), " has no stored name");
  } else if constexpr (Optional<Value>) {
    return value ? toJson(*value) : Json();
  } else if constexpr (std::ranges::range<Value>) {
    Json array = Json::array();
    for (const auto& element : value) array.push_back(toJson(element));
    return array;
  } else {
    Json object = Json::object();
    // An ordered object copies its members, with their subtrees, whenever it grows.
    auto& members = object.get_ref<Json::object_t&>();
    members.reserve(std::tuple_size_v<decltype(schema::kFields<Value>)>);
    forEachField<Value>([&](std::string_view key, auto member) {
      members.emplace_back(key, toJson(value.*member));
    });
    return object;
  }
}

template <typename Value> Value readMember(const Json& object, std::string_view key) {
  return fromJson<Value>(getMember(object, key), {key});
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ATTNC_INSTANTIATE(Type)                                                                    \
  template Json toJson(const Type&);                                                               \
  template Type readMember(const Json&, std::string_view);
NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ATTNC_INSTANTIATE, KernelKey, Variant, Schedule, Target,
                                         int, std::string, Shape))

std::string serialize(const KernelKey& key) { return toJson(key).dump(); }

std::string serialize(const Artifact& artifact) {
  Artifact stored = artifact;
  renameParameters(stored.parameters, &schema::ParameterName::inCompiler,
                   &schema::ParameterName::stored);
  std::string bytes;
  Json::to_msgpack(toJson(stored), bytes);
  return bytes;
}

std::optional<Artifact> deserializeArtifact(std::string_view bytes, int formatVersion) {
  try {
    Json json = Json::from_msgpack(bytes);
    if (formatVersion == 1) json = v1::upgradeArtifact(json);
    auto artifact = fromJson<Artifact>(json, {"artifact"});
    renameParameters(artifact.parameters, &schema::ParameterName::stored,
                     &schema::ParameterName::inCompiler);
    return artifact;
  } catch (const Json::exception&) {
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::string_view consumeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

std::string sha256(std::string_view first, std::string_view second) {
  SHA2_CTX state;
  SHA256Init(&state);
  for (const std::string_view part : {first, second})
    SHA256Update(&state, reinterpret_cast<const uint8_t*>(part.data()), part.size());
  std::array<char, SHA256_DIGEST_STRING_LENGTH> hex{};
  return SHA256End(&state, hex.data());
}

} // namespace attnc
