#include "runtime/dispatch/Dispatcher.h"
#include "runtime/storage/DiskCache.h"
#include "runtime/storage/Serialize.h"
#include "tests/runtime/FakeCompiler.h"
#include "tests/runtime/FakeTensor.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <fstream>
#include <latch>
#include <thread>

namespace attnc::test {
namespace {

using namespace std::chrono_literals;

class Cache : public testing::Test {
protected:
  /// True if the kernel ran.
  static bool run(Dispatcher& cache, int64_t headDim = 8) {
    FakeCall call;
    call.spec.scale = 0.25;
    call.q.shape[kWidth] = call.k.shape[kWidth] = headDim;
    FakeCompiler::lastScale = 0;
    cache.run(call.spec, call.plan({}), {});
    return FakeCompiler::lastScale == 0.25;
  }

  /// As a new process would.
  Stats runAfresh(int64_t headDim = 8) {
    Dispatcher cache(&compiler);
    EXPECT_TRUE(run(cache, headDim));
    return cache.stats();
  }

  fs::path entry() const { return disk.files().at(0); }

  ScopedCache disk;
  FakeCompiler compiler;
};

TEST_F(Cache, FindsKernelsInMemoryThenOnDisk) {
  Dispatcher cache(&compiler);
  EXPECT_TRUE(run(cache) && run(cache) && run(cache));
  const Stats first = cache.stats();
  EXPECT_EQ(std::tie(first.compiles, first.cacheHits, first.diskHits, first.launches),
            std::tuple(1, 2, 0, 3));
  const Stats second = runAfresh();
  EXPECT_EQ(std::tie(second.compiles, second.cacheHits, second.diskHits, second.launches),
            std::tuple(0, 1, 1, 1));
}

TEST_F(Cache, AFailedCompileIsNotRepeated) {
  Dispatcher cache(&compiler);
  compiler.duringCompile = [] { throw SystemError("NVRTC is missing"); };
  for (int attempt = 0; attempt < 3; ++attempt)
    expectError<SystemError>([&] { run(cache); }, {"NVRTC is missing"});
  EXPECT_EQ(compiler.compiles, 1);
  compiler.duringCompile = [] {};
  EXPECT_TRUE(run(cache, /*headDim=*/16));
}

TEST_F(Cache, ACompileThatRanOutOfMemoryIsRetried) {
  Dispatcher cache(&compiler);
  compiler.duringCompile = [] { throw std::bad_alloc(); };
  EXPECT_THROW(run(cache), std::bad_alloc);
  compiler.duringCompile = [] {};
  EXPECT_TRUE(run(cache));
}

TEST_F(Cache, AnEntryKeepsTheWholeArtifact) {
  const LaunchExpression sum{
      LaunchExpression::Op::Add, 0, {{LaunchExpression::Op::Parameter, 1}, {.value = INT64_MIN}}};
  const Argument map{Argument::Kind::TensorMap, sum, {2, 128, {sum, sum}, {sum}, {64, 128}}};
  const Artifact artifact{{.sm = 90},        {"a", "b"}, {{"kernel", {map}, sum, 384, 200'000}},
                          {"\0\xFF\x80", 3}, "ptx",      "13"};
  const DiskCache cache = DiskCache::fromEnvironment();
  cache.write({}, artifact);
  const Artifact stored = cache.read({}).value();
  EXPECT_EQ(serialize(stored), serialize(artifact));
  EXPECT_EQ(stored.binary, artifact.binary);
  EXPECT_EQ(stored.kernels.at(0).arguments.at(0).map.strideBytes.at(0).evaluate(Sizes{0, 5}),
            INT64_MIN + 5);
}

TEST_F(Cache, AnotherBuildMisses) {
  DiskCache cache = DiskCache::fromEnvironment();
  EXPECT_EQ(cache.build.size(), 40U);
  cache.write({}, {});
  EXPECT_TRUE(cache.read({}));
  cache.build += "0";
  EXPECT_FALSE(cache.read({}));
}

TEST_F(Cache, NvrtcsVersionCountsOnlyWhenItIsInstalled) {
  compiler.version = "13.0";
  runAfresh();
  compiler.version = "";
  EXPECT_EQ(runAfresh().compiles, 0);
  compiler.version = "13.1";
  EXPECT_EQ(runAfresh().compiles, 1);
  EXPECT_EQ(runAfresh().compiles, 0);
}

TEST_F(Cache, ADamagedEntryIsRebuilt) {
  runAfresh();
  const auto expectRebuild = [&] {
    EXPECT_EQ(runAfresh().compiles, 1);
    EXPECT_EQ(runAfresh().compiles, 0);
  };
  const uintmax_t size = fs::file_size(entry());
  for (const uintmax_t newSize : {uintmax_t{0}, uintmax_t{10}, size / 2, size - 1, size + 1}) {
    fs::resize_file(entry(), newSize);
    expectRebuild();
  }
  for (const uintmax_t offset : {uintmax_t{0}, uintmax_t{70}, size / 2}) {
    std::fstream(entry(), std::ios::in | std::ios::out).seekp(offset).put('\x01');
    expectRebuild();
  }
}

TEST_F(Cache, AnEntryUnderAnotherNameMisses) {
  const DiskCache cache = DiskCache::fromEnvironment();
  const KernelKey other{.variant = {}, .schedule = {}, .target = {.sm = 80}};
  cache.write({}, {});
  fs::copy_file(cache.getEntryPath({}), cache.getEntryPath(other));
  EXPECT_FALSE(cache.read(other));
}

TEST_F(Cache, IsPrivate) {
  const mode_t old = umask(0);
  runAfresh();
  umask(old);
  EXPECT_EQ(fs::status(disk.folder()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(runAfresh().compiles, 1);
}

TEST_F(Cache, StaysWithinItsLimitAndSparesOtherFiles) {
  const ScopedVariable limit("ATTNC_CACHE_LIMIT_MB", "1");
  runAfresh(1);
  const fs::path abandoned = entry().string() + ".123.unfinished";
  const fs::path foreign = disk.folder() / "notes.kernel";
  for (const fs::path& path : {abandoned, foreign}) {
    std::ofstream(path) << "text";
    fs::last_write_time(path, fs::file_time_type::clock::now() - 48h);
  }
  std::this_thread::sleep_for(20ms); // File times are coarse.
  for (int headDim = 2; headDim <= 14; ++headDim) runAfresh(headDim);

  uintmax_t total = 0;
  for (const fs::path& path : disk.files()) total += fs::file_size(path);
  EXPECT_THAT(total, testing::AllOf(testing::Gt(900'000U), testing::Le(1U << 20)));
  EXPECT_TRUE(fs::exists(foreign));
  EXPECT_FALSE(fs::exists(abandoned));
  EXPECT_EQ(runAfresh(1).compiles, 1) << "the oldest entry goes first";
}

TEST_F(Cache, AFailedRenameIsOneWarningAndTheKernelStillRuns) {
  runAfresh(8);
  runAfresh(16);
  for (const fs::path& path : disk.files()) {
    fs::remove(path);
    fs::create_directories(path / "obstacle");
  }
  Dispatcher cache(&compiler);
  testing::internal::CaptureStderr();
  EXPECT_TRUE(run(cache, 8) && run(cache, 16));
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings, testing::HasSubstr("not being cached on disk"));
  EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
  EXPECT_EQ(disk.files().size(), 2U) << "no temporary file is left";
}

TEST_F(Cache, AWriteThatIsCutShortLeavesNoEntry) {
  const auto runWithSmallFiles = [&](void (*onLimit)(int)) {
    return waitFor(startChild([&] {
      const rlimit none{0, 0};
      const rlimit small{1000, 1000};
      setrlimit(RLIMIT_CORE, &none);
      setrlimit(RLIMIT_FSIZE, &small);
      signal(SIGXFSZ, onLimit);
      return runAfresh().launches == 1;
    }));
  };
  EXPECT_EQ(runWithSmallFiles(SIG_IGN), 0) << "as on a full disk";
  EXPECT_THAT(disk.files(), testing::IsEmpty());
  EXPECT_EQ(WTERMSIG(runWithSmallFiles(SIG_DFL)), SIGXFSZ) << "killed in mid-write";
  EXPECT_EQ(runAfresh().compiles, 1);
  EXPECT_EQ(runAfresh().compiles, 0);
}

TEST_F(Cache, WithNoJitHitsRunAndAMissNamesTheSpec) {
  runAfresh(8);
  const auto written = fs::last_write_time(disk.folder());
  const ScopedVariable noJit("ATTNC_NO_JIT", "1");
  EXPECT_EQ(runAfresh(8).diskHits, 1);
  expectError<SystemError>([&] { runAfresh(24); },
                           {"ATTNC_NO_JIT", R"("dtype":"f16")", R"("head_dim":24)", "on cpu"});
  EXPECT_EQ(fs::last_write_time(disk.folder()), written);
  EXPECT_EQ(compiler.compiles, 1);
}

TEST_F(Cache, ThreadsCompileEachKeyOnce) {
  Dispatcher cache(&compiler);
  compiler.duringCompile = [] { std::this_thread::sleep_for(20ms); };
  std::vector<std::jthread> callers;
  callers.reserve(16);
  for (int index = 0; index < 16; ++index)
    callers.emplace_back([&, index] { EXPECT_TRUE(run(cache, 1 + index % 4)); });
  callers.clear();
  EXPECT_EQ(compiler.compiles, 4);
  EXPECT_EQ(cache.stats().cacheHits, 12);
}

TEST_F(Cache, ForkingDuringACompileLeavesTheChildNoHeldLock) {
  Dispatcher cache(&compiler);
  std::latch compiling(1);
  compiler.duringCompile = [&] {
    if (compiler.compiles == 1) compiling.count_down();
    std::this_thread::sleep_for(100ms);
  };
  const std::jthread other([&] { run(cache); });
  compiling.wait();
  EXPECT_EQ(waitFor(startChild([&] { return run(cache) && run(cache, 16); })), 0);
}

} // namespace
} // namespace attnc::test
