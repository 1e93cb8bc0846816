#include "models/huggingface/download.h"

#include <fmt/core.h>
#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

namespace quern {
namespace {

namespace fs = std::filesystem;

class Checksum {
 public:
  explicit Checksum(const Promised& promised) : expected_(promised.tag) {
    constexpr size_t kSha256Digits = 64, kSha1Digits = 40;
    const bool is_git = expected_.size() == kSha1Digits && promised.size;
    if (expected_.find_first_not_of("0123456789abcdef") != std::string::npos) return;
    if (!is_git && expected_.size() != kSha256Digits) return;
    state_.reset(EVP_MD_CTX_new());
    if (!state_ || EVP_DigestInit(state_.get(), is_git ? EVP_sha1() : EVP_sha256()) != 1) {
      throw Error("OpenSSL failed to start a checksum");
    }
    if (is_git) add(fmt::format("blob {}", *promised.size) + '\0');
  }

  void add(std::string_view bytes) {
    if (state_) EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size());
  }

  // Ends the sum.
  bool matches() {
    if (!state_) return true;
    std::array<uint8_t, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal(state_.get(), digest.data(), &size);
    std::string digits;
    for (unsigned i = 0; i < size; ++i) digits += fmt::format("{:02x}", digest[i]);
    return digits == expected_;
  }

 private:
  std::string expected_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state_{nullptr, EVP_MD_CTX_free};
};

class Download {
 public:
  Download(const HttpRequest& request, const Promised& promised, const fs::path& path, const ByteProgress& progress)
      : request_(request), promised_(promised), path_(path), progress_(progress), checksum_(promised) {
    check(file_ != nullptr);
  }

  void run() {
    if (promised_.size && fs::file_size(path_) > total()) restart();
    read_earlier_part();
    const bool resumed = done_ > 0;
    bool is_right = complete();
    if (!is_right && resumed) {  // the damage may be in the earlier part
      restart();
      is_right = complete();
    }
    if (!is_right) discard(fmt::format("its checksum is not the {} that the hub gave", promised_.tag));
    check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
    progress_(done_, done_);
  }

 private:
  [[nodiscard]] uint64_t total() const { return promised_.size.value_or(0); }

  void check(bool succeeded) const {
    if (succeeded) return;
    throw Error(fmt::format("can't write {}: {}", path_.string(), std::generic_category().message(errno)));
  }

  [[noreturn]] void discard(std::string_view cause) const {
    fs::remove(path_);
    throw Error(fmt::format("can't download {}: {}", request_.url, cause));
  }

  void count(std::string_view part) {
    checksum_.add(part);
    done_ += part.size();
    if (done_ != total()) progress_(done_, total());
  }

  void read_earlier_part() {
    std::rewind(file_.get());
    std::vector<char> buffer(size_t{1} << 20);
    while (const size_t bytes = std::fread(buffer.data(), 1, buffer.size(), file_.get())) count({buffer.data(), bytes});
    check(std::ferror(file_.get()) == 0);
  }

  void restart() {
    check(std::fflush(file_.get()) == 0 && ftruncate(fileno(file_.get()), 0) == 0);
    checksum_ = Checksum(promised_);
    done_ = 0;
  }

  void receive(uint64_t offset, std::string_view part) {
    if (offset != done_) restart();  // the server doesn't do ranges
    if (promised_.size && done_ + part.size() > total())
      discard(fmt::format("more than its {} bytes arrived", total()));
    check(std::fwrite(part.data(), 1, part.size(), file_.get()) == part.size());
    count(part);
  }

  // Fetches the rest, and says whether the checksum is right.
  bool complete() {
    if (const uint64_t free = fs::space(path_).available; promised_.size && total() - done_ > free) {
      throw Error(fmt::format("{} needs {} MB more, but {} has {} MB free", request_.url, (total() - done_) / 1'000'000,
                              path_.parent_path().string(), free / 1'000'000));
    }
    while (!promised_.size || done_ < total()) {
      const uint64_t before = done_;
      try {
        http_get(request_, promised_.size ? done_ : 0, [&](uint64_t offset, auto part) { receive(offset, part); });
      } catch (const HttpError&) {
        if (done_ <= before) throw;
        continue;
      }
      if (!promised_.size) break;
      if (done_ <= before) discard(fmt::format("{} bytes arrived instead of {}", done_, total()));
    }
    return checksum_.matches();
  }

  const HttpRequest& request_;
  const Promised& promised_;
  const fs::path& path_;
  const ByteProgress& progress_;
  Checksum checksum_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::fopen(path_.c_str(), "a+be"), std::fclose};
  uint64_t done_ = 0;
};

}  // namespace

void resume_download(const HttpRequest& request, const Promised& promised, const fs::path& path,
                     const ByteProgress& progress) {
  fs::create_directories(path.parent_path());
  Download(request, promised, path, progress).run();
}

}  // namespace quern
