#include "models/huggingface/hub.h"

#include <fmt/core.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>

#include "models/huggingface/http.h"
#include "quern/error.h"

namespace quern {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  constexpr auto kPlaces = std::to_array<std::pair<const char*, const char*>>({
      {"HF_HUB_CACHE", ""},
      {"HF_HOME", "hub"},
      {"XDG_CACHE_HOME", "huggingface/hub"},
      {"HOME", ".cache/huggingface/hub"},
  });
  for (const auto& [variable, below] : kPlaces) {
    std::string base = environment_variable(variable);
    if (base.starts_with("~/")) base.replace(0, 1, environment_variable("HOME"));
    if (!base.empty()) return fs::path(base) / below;
  }
  throw Error("there is no folder for downloaded models: set HF_HOME");
}

std::string endpoint() {
  std::string url = environment_variable("HF_ENDPOINT");
  url.erase(url.find_last_not_of('/') + 1);
  return url.empty() ? "https://huggingface.co" : url;
}

std::string access_token() {
  std::string token = environment_variable("HF_TOKEN");
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

bool is_offline() {
  std::string value = environment_variable("HF_HUB_OFFLINE");
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

// The first of these headers that the reply has, less an entity tag's quotes. It becomes a name in the cache.
std::string name_from(const HttpHead& reply, std::initializer_list<const char*> headers) {
  for (const char* header : headers) {
    const auto found = reply.headers.find(header);
    if (found == reply.headers.end()) continue;
    std::string name = found->second.substr(found->second.starts_with("W/") ? 2 : 0);
    std::erase(name, '"');
    if (is_plain_name(name)) return name;
  }
  throw Error(fmt::format("{} doesn't answer as a model hub does: it sent no valid {}", endpoint(), *headers.begin()));
}

// What the hub says of a file. It redirects within itself for a renamed model, and elsewhere for a large file's bytes.
HttpHead describe(const std::string& url) {
  constexpr int kMaxRedirects = 10;
  HttpHead reply = http_head({url, access_token()});
  for (int i = 0;
       i < kMaxRedirects && reply.redirect.starts_with(endpoint() + "/") && !reply.headers.contains("x-linked-etag");
       ++i) {
    reply = http_head({reply.redirect, access_token()});
  }
  return reply;
}

void check_size(const HttpHead& description, const fs::path& download, const std::string& url) {
  const auto size = description.headers.find(description.redirect.empty() ? "content-length" : "x-linked-size");
  const std::string received = std::to_string(fs::file_size(download));
  if (size != description.headers.end() && size->second != received) {
    throw Error(fmt::format("can't download {}: {} bytes arrived instead of {}", url, received, size->second));
  }
}

// The one place where a model's files are written before they are renamed into the cache. Holding it shuts out other
// processes, so a file that a killed one left there is simply overwritten.
class Staging {
 public:
  explicit Staging(const fs::path& folder) : path_(folder / "quern.incomplete") {
    fs::create_directories(folder);
    lock_.reset(std::fopen((folder / "quern.lock").c_str(), "ae"));
    if (!lock_ || flock(fileno(lock_.get()), LOCK_EX) != 0) {
      throw fs::filesystem_error("can't lock the model cache", folder, {errno, std::generic_category()});
    }
    fs::remove(path_);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

  void move_to(const fs::path& destination) const {
    fs::create_directories(destination.parent_path());
    fs::rename(path_, destination);
  }

  void write(const fs::path& destination, std::string_view text) const {
    if (!(std::ofstream(path_) << text << std::flush)) throw Error(fmt::format("can't write {}", path_.string()));
    move_to(destination);
  }

 private:
  fs::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> lock_{nullptr, std::fclose};
};

}  // namespace

bool is_hub_name(std::string_view source) {
  const size_t slash = source.find('/');
  return slash != std::string_view::npos && is_plain_name(source.substr(0, slash)) &&
         is_plain_name(source.substr(slash + 1));
}

HubRepository::HubRepository(const std::string& name, DownloadProgress progress)
    : Repository(name), progress_(std::move(progress)) {
  folder_ = cache_folder() / ("models--" + std::string(name).replace(name.find('/'), 1, "--"));
  read_commit();
}

std::optional<fs::path> HubRepository::find(const std::string& file) {
  if (is_cached(file)) return snapshot_path(file);
  // Other tools don't always record what a model lacks, and a whole model must open without a network.
  const bool whole = is_cached(kTokenizer) && (is_cached(kWeights) || is_cached(kWeightsIndex));
  if (whole || (!commit_.empty() && fs::exists(absence_path(file))) || !download(file)) return std::nullopt;
  return snapshot_path(file);
}

fs::path HubRepository::get(const std::string& file) {
  if (is_cached(file) || download(file)) return snapshot_path(file);
  throw Error(
      fmt::format("{} is not a file or folder here, and {} has no {} under that name", name(), endpoint(), file));
}

std::string HubRepository::url_of(const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint(), name(), commit_.empty() ? "main" : commit_, file);
}

fs::path HubRepository::snapshot_path(const std::string& file) const { return folder_ / "snapshots" / commit_ / file; }

fs::path HubRepository::absence_path(const std::string& file) const { return folder_ / ".no_exist" / commit_ / file; }

bool HubRepository::is_cached(const std::string& file) const {
  return !commit_.empty() && fs::exists(snapshot_path(file));
}

void HubRepository::read_commit() {
  std::ifstream(folder_ / "refs" / "main") >> commit_;
  if (!is_plain_name(commit_)) commit_.clear();
}

bool HubRepository::download(const std::string& file) {
  if (is_offline()) throw Error(fmt::format("{} of {} is not in the cache, and HF_HUB_OFFLINE is set", file, name()));
  const Staging staging(folder_.parent_path() / ".locks" / folder_.filename());
  // Another process may have done the work while this one waited.
  if (commit_.empty()) read_commit();
  if (is_cached(file)) return true;

  const HttpHead reply = describe(url_of(file));
  if (reply.status == 404) {
    if (!commit_.empty()) staging.write(absence_path(file), "");
    return false;
  }
  if (reply.status == 401 || reply.status == 403) {
    throw Error(
        fmt::format("{} is not a file or folder here, and {} answered {}: check the name, or set HF_TOKEN if "
                    "the model is gated or private",
                    name(), url_of(file), reply.status));
  }
  if (reply.status >= 400)
    throw Error(fmt::format("can't download {}: the server answered {}", url_of(file), reply.status));

  const bool is_first = commit_.empty();
  if (is_first) commit_ = name_from(reply, {"x-repo-commit"});
  const std::string blob = name_from(reply, {"x-linked-etag", "etag"});
  if (!fs::exists(folder_ / "blobs" / blob)) {
    http_download({url_of(file), access_token()}, staging.path(), [&](uint64_t done, uint64_t total) {
      if (progress_) progress_(file, done, total);
    });
    check_size(reply, staging.path(), url_of(file));
    staging.move_to(folder_ / "blobs" / blob);
  }
  fs::create_symlink(fs::path("../../blobs") / blob, staging.path());
  staging.move_to(snapshot_path(file));
  if (is_first) staging.write(folder_ / "refs" / "main", commit_);
  return true;
}

}  // namespace quern
