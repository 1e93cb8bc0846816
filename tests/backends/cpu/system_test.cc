// Threads and memory.
#include <gmock/gmock.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <latch>
#include <numeric>

#include "backends/cpu/free_memory.h"
#include "backends/cpu/memory.h"
#include "backends/cpu/shared_pool.h"
#include "backends/cpu/thread_count.h"
#include "backends/cpu/thread_pool.h"
#include "gguf/file_testing.h"
#include "gguf/mapped_file.h"

namespace quern::test {
namespace {

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    cpu::ThreadPool pool(threads);
    for (int tasks = 0; tasks < 300; ++tasks) {
      std::vector<int> runs(tasks);
      std::vector<int> shares(threads);
      pool.for_each(tasks, [&](int64_t task, int thread) {
        ++runs.at(task);
        ++shares.at(thread);
      });
      ASSERT_EQ(runs, std::vector(tasks, 1));
      ASSERT_EQ(std::reduce(shares.begin(), shares.end()), tasks);
    }
  }
}

TEST(ThreadPool, RethrowsFromAWorkerAndGoesOn) {
  cpu::ThreadPool pool(2);
  std::latch both(2);
  const auto fail = [&](int64_t /*task*/, int thread) {
    both.arrive_and_wait();
    if (thread == 1) throw Error("from the worker");
  };
  EXPECT_THAT([&] { pool.for_each(2, fail); }, testing::ThrowsMessage<Error>("from the worker"));
  std::atomic<int> runs = 0;
  pool.for_each(10, [&](int64_t /*task*/, int /*thread*/) { ++runs; });
  EXPECT_EQ(runs, 10);
}

// The state follows the thread's number and name.
bool is_asleep(pid_t thread) {
  std::string number, name, state;
  std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat") >> number >> name >> state;
  return state == "S";
}

// This hangs if a worker never sleeps or never wakes.
TEST(ThreadPool, SleepsWhenIdleAndWakesForWork) {
  cpu::ThreadPool pool(2);
  for (int round = 0; round < 3; ++round) {
    std::latch both(2);
    pid_t worker = 0;
    pool.for_each(2, [&](int64_t /*task*/, int thread) {
      both.arrive_and_wait();
      if (thread == 1) worker = gettid();
    });
    ASSERT_NE(worker, 0);
    while (!is_asleep(worker)) std::this_thread::yield();
  }
}

constexpr int64_t kMuchWork = int64_t{1} << 30;

TEST(SharedPool, HasTheStreamsThreadsOnlyForLargeWork) {
  EXPECT_EQ(cpu::SharedPool({.threads = 3}, 1000)->threads(), 1);
  EXPECT_EQ(cpu::SharedPool({.threads = 3}, kMuchWork)->threads(), 3);
  EXPECT_EQ(cpu::SharedPool({.threads = 2}, kMuchWork)->threads(), 2);
  EXPECT_EQ(cpu::SharedPool({}, kMuchWork)->threads(), cpu::default_thread_count());
}

// This hangs if the child waits for its parent's loan or workers.
TEST(SharedPool, WorksInAChildForkedDuringALoan) {
  const cpu::SharedPool loan({.threads = 2}, kMuchWork);
  const pid_t child = fork();
  if (child == 0) {
    std::latch both(2);
    cpu::SharedPool({.threads = 2}, kMuchWork)->for_each(2, [&](int64_t /*task*/, int /*thread*/) {
      both.arrive_and_wait();
    });
    _exit(0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

// A stand-in for /proc and /sys.
class SystemFiles : public testing::Test {
 protected:
  void write(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name) << text;
  }

  ScratchFolder root_;
};

class ThreadCount : public SystemFiles {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof allowed_, &allowed_), 0);
    if (CPU_COUNT(&allowed_) < 2) GTEST_SKIP() << "needs two processors";
  }
  void TearDown() override { sched_setaffinity(0, sizeof allowed_, &allowed_); }

  [[nodiscard]] int count() const { return cpu::default_thread_count(root_.path()); }

  cpu_set_t allowed_{};
};

TEST_F(ThreadCount, FollowsTheAffinity) {
  EXPECT_EQ(count(), CPU_COUNT(&allowed_));
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
  EXPECT_EQ(count(), 1);
}

TEST_F(ThreadCount, CountsACoresThreadsOnce) {
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed_)) continue;
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list", "0-1023\n");
  }
  EXPECT_EQ(count(), 1);
}

TEST_F(ThreadCount, FollowsTheQuotaOfAnyGroupAbove) {
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(count(), CPU_COUNT(&allowed_));
  write("sys/fs/cgroup/outer/cpu.max", "200000 100000\n");
  EXPECT_EQ(count(), 2);
  write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(count(), 1);
}

TEST_F(ThreadCount, FollowsAVersion1Quota) {
  write("proc/self/cgroup", "5:memory:/job\n4:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(count(), CPU_COUNT(&allowed_));
  write("sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(count(), 1);
}

using FreeMemory = SystemFiles;

TEST_F(FreeMemory, IsTheLeastThatTheMachineOrAnyGroupHasLeft) {
  write("proc/meminfo", "MemTotal:  900 kB\nMemAvailable:  100 kB\n");
  write("proc/self/cgroup", "4:memory:/job\n0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(cpu::free_memory(root_.path()), 102400);
  write("sys/fs/cgroup/outer/memory.max", "5000\n");
  write("sys/fs/cgroup/outer/memory.stat", "anon 1000\nfile 3500\n");
  EXPECT_EQ(cpu::free_memory(root_.path()), 4000);
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "3000\n");
  write("sys/fs/cgroup/memory/job/memory.stat", "rss 5\ntotal_rss 3001\n");
  EXPECT_EQ(cpu::free_memory(root_.path()), 0);
}

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(MappedFiles, ReleaseAFilesPagesAndKeepItsContents) {
  const ScratchFolder folder;
  const std::string contents(16 << 20, 'x');
  std::ofstream(folder.path() / "file") << contents;
  const MappedFile file(folder.path() / "file");
  const cpu::MappedFiles files;
  ASSERT_TRUE(file.text() == contents);
  const int64_t before = resident_bytes();
  files.release(file.bytes().subspan(100));
  EXPECT_GT(before - resident_bytes(), std::ssize(contents) / 2);
  EXPECT_TRUE(file.text() == contents);
}

TEST(MappedFiles, LeaveTheHeapAlone) {
  const std::vector heap(1 << 20, std::byte{7});
  cpu::MappedFiles().release(heap);
  EXPECT_EQ(std::count(heap.begin(), heap.end(), std::byte{7}), heap.size());
}

TEST(Buffer, RefusesWhatNoMachineHas) {
  EXPECT_THAT([] { cpu::Buffer().reserve<double>(SIZE_MAX / 4); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("out of memory")));
}

}  // namespace
}  // namespace quern::test
