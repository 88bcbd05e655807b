#include "support/BuildId.h"

#include "support/Errors.h"

#include <link.h>

#include <algorithm>
#include <span>

namespace attnc {
namespace {

using Segment = ElfW(Phdr);

std::string findIdInNotes(const char* notes, const Segment& segment) {
  const auto alignUp = [&](size_t size) { return (size + segment.p_align - 1) & -segment.p_align; };
  for (size_t offset = 0; offset < segment.p_memsz;) {
    const auto* note = reinterpret_cast<const ElfW(Nhdr)*>(notes + offset);
    const char* ownerName = notes + offset + sizeof *note;
    const size_t descriptorOffset = offset + alignUp(sizeof *note + note->n_namesz);
    if (note->n_type == NT_GNU_BUILD_ID && std::string_view(ownerName) == "GNU") {
      std::string hex;
      for (const unsigned char byte : std::string_view(notes + descriptorOffset, note->n_descsz))
        hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
      return hex;
    }
    offset = descriptorOffset + alignUp(note->n_descsz);
  }
  return {};
}

int findBuildId(dl_phdr_info* object, size_t /*size*/, void* result) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const uintptr_t ownAddress = reinterpret_cast<uintptr_t>(&findBuildId) - object->dlpi_addr;
  if (std::ranges::none_of(segments, [&](const Segment& segment) {
        return segment.p_type == PT_LOAD && ownAddress - segment.p_vaddr < segment.p_memsz;
      }))
    return 0;
  auto& id = *static_cast<std::string*>(result);
  for (const Segment& segment : segments)
    if (segment.p_type == PT_NOTE && id.empty())
      id = findIdInNotes(reinterpret_cast<const char*>(object->dlpi_addr + segment.p_vaddr),
                         segment);
  return 1;
}

} // namespace

std::string buildId() {
  std::string id;
  dl_iterate_phdr(findBuildId, &id);
  if (id.empty()) throw CompilerError("attnc was linked without --build-id, which its cache needs");
  return id;
}

} // namespace attnc
