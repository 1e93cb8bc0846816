#include "models/huggingface/hub.h"

#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <fstream>

#include "models/huggingface/download.h"
#include "models/huggingface/gguf_choice.h"
#include "models/huggingface/json.h"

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

// What the hub says of a file. It redirects within itself for a renamed model and a small file, and elsewhere for a
// large file's bytes.
HttpHead describe(const std::string& url) {
  constexpr int kMaxRedirects = 10;
  HttpHead reply = http_head({url, access_token()});
  for (int i = 0; i < kMaxRedirects; ++i) {
    if (!reply.redirect.starts_with(endpoint() + "/") || reply.headers.contains("x-linked-size")) break;
    HttpHead next = http_head({reply.redirect, access_token()});
    for (const char* header : {"x-repo-commit", "x-linked-etag"}) next.headers.insert(reply.headers.extract(header));
    reply = std::move(next);
  }
  return reply;
}

Promised promised_by(const HttpHead& reply) {
  Promised promised{.tag = name_from(reply, {"x-linked-etag", "etag"})};
  const auto size = reply.headers.find(reply.redirect.empty() ? "content-length" : "x-linked-size");
  if (size == reply.headers.end()) return promised;
  const std::string& digits = size->second;
  uint64_t bytes = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), bytes).ec == std::errc()) promised.size = bytes;
  return promised;
}

// The hub answers alike for a model that doesn't exist and one that the user may not see.
[[noreturn]] void refuse_access(const std::string& name, const std::string& url, long status) {
  throw HttpError(fmt::format("{} is not a file or folder here, and {} answered {}: check the name, or set HF_TOKEN if "
                              "the model is gated or private",
                              name, url, status),
                  status);
}

// Whether a path from the hub stays inside a snapshot, and is fit to be shown.
bool is_safe_path(const std::string& path) {
  const std::string parts = '/' + path;
  return parts.find("/.") == std::string::npos && parts.find("//") == std::string::npos &&
         std::ranges::none_of(path, [](unsigned char c) { return c < ' '; });
}

// Where links and references are made before they are renamed into the cache. Holding it shuts other processes out of
// the model's downloads.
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
  const std::string hint = file == "config.json" ? fmt::format("; for GGUF files, write hf:{}", name()) : "";
  throw Error(fmt::format("{} is not a file or folder here, and {} has no {} under that name{}", name(), endpoint(),
                          file, hint));
}

std::optional<fs::path> HubRepository::get_gguf(std::string_view wanted) {
  if (auto path = cached_gguf(wanted.empty() ? kUsualQuantization : wanted)) return path;
  std::vector<std::string> files;
  try {
    files = list_files();
  } catch (const HttpError&) {
    if (auto path = cached_gguf(wanted); path || (wanted.empty() && is_cached(kTokenizer))) return path;
    throw;
  }
  const GgufChoice choice = choose_gguf(files, wanted);
  if (choice.shards.empty() && choice.others.empty()) {
    if (!wanted.empty()) throw Error(fmt::format("{} has no GGUF model", name()));
    commit_.clear();
    read_commit();
    return std::nullopt;
  }
  if (choice.shards.empty()) {
    throw Error(fmt::format("{} has no single model for '{}'. After hf:{}: name a quantization or one of these: {}",
                            name(), wanted.empty() ? kUsualQuantization : wanted, name(),
                            fmt::join(choice.others, ", ")));
  }
  for (const std::string& shard : choice.shards) {
    if (std::ranges::find(files, shard) == files.end())
      throw Error(fmt::format("{} lacks the shard {}", name(), shard));
  }
  for (const std::string& shard : choice.shards) get(shard);
  return snapshot_path(choice.shards.front());
}

std::optional<fs::path> HubRepository::cached_gguf(std::string_view wanted) const {
  if (!fs::is_directory(folder_ / "snapshots")) return std::nullopt;
  // Each quantization is in the snapshot of the commit at which it was fetched.
  std::vector<fs::path> snapshots(fs::directory_iterator(folder_ / "snapshots"), {});
  std::ranges::sort(snapshots, std::greater(), [&](const fs::path& snapshot) {
    return std::pair(snapshot.filename() == commit_, fs::last_write_time(snapshot));
  });
  for (const fs::path& snapshot : snapshots) {
    if (!fs::is_directory(snapshot)) continue;
    std::vector<std::string> files;
    for (const auto& entry : fs::recursive_directory_iterator(snapshot)) {
      files.push_back(entry.path().lexically_relative(snapshot));
    }
    const std::vector<std::string> shards = choose_gguf(files, wanted).shards;
    const auto is_there = [&](const std::string& shard) { return fs::exists(snapshot / shard); };
    if (!shards.empty() && std::ranges::all_of(shards, is_there)) return snapshot / shards.front();
  }
  return std::nullopt;
}

std::vector<std::string> HubRepository::list_files() {
  constexpr size_t kMaxListingBytes = size_t{64} << 20;
  if (is_offline())
    throw HttpError(fmt::format("that model of {} is not in the cache, and HF_HUB_OFFLINE is set", name()), 0);
  const std::string url = fmt::format("{}/api/models/{}", endpoint(), name());
  std::string body;
  try {
    http_get({url, access_token()}, 0, [&](uint64_t /*offset*/, std::string_view part) {
      if (body.append(part).size() > kMaxListingBytes) throw Error(fmt::format("{} sent a list without end", url));
    });
  } catch (const HttpError& error) {
    if (error.status == 401 || error.status == 403 || error.status == 404) refuse_access(name(), url, error.status);
    throw;
  }
  try {
    return with_json_errors([&] {
      const Json listing = parse_json_object(body);
      std::vector<std::string> files;
      for (const Json& file : listing.at("siblings")) files.push_back(file.at("rfilename"));
      std::erase_if(files, std::not_fn(is_safe_path));
      if (!is_plain_name(listing.at("sha").get<std::string>())) throw Error("it names no commit");
      commit_ = listing.at("sha");
      return files;
    });
  } catch (const Error& error) {
    throw HttpError(fmt::format("{} doesn't answer as a model hub does: {}", url, error.what()), 0);
  }
}

std::string HubRepository::url_of(const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint(), name(), commit_.empty() ? "main" : commit_, url_escaped(file));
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
  if (reply.status == 401 || reply.status == 403) refuse_access(name(), url_of(file), reply.status);
  if (reply.status >= 400)
    throw Error(fmt::format("can't download {}: the server answered {}", url_of(file), reply.status));

  if (commit_.empty()) commit_ = name_from(reply, {"x-repo-commit"});
  const Promised promised = promised_by(reply);
  const fs::path blob = folder_ / "blobs" / promised.tag;
  if (!fs::exists(blob)) {
    // Hugging Face's tools don't take our lock, so they must not find this under their own name for it.
    const fs::path partial = blob.string() + ".quern.incomplete";
    resume_download({url_of(file), access_token()}, promised, partial, [&](uint64_t done, uint64_t total) {
      if (progress_) progress_(file, done, total);
    });
    fs::rename(partial, blob);
  }
  fs::create_symlink(blob.lexically_relative(snapshot_path(file).parent_path()), staging.path());
  staging.move_to(snapshot_path(file));
  if (!fs::exists(folder_ / "refs" / "main")) staging.write(folder_ / "refs" / "main", commit_);
  return true;
}

}  // namespace quern
