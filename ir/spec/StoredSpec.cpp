#include "ir/spec/StoredSpec.h"

#include "ir/expression/Upgrade.h"
#include "support/Json.h"

#include <algorithm>
#include <array>

namespace attnc {
namespace {

/// The first keys of every recorded spec, in order.
constexpr std::array<std::string_view, 8> kRecordedKeys{
    "dtype", "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_head_dim"};

bool containsSlash(std::string_view text) { return text.find('/') != text.npos; }

/// Returns nullopt unless `json` is compact and contains a `/`, which may need an upgrade.
std::optional<Json> parseCompactObject(std::string_view json) {
  if (!containsSlash(json)) return std::nullopt;
  Json object = parseJsonObject(json, "the spec");
  if (object.dump() != json) return std::nullopt;
  return object;
}

bool startsWithRecordedKeys(const Json& object) {
  auto entry = object.begin();
  return object.size() >= kRecordedKeys.size() &&
         std::ranges::all_of(kRecordedKeys,
                             [&](std::string_view key) { return (entry++).key() == key; });
}

Spec parseUpgraded(Json object) {
  for (const char* key : {"score", "keep"})
    if (const auto text = object.find(key); text != object.end() && text->is_string())
      *text = upgradeIntegerDivisions(key, text->get<std::string>());
  return Spec::parse(object.dump());
}

} // namespace

std::string formatOpSpec(const Spec& spec) {
  // The trailing space prevents `parseOpSpec` from classifying the text as compact JSON.
  return spec.toJson() + (containsSlash(spec.score) || containsSlash(spec.keep) ? " " : "");
}

Spec parseOpSpec(std::string_view json) {
  std::optional<Json> object = parseCompactObject(json);
  return object ? parseUpgraded(std::move(*object)) : Spec::parse(json);
}

Spec parseSpecFile(std::string_view contents) {
  std::optional<Json> object =
      parseCompactObject(contents.substr(0, contents.find_last_not_of("\r\n") + 1));
  if (!object || !startsWithRecordedKeys(*object)) return Spec::parse(contents);
  return parseUpgraded(std::move(*object));
}

} // namespace attnc
