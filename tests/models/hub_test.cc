#include <fmt/core.h>

#include <future>

#include "gguf/file_testing.h"
#include "models/load.h"
#include "models/loopback_server.h"
#include "models/tiny_repository.h"

namespace quern {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr const char* kName = "owner/tiny";
constexpr const char* kCommit = "0123456789abcdef0123456789abcdef01234567";

std::string reply(int status, const std::string& headers = "", const std::string& body = "") {
  return fmt::format("HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", status, body.size(),
                     headers, body);
}

// As on the real hub, small files come directly and weights by a redirect to another server.
class Hub : public testing::Test {
 protected:
  Hub() {
    set("HF_ENDPOINT", hub_.url() + "/");
    set("HF_HOME", home_.path());
    set("HF_TOKEN", "made-up\n");
    set("no_proxy", "127.0.0.1");
    for (const char* name : {"HF_HUB_CACHE", "HF_HUB_OFFLINE"}) set(name, "");
  }
  ~Hub() override {
    for (const auto& [name, value] : saved_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void set(const std::string& name, const std::string& value) {
    const char* old = std::getenv(name.c_str());
    saved_.emplace(name, old != nullptr ? std::optional<std::string>(old) : std::nullopt);
    setenv(name.c_str(), value.c_str(), 1);
  }

  std::string answer(const std::string& path) {
    const std::string file = fs::path(path).filename();
    if (forced_.contains(file)) return forced_[file];
    if (path.starts_with("/owner/older/")) return reply(307, "Location: /owner/tiny/" + path.substr(13) + "\r\n");
    if (!path.starts_with("/owner/tiny/resolve/")) return reply(401);
    if (!files_.contains(file)) return reply(404, "", "Entry not found");
    const std::string commit = fmt::format("X-Repo-Commit: {}\r\n", kCommit);
    if (!file.ends_with(".safetensors"))
      return reply(200, fmt::format("{}ETag: W/\"tag-{}\"\r\n", commit, file), files_[file]);
    return reply(302,
                 fmt::format("{0}Location: {1}/{2}\r\nX-Linked-ETag: \"tag-{2}\"\r\nX-Linked-Size: {3}\r\n", commit,
                             storage_.url(), file, files_[file].size()),
                 "Found");
  }

  static std::string refusal(const std::string& source = kName) {
    return error_of([&] { build_plan(open_model(source)); });
  }

  ScratchFolder home_;
  fs::path cache_ = home_.path() / "hub/models--owner--tiny";
  fs::path snapshot_ = cache_ / "snapshots" / kCommit;
  std::map<std::string, std::string> files_ = TinyRepository().files();
  std::map<std::string, std::string> forced_;  // the hub's reply for a file, if not the usual one
  std::string forced_from_storage_;
  LoopbackServer storage_{[this](const std::string& path) {
    return forced_from_storage_.empty() ? reply(200, "ETag: \"other\"\r\n", files_[path.substr(1)])
                                        : forced_from_storage_;
  }};
  LoopbackServer hub_{[this](const std::string& path) { return answer(path); }};

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(Hub, FillsTheStandardCacheAndReportsProgress) {
  std::map<std::string, uint64_t> finished;
  open_model(kName, [&](std::string_view file, uint64_t done, uint64_t total) {
    if (done == total) finished[std::string(file)] += done;
  });
  for (const auto& [name, contents] : files_) {
    EXPECT_EQ(fs::read_symlink(snapshot_ / name), "../../blobs/tag-" + name);
    EXPECT_EQ(fs::file_size(snapshot_ / name), contents.size());
    EXPECT_EQ(finished[name], contents.size());
  }
  std::string commit;
  std::ifstream(cache_ / "refs/main") >> commit;
  EXPECT_EQ(commit, kCommit);
  const auto requests = hub_.take_requests();
  EXPECT_THAT(requests.front(), HasSubstr("/resolve/main/config.json"));
  EXPECT_THAT(std::vector(requests.begin() + 1, requests.end()), Each(HasSubstr(kCommit)));
}

TEST_F(Hub, ACachedModelNeedsNoNetwork) {
  files_ = TinyRepository{.sharded = true}.files();
  EXPECT_EQ(refusal(), "no error");
  hub_.take_requests();
  fs::remove_all(cache_ / ".no_exist");
  EXPECT_EQ(refusal(), "no error");
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(Hub, TheTokenDoesNotFollowARedirect) {
  open_model(kName);
  EXPECT_THAT(hub_.take_requests(), Each(HasSubstr("Authorization: Bearer made-up\r\n")));
  EXPECT_THAT(storage_.take_requests(), testing::ElementsAre(Not(HasSubstr("made-up"))));
}

TEST_F(Hub, FollowsARenamedModel) { EXPECT_EQ(refusal("owner/older"), "no error"); }

TEST_F(Hub, AFailedDownloadLeavesNothingAndCanBeRepeated) {
  for (const auto& [bad, cause] : std::map<std::string, std::string>{
           {reply(200, "", files_["model.safetensors"]).substr(0, 500), "can't download"},
           {"HTTP/1.1 200 X\r\n\r\nshort", "5 bytes arrived"},
           {reply(503), "503"}}) {
    forced_from_storage_ = bad;
    EXPECT_THAT(refusal(), HasSubstr(cause));
    EXPECT_FALSE(fs::exists(cache_ / "blobs/tag-model.safetensors"));
    EXPECT_FALSE(fs::exists(home_.path() / "hub/.locks/models--owner--tiny/quern.incomplete"));
  }
  forced_from_storage_.clear();
  EXPECT_EQ(refusal(), "no error");
}

TEST_F(Hub, CachesNothingFromAServerThatIsNoHub) {
  for (const auto& [bad, cause] :
       std::map<std::string, std::string>{{reply(200, "", "<html>"), "no valid x-repo-commit"},
                                          {reply(200, "X-Repo-Commit: 1\r\nETag: ../up\r\n"), "no valid x-linked-etag"},
                                          {reply(503), "answered 503"}}) {
    forced_["config.json"] = bad;
    EXPECT_THAT(refusal(), HasSubstr(cause));
    EXPECT_FALSE(fs::exists(cache_));
  }
}

TEST_F(Hub, AProgressCallbackCanCancel) {
  EXPECT_EQ(error_of([] { open_model(kName, [](auto...) { throw Error("cancelled"); }); }), "cancelled");
  EXPECT_FALSE(fs::exists(cache_));
}

TEST_F(Hub, TwoOpeningsShareOneDownload) {
  auto other = std::async(std::launch::async, [] { return refusal(); });
  EXPECT_EQ(refusal(), "no error");
  EXPECT_EQ(other.get(), "no error");
  EXPECT_EQ(storage_.take_requests().size(), 1);
}

TEST_F(Hub, MetadataNeedsNoWeights) {
  EXPECT_EQ(open_metadata(kName).get<std::string>("tokenizer.ggml.pre"), "gpt-2");
  EXPECT_THAT(hub_.take_requests(), Not(Contains(HasSubstr("safetensors"))));
  open_metadata(kName);
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(Hub, AnUnsupportedModelIsRefusedBeforeItsWeightsAreFetched) {
  files_ = TinyRepository{.config = R"({"hidden_act": "relu"})"}.files();
  EXPECT_THAT(refusal(), HasSubstr("hidden_act"));
  EXPECT_THAT(hub_.take_requests(), Each(HasSubstr("config.json")));
}

TEST_F(Hub, HonoursTheCacheAndOfflineVariables) {
  set("HF_HUB_CACHE", home_.path() / "elsewhere");
  set("HF_HUB_OFFLINE", "1");
  EXPECT_THAT(refusal(), HasSubstr("HF_HUB_OFFLINE"));
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
  set("HF_HUB_OFFLINE", "0");
  EXPECT_EQ(refusal(), "no error");
  EXPECT_TRUE(fs::exists(home_.path() / "elsewhere/models--owner--tiny/refs/main"));
}

TEST_F(Hub, OnlyAHubNameReachesTheHub) {
  for (const char* source : {"models/absent.gguf", "./absent", "/absent/model", "a/b/c", "absent", ""}) {
    EXPECT_THAT(refusal(source), testing::ContainsRegex("[Nn]o such file"));
  }
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
  EXPECT_THAT(refusal("owner/absent"), AllOf(HasSubstr("401"), HasSubstr("HF_TOKEN")));
}

}  // namespace
}  // namespace quern
