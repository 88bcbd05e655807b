#include "include/attnc/threads.hpp"
#include "runtime/device/Executor.h"
#include "runtime/device/ThreadPool.h"
#include "tests/runtime/FakeCompiler.h"
#include "tests/runtime/Support.h"

#include <sched.h>

#include <cstring>
#include <latch>
#include <thread>

namespace attnc::test {
namespace {

using Body = std::function<void(int64_t item, void* scratch)>;

void runBody(int64_t count, int threads, const Body& body, int scratchBytes = 0) {
  const auto argument = reinterpret_cast<int64_t>(&body);
  const CpuFunction call = [](const int64_t* arguments, int64_t item, void* scratch) {
    (*reinterpret_cast<const Body*>(arguments[0]))(item, scratch);
  };
  runWorkTiles({call, &argument, count, scratchBytes}, threads);
}

/// Returns only if that many threads run at once.
bool meetInParallel(int threads) {
  std::latch everyone(threads);
  runBody(threads, threads, [&](int64_t, void*) { everyone.arrive_and_wait(); });
  return true;
}

struct Threads : testing::Test {
  Threads() { setThreads(8); }
  ~Threads() override { setThreads(0); }
};

TEST_F(Threads, AllOfThemTakePart) {
  EXPECT_EQ(waitFor(startChild([] { return meetInParallel(8); })), 0);
}

/// Runs at most `working` of the copies, each on a new thread.
struct Lender final : BorrowedThreads {
  Lender(int count, int working) : BorrowedThreads(count), working(working) {}

  void run(int copies, Task task, void* context) override {
    asked.push_back(copies);
    std::vector<std::jthread> threads;
    threads.reserve(copies);
    for (int copy = 0; copy < std::min(copies, working); ++copy)
      threads.emplace_back(task, context);
  }

  int working;
  std::vector<int> asked;
};

TEST_F(Threads, BorrowedOnesReplaceThePoolForOneThreadAndScope) {
  {
    const Lender outer(3, 3);
    {
      const Lender inner(2, 2);
      EXPECT_EQ(threads(), 2);
    }
    EXPECT_EQ(threads(), 3);
    std::jthread([] { EXPECT_EQ(threads(), 8); }).join();
  }
  EXPECT_EQ(threads(), 8);
}

TEST_F(Threads, EachItemRunsOnceHoweverFewOfTheBorrowedOnesCome) {
  for (const int working : {0, 1, 3}) {
    Lender lender(3, working);
    std::vector<int> runs(100);
    runBody(std::ssize(runs), 3, [&](int64_t item, void*) { ++runs[item]; });
    EXPECT_THAT(runs, testing::Each(1));
    EXPECT_THAT(lender.asked, testing::ElementsAre(3));
  }
}

TEST_F(Threads, OneThreadRunsItemsInOrderOnTheCaller) {
  std::vector<int64_t> order;
  runBody(4, 1, [&, caller = std::this_thread::get_id()](int64_t item, void*) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    order.push_back(item);
  });
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2, 3));
}

TEST_F(Threads, ConcurrentCallersGetEachItemOnceWithScratchOfItsOwn) {
  const auto caller = [](int scratchBytes) {
    for (int round = 0; round < 200; ++round) {
      std::vector<int> visits(round % 40);
      const Body body = [&](int64_t item, void* scratch) {
        std::memset(scratch, static_cast<int>(item), scratchBytes);
        std::this_thread::yield();
        const bool intact = static_cast<char*>(scratch)[scratchBytes - 1] == item;
        visits[item] += intact && reinterpret_cast<uintptr_t>(scratch) % 64 == 0 ? 1 : 100;
      };
      runBody(std::ssize(visits), 2 + round % 7, body, scratchBytes);
      ASSERT_THAT(visits, testing::Each(1));
      if (scratchBytes == 1 && round % 50 == 0) setThreads(8 + round / 50);
    }
  };
  const std::jthread first(caller, 1), second(caller, 1000), third(caller, 100'000);
}

TEST_F(Threads, AForkedChildGetsAPoolOfItsOwn) {
  meetInParallel(8);
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) runBody(64, 8, [](int64_t, void*) {});
  });
  for (int round = 0; round < 10; ++round)
    ASSERT_EQ(waitFor(startChild([] { return meetInParallel(8); })), 0);
}

TEST_F(Threads, TheDefaultFollowsTheEnvironmentAndTheAffinity) {
  {
    const ScopedVariable three("ATTNC_NUM_THREADS", "3");
    setThreads(0);
    EXPECT_EQ(threads(), 3);
    const ScopedVariable many("ATTNC_NUM_THREADS", "many");
    setThreads(0);
    expectError([] { threads(); }, {"ATTNC_NUM_THREADS is \"many\"", "from 1"});
  }
  expectError([] { setThreads(-1); }, {"thread count is -1"});
  const ScopedVariable unset("ATTNC_NUM_THREADS", "");
  ASSERT_GE(threads(), 1);
  const auto pinToOneCore = [] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && threads() == 1;
  };
  EXPECT_EQ(waitFor(startChild(pinToOneCore)), 0);
}

TEST(Executor, TakesParametersByNameAndRefusesWhatDoesNotFit) {
  const FakeCompiler compiler;
  Artifact artifact = compiler.compile({}, {}, {});
  const auto executor = Executor::create(artifact, &compiler);
  executor->run({{"scale", std::bit_cast<int64_t>(1.5)}});
  EXPECT_EQ(FakeCompiler::lastScale, 1.5);
  expectError([&] { executor->run({}); }, {"scale has no value"});

  artifact.kernels[0].blocks.value = int64_t{1} << 31;
  expectError<UnsupportedError>([&] { Executor::create(artifact, &compiler)->run({{"scale", 0}}); },
                                {"2147483648 tiles"});
}

} // namespace
} // namespace attnc::test
