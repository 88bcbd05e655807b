#include "codegen/cuda/Nvrtc.h"

#include "support/CudaVersion.h"
#include "support/Errors.h"
#include "support/StringUtils.h"

#include <cuda.h>
#include <dlfcn.h>
#include <glob.h>
#include <nvrtc.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInstallHint = "Install a CUDA toolkit or the pip package nvidia-cuda-nvrtc, "
                                     "or set ATTNC_NVRTC_DIR to the library's directory";

fs::path getContainingBinary(const void* address) {
  Dl_info info{};
  std::error_code ignored;
  return dladdr(address, &info) ? fs::canonical(info.dli_fname, ignored) : fs::path();
}

void addPipDirectories(const fs::path& packages, std::vector<fs::path>& directories) {
  directories.push_back(packages / "nvidia/cu13/lib");
  directories.push_back(packages / "nvidia/cuda_nvrtc/lib"); // CUDA 12
}

void addEnvironmentDirectories(const fs::path& prefix, std::vector<fs::path>& directories) {
  glob_t matches{};
  if (glob((prefix / "lib/python3*/site-packages").c_str(), 0, nullptr, &matches) == 0)
    for (size_t i = 0; i < matches.gl_pathc; ++i)
      addPipDirectories(matches.gl_pathv[i], directories);
  globfree(&matches);
}

/// In order of preference. An empty path means the dynamic loader's default search path.
std::vector<fs::path> getSearchDirectories() {
  if (const char* overrideDirectory = std::getenv("ATTNC_NVRTC_DIR");
      overrideDirectory && *overrideDirectory)
    return {overrideDirectory};

  std::vector<fs::path> directories;
  fs::path binaryPath = getContainingBinary(reinterpret_cast<const void*>(&compileCuda));
  if (binaryPath.empty())
    binaryPath = fs::read_symlink("/proc/self/exe"); // A program started from PATH.
  // In a wheel, this binary is in PACKAGES/attnc or in a direct subdirectory of it.
  for (const fs::path& directory :
       {binaryPath.parent_path(), binaryPath.parent_path().parent_path()})
    if (directory.filename() == "attnc") addPipDirectories(directory.parent_path(), directories);
  if (const fs::path link = binaryPath.parent_path().parent_path() / "lib/nvrtc";
      fs::is_symlink(link))
    directories.push_back(link);

  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"})
    if (const char* toolkit = std::getenv(variable); toolkit && *toolkit)
      directories.insert(directories.end(),
                         {fs::path(toolkit) / "lib64", fs::path(toolkit) / "lib"});
  directories.emplace_back();
  directories.emplace_back("/usr/local/cuda/lib64");
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"})
    if (const char* prefix = std::getenv(variable); prefix && *prefix)
      addEnvironmentDirectories(prefix, directories);
  return directories;
}

struct Nvrtc {
  void* handle;

  template <typename Function> Function* find(const char* name) const {
    void* symbol = dlsym(handle, name);
    if (!symbol) throw SystemError(std::string("the NVRTC library lacks ") + name);
    return reinterpret_cast<Function*>(symbol);
  }

#define ATTNC_NVRTC_FUNCTION(name)                                                                 \
  decltype(::nvrtc##name)* name = find<decltype(::nvrtc##name)>("nvrtc" #name) // NOLINT
  ATTNC_NVRTC_FUNCTION(Version);
  ATTNC_NVRTC_FUNCTION(GetNumSupportedArchs);
  ATTNC_NVRTC_FUNCTION(GetSupportedArchs);
  ATTNC_NVRTC_FUNCTION(GetErrorString);
  ATTNC_NVRTC_FUNCTION(CreateProgram);
  ATTNC_NVRTC_FUNCTION(DestroyProgram);
  ATTNC_NVRTC_FUNCTION(CompileProgram);
  ATTNC_NVRTC_FUNCTION(GetProgramLogSize);
  ATTNC_NVRTC_FUNCTION(GetProgramLog);
  ATTNC_NVRTC_FUNCTION(GetPTXSize);
  ATTNC_NVRTC_FUNCTION(GetPTX);
  ATTNC_NVRTC_FUNCTION(GetCUBINSize);
  ATTNC_NVRTC_FUNCTION(GetCUBIN);
#undef ATTNC_NVRTC_FUNCTION

  explicit Nvrtc(void* library) : handle(library) {}

  NvrtcInfo getInfo() const {
    int major = 0, minor = 0, count = 0;
    check(Version(&major, &minor));
    check(GetNumSupportedArchs(&count));
    NvrtcInfo info{getContainingBinary(reinterpret_cast<const void*>(Version)),
                   1000 * major + 10 * minor, std::vector<int>(count)};
    check(GetSupportedArchs(info.architectures.data()));
    return info;
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS)
      throw SystemError(std::string("NVRTC failed with ") + GetErrorString(result));
  }

  template <typename GetSize, typename Get>
  std::string read(nvrtcProgram program, GetSize getSize, Get get) const {
    size_t size = 0;
    check(getSize(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

/// Returns 0 if there is no driver. Does not initialize the driver, which would break a later fork.
int getDriverVersion() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  void* symbol = driver ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (symbol) reinterpret_cast<decltype(&cuDriverGetVersion)>(symbol)(&version);
  return version;
}

/// Every NVRTC library that was found, in the order of the search.
struct Installation {
  std::vector<Nvrtc> libraries;
  std::vector<NvrtcInfo> infos;
  int driverVersion = getDriverVersion();

  /// Throws SystemError if there is none.
  Installation() {
    std::vector<std::string> searched;
    for (const fs::path& directory : getSearchDirectories()) {
      for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12"})
        if (void* handle = dlopen((directory / name).c_str(), RTLD_NOW | RTLD_LOCAL)) add(handle);
      searched.push_back(directory.empty() ? "the system's library path" : directory.string());
    }
    if (libraries.empty())
      fail<SystemError>("compiling for a GPU needs libnvrtc.so.13 or libnvrtc.so.12, which is not "
                        "in ",
                        joined(searched), ". ", kInstallHint);
  }

  void add(void* handle) {
    if (std::ranges::find(libraries, handle, &Nvrtc::handle) == libraries.end())
      infos.push_back(libraries.emplace_back(handle).getInfo());
  }

  /// If no library is compatible with the driver, ignores the driver: the code may be for another
  /// machine.
  NvrtcChoice select(int sm) const {
    for (const int version : {driverVersion, 0})
      if (const auto choice = selectNvrtc(infos, version, sm)) return *choice;
    std::vector<std::string> found;
    found.reserve(infos.size());
    for (const NvrtcInfo& info : infos)
      found.push_back(concat(formatCudaVersion(info.version), " (", info.path, ")"));
    fail<SystemError>("compiling for sm_", sm, " needs NVRTC ", formatCudaVersion(kMinNvrtcVersion),
                      " or later, but only ", joined(found), " was found",
                      driverVersion ? ". The driver is for CUDA " + formatCudaVersion(driverVersion)
                                    : "",
                      ". ", kInstallHint);
  }
};

const Installation& getInstallation() {
  static const Installation installation;
  return installation;
}

std::string stripNullTerminator(std::string text) {
  if (text.ends_with('\0')) text.pop_back();
  return text;
}

} // namespace

CudaBinary compileCuda(const std::string& source, const Target& target) {
  const NvrtcChoice choice = getInstallation().select(target.sm);
  const Nvrtc& nvrtc = getInstallation().libraries[choice.libraryIndex];
  const NvrtcInfo& info = getInstallation().infos[choice.libraryIndex];
  const std::string version = formatCudaVersion(info.version);
  // NVRTC opens its builtins library without a path, which succeeds only if it is already loaded.
  dlopen(fs::path(info.path).replace_filename("libnvrtc-builtins.so." + version).c_str(), RTLD_NOW);
  const std::string architecture = choice.sm == target.sm
                                       ? concat("sm_", choice.sm, choice.sm == 90 ? "a" : "")
                                       : concat("compute_", choice.sm);
  const std::string architectureOption = "--gpu-architecture=" + architecture;
  // Without --fmad=false, `s * c - m * c` is fused and leaves a residue for huge scores.
  std::vector options{architectureOption.c_str(), "--std=c++17", "--fmad=false",
                      "--ptxas-options=-v"};
  // NVRTC's own cache initialises the driver, which breaks a later fork.
  if (info.version >= 12090) options.push_back("--no-cache");

  nvrtcProgram program = nullptr;
  nvrtc.check(nvrtc.CreateProgram(&program, source.c_str(), "attnc.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.DestroyProgram)> owner(&program,
                                                                            nvrtc.DestroyProgram);
  const nvrtcResult result = nvrtc.CompileProgram(program, options.size(), options.data());
  std::string log =
      stripNullTerminator(nvrtc.read(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog));
  if (result == NVRTC_ERROR_COMPILATION)
    throw CompilerError("NVRTC rejected the generated CUDA:\n" + log);
  if (result != NVRTC_SUCCESS)
    fail<SystemError>("NVRTC ", version, " (", info.path, ") cannot compile for ", architecture,
                      ": ", nvrtc.GetErrorString(result), "\n", log);
  return {.ptx = stripNullTerminator(nvrtc.read(program, nvrtc.GetPTXSize, nvrtc.GetPTX)),
          .cubin = nvrtc.read(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN),
          .log = std::move(log)};
}

const NvrtcInfo& findNvrtc(const Target& target) {
  return getInstallation().infos[getInstallation().select(target.sm).libraryIndex];
}

std::string getNvrtcVersion(const Target& target) {
  try {
    return formatCudaVersion(findNvrtc(target).version);
  } catch (const SystemError&) {
    return {};
  }
}

} // namespace attnc
