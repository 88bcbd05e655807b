// Stands in front of NVRTC and asks it for PTX alone. The simulator runs that PTX, which is the
// same either way, and making the machine code would take two thirds of the time.
#include <dlfcn.h>
#include <nvrtc.h>

#include <string>
#include <vector>

extern "C" __attribute__((visibility("default"))) nvrtcResult
nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  static const auto real =
      reinterpret_cast<decltype(&nvrtcCompileProgram)>(dlsym(RTLD_NEXT, "nvrtcCompileProgram"));
  std::vector<std::string> texts(options, options + count);
  std::vector<const char*> changed;
  for (std::string& text : texts) {
    if (const size_t at = text.find("=sm_"); at != text.npos) text.replace(at, 4, "=compute_");
    changed.push_back(text.c_str());
  }
  return real(program, count, changed.data());
}
