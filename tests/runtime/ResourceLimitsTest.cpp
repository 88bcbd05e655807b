#include "support/ResourceLimits.h"
#include "tests/runtime/Support.h"

#include <fstream>

namespace attnc::test {
namespace {

/// Builds a /proc/self and cgroup mounts in a temporary directory.
class Cgroups : public testing::Test {
protected:
  void appendLine(const fs::path& file, const std::string& line) const {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file, std::ios::app) << line << '\n';
  }

  void addMount(const std::string& subtree, const char* name, const std::string& type) const {
    appendLine("mountinfo",
               "31 22 0:27 " + subtree + " " + (root / name).string() + " rw shared:9 - " + type);
  }

  void expectLimits(std::optional<int64_t> cpuCount, std::optional<int64_t> memoryBytes) const {
    const CgroupLimits limits = readCgroupLimits(root);
    EXPECT_EQ(limits.cpuCount, cpuCount);
    EXPECT_EQ(limits.memoryBytes, memoryBytes);
  }

  ScopedCache scratch;
  fs::path root = scratch.folder();
};

TEST_F(Cgroups, Version2TakesTheTightestAncestor) {
  expectLimits({}, {});
  addMount("/", "unified", "cgroup2 cgroup2 rw,nsdelegate");
  appendLine("cgroup", "0::/pod:1/container");
  appendLine("unified/pod:1/container/cpu.max", "max 100000");
  appendLine("unified/pod:1/container/memory.max", "max");
  appendLine("unified/other/cpu.max", "100000 100000");
  expectLimits({}, {});
  appendLine("unified/cpu.max", "800000 100000");
  appendLine("unified/pod:1/cpu.max", "250000 100000");
  appendLine("unified/pod:1/memory.max", "8589934592");
  expectLimits(3, int64_t{8} << 30);
  appendLine("unified/pod:1/container/memory.high", "4096");
  expectLimits(3, 4096);
}

TEST_F(Cgroups, Version2InACgroupNamespace) {
  addMount("/", "unified", "cgroup2 cgroup rw");
  appendLine("cgroup", "0::/");
  appendLine("unified/cpu.max", "1000 100000");
  expectLimits(1, {});
}

TEST_F(Cgroups, Version1WithAMountedSubtree) {
  addMount("/docker/a", "cpuset", "cgroup cgroup rw,cpuset");
  addMount("/docker/a", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct");
  addMount("/docker/a", "memory", "cgroup cgroup rw,memory");
  addMount("/docker/b", "other", "cgroup cgroup rw,memory");
  appendLine("cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a/job\n3:memory:/docker/a\n0::/");
  for (const auto& [directory, quota] :
       {std::pair("cpu,cpuacct", "-1"), {"cpu,cpuacct/job", "200000"}}) {
    appendLine(fs::path(directory) / "cpu.cfs_quota_us", quota);
    appendLine(fs::path(directory) / "cpu.cfs_period_us", "50000");
  }
  appendLine("memory/memory.limit_in_bytes", "1073741824");
  appendLine("other/memory.limit_in_bytes", "4096");
  expectLimits(4, 1 << 30);
}

} // namespace
} // namespace attnc::test
