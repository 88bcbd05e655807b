#include "runtime/storage/FormatSupport.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

namespace attnc {

const Json* findMember(const Json& object, std::string_view key) {
  if (!object.is_object()) return nullptr;
  for (const auto& [name, value] : object.get_ref<const Json::object_t&>())
    if (name.size() == key.size() && (name == key || toLowerCase(name) == key)) return &value;
  return nullptr;
}

const Json& getMember(const Json& object, std::string_view key) {
  const Json* member = findMember(object, key);
  if (!member) fail<InputError>("the key \"", key, "\" is missing");
  return *member;
}

std::string formatJsonExcerpt(const Json& value) {
  return excerpt(value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace));
}

std::string replaceAll(std::string text, std::string_view from, std::string_view to) {
  for (size_t index = text.find(from); index != text.npos;
       index = text.find(from, index + to.size()))
    text.replace(index, from.size(), to);
  return text;
}

} // namespace attnc
