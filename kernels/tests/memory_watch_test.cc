// The memory warning, on made-up copies of /proc and /sys.

#include "kernels/table/memory_watch.h"

#include <unistd.h>  // Where macOS declares mkdtemp.

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

constexpr uint64_t kMiB = 1 << 20;

class FakeSystem {
 public:
  FakeSystem() {
    EXPECT(mkdtemp(root_.data()));
    SetHostFree(9000 * kMiB);
  }
  ~FakeSystem() { std::filesystem::remove_all(root_); }

  const std::string& root() const { return root_; }

  template <typename... Parts>
  void Write(const std::string& path, const Parts&... parts) {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream file(root_ + path);
    (file << ... << parts) << "\n";
  }

  void SetHostFree(uint64_t bytes) {
    Write("/proc/meminfo", "MemTotal:  10240000 kB\nMemFree: 1 kB\nMemAvailable:  ", bytes >> 10,
          " kB");
  }

  bool HasLeft(uint64_t mebibytes, const std::string& owner) const {
    const Headroom left = LeastHeadroom(root_).value();
    return left.bytes == mebibytes * kMiB && left.owner == owner;
  }

 private:
  std::string root_ = std::filesystem::temp_directory_path() / "memory-watch-XXXXXX";
};

}  // namespace

TEST(TheTightestCgroupOfVersion2Counts) {
  FakeSystem system;
  EXPECT(system.HasLeft(9000, "the host") && !LeastHeadroom(system.root() + "/nothing"));
  system.Write("/proc/self/cgroup", "0::/pod/job");
  system.Write("/sys/fs/cgroup/pod/job/memory.max", "max");
  system.Write("/sys/fs/cgroup/pod/job/memory.current", 100 * kMiB);
  EXPECT(system.HasLeft(9000, "the host"));
  system.Write("/sys/fs/cgroup/pod/memory.max", 1000 * kMiB);
  system.Write("/sys/fs/cgroup/pod/memory.current", 900 * kMiB);
  system.Write("/sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file ", 200 * kMiB,
               "\nactive_file ", 50 * kMiB);
  EXPECT(system.HasLeft(350, "the container"));
}

TEST(AContainerOfVersion1SeesItsGroupAsTheRoot) {
  FakeSystem system;
  system.Write("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/");
  system.Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", 9223372036854771712u);
  system.Write("/sys/fs/cgroup/memory/memory.usage_in_bytes", 400 * kMiB);
  system.Write("/sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file ", kMiB);
  EXPECT(system.HasLeft(9000, "the host"));
  system.Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", 500 * kMiB);
  EXPECT(system.HasLeft(101, "the container"));
}

TEST(TablesThatGrowTogetherWarnOnceEachWhileThereIsStillRoom) {
  FakeSystem system;
  MemoryWatch watches[] = {MemoryWatch("users", system.root()),
                           MemoryWatch("users", system.root())};
  int warnings = 0;
  // What was reserved last is not filled yet.
  for (uint64_t bytes = kMiB; bytes < 500 * kMiB; bytes += bytes / 4) {
    system.SetHostFree(1000 * kMiB - 2 * bytes * 4 / 5);
    for (MemoryWatch& watch : watches) {
      const std::optional<std::string> warning = watch.Check(bytes);
      if (!warning) continue;
      ++warnings;
      EXPECT(bytes > 300 * kMiB);
      for (const char* part : {"'users'", "the host", "max_rows"}) {
        EXPECT(warning->find(part) != std::string::npos);
      }
    }
  }
  EXPECT(warnings == 2);
}

}  // namespace tfra_compat::testing
