#include "passes/LoweringSettings.h"

#include "ir/kernel/ScheduleSchema.h"

#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace attnc {

template <>
inline constexpr auto schema::kNames<LoweringStage> =
    std::to_array<schema::Name<LoweringStage>>({{LoweringStage::Imported, "imported"},
                                                {LoweringStage::Attn, "attn"},
                                                {LoweringStage::Tiled, "tiled"},
                                                {LoweringStage::Tile, "tile"},
                                                {LoweringStage::Nv, "nv"},
                                                {LoweringStage::Lowered, "lowered"},
                                                {LoweringStage::Legalized, "legalized"}});

namespace {

constexpr StringLiteral kSettingsAttribute = "attn.settings";

template <typename Settings, typename Visitor>
void forEachField(Settings& settings, Visitor visit) {
  visit("stage", settings.stage);
  std::apply([&](auto... field) { (visit(field.key, settings.schedule.*field.member), ...); },
             schema::kFields<Schedule>);
  std::apply([&](auto... field) { (visit(field.key, settings.target.*field.member), ...); },
             schema::kFields<Target>);
}

template <typename Enum> StringRef getEnumName(Enum value) {
  return std::ranges::find(schema::kNames<Enum>, value, &schema::Name<Enum>::first)->second;
}

template <typename Field> Attribute encodeField(Builder builder, Field value) {
  if constexpr (std::is_enum_v<Field>)
    return builder.getStringAttr(getEnumName(value));
  else if constexpr (std::is_same_v<Field, bool>)
    return builder.getBoolAttr(value);
  else
    return builder.getI64IntegerAttr(value);
}

/// Returns false if `attribute` is not a value of the field's type.
template <typename Field> bool decodeField(Attribute attribute, Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    for (auto [value, name] : schema::kNames<Field>)
      if (attribute == StringAttr::get(attribute.getContext(), name)) field = value;
  } else if (auto integer = dyn_cast<IntegerAttr>(attribute)) {
    field = static_cast<Field>(integer.getValue().getLimitedValue());
  }
  return encodeField(Builder(attribute.getContext()), field) == attribute;
}

Attribute parseOverride(Builder builder, StringRef text) {
  if (text == "true" || text == "false") return builder.getBoolAttr(text == "true");
  if (int64_t number = 0; llvm::to_integer(text, number)) return builder.getI64IntegerAttr(number);
  return builder.getStringAttr(text);
}

} // namespace

StringRef getStageName(LoweringStage stage) { return getEnumName(stage); }

void attachSettings(ModuleOp module, const LoweringSettings& settings) {
  NamedAttrList entries;
  forEachField(settings, [&](StringRef key, auto value) {
    entries.set(key, encodeField(Builder(module), value));
  });
  module->setAttr(kSettingsAttribute, entries.getDictionary(module.getContext()));
}

FailureOr<LoweringSettings> readSettings(ModuleOp module, ArrayRef<std::string> overrides) {
  NamedAttrList entries(module->getAttrOfType<DictionaryAttr>(kSettingsAttribute));
  for (const StringRef assignment : overrides) {
    const auto [key, text] = assignment.split('=');
    if (key.empty()) return module.emitError("a setting has no key: ") << assignment;
    entries.set(key, parseOverride(Builder(module), text));
  }
  LoweringSettings settings;
  for (const NamedAttribute entry : entries) {
    bool isValid = false;
    forEachField(settings, [&](StringRef key, auto& field) {
      if (key == entry.getName()) isValid = decodeField(entry.getValue(), field);
    });
    if (!isValid)
      return module.emitError("unknown setting or invalid value: ")
             << entry.getName().getValue() << " = " << entry.getValue();
  }
  return settings;
}

} // namespace attnc
