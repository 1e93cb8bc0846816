#include <fmt/format.h>
#include <openssl/evp.h>

#include <future>

#include "gguf/file_testing.h"
#include "gguf/gguf_bytes.h"
#include "models/huggingface/gguf_choice.h"
#include "models/load.h"
#include "models/loopback_server.h"
#include "models/tiny_repository.h"

namespace quern {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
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
    set("no_proxy", "127.0.0.1,localhost");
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
    const std::string file = path.substr(path.find('/', path.find("/resolve/") + 9) + 1);
    if (forced_.contains(file)) return forced_[file];
    if (const size_t at = path.find("/owner/older"); at != std::string::npos) {
      return reply(307, "Location: " + std::string(path).replace(at, 12, "/owner/tiny") + "\r\n");
    }
    if (path == "/api/models/owner/tiny") return listing();
    if (!path.starts_with("/owner/tiny/resolve/")) return reply(401);
    if (!files_.contains(file)) return reply(404, "", "Entry not found");
    const std::string commit = fmt::format("X-Repo-Commit: {}\r\n", commit_);
    if (file.ends_with(".json"))
      return reply(200, fmt::format("{}ETag: W/\"{}\"\r\n", commit, tag(file)), files_[file]);
    return reply(302,
                 fmt::format("{}Location: {}/{}\r\nX-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}\r\n", commit,
                             storage_url_, file, tag(file), files_[file].size()),
                 "Found");
  }

  std::string listing() {
    std::string siblings = R"({"rfilename": "../../up-Q4_K_M.gguf"})";
    for (const auto& [name, contents] : files_) siblings += fmt::format(R"(, {{"rfilename": "{}"}})", name);
    return reply(200, "", fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", commit_, siblings));
  }

  std::string from_storage(const std::string& path, const std::string& head) {
    if (!forced_from_storage_.empty()) return forced_from_storage_;
    const size_t range = has_ranges_ ? head.find("Range: bytes=") : std::string::npos;
    const size_t offset = range == std::string::npos ? 0 : std::stoul(head.substr(range + 13));
    const std::string body = files_[path.substr(1)].substr(offset);
    const std::string whole = reply(offset > 0 ? 206 : 200, "ETag: \"other\"\r\n", body);
    return whole.substr(0, whole.size() - body.size() + std::min(body.size(), breaks_after_));
  }

  // Git's name for a small file, and the SHA-256 of a large one.
  std::string tag(const std::string& file) {
    const bool is_small = file.ends_with(".json");
    const std::string bytes = (is_small ? fmt::format("blob {}", files_[file].size()) + '\0' : "") + files_[file];
    std::vector<uint8_t> digest(is_small ? 20 : 32);
    EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, is_small ? EVP_sha1() : EVP_sha256(), nullptr);
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

  void add_gguf(const std::string& file) {
    files_[file] = Gguf{.entries = {entry("name", kString, text(file))}}.bytes();
  }

  // The name that the chosen file gives itself, or else the error.
  static std::string chosen(const std::string& suffix = "") {
    std::string name;
    const std::string error =
        error_of([&] { name = open_model(fmt::format("hf:{}{}", kName, suffix)).metadata.get<std::string>("name"); });
    return name.empty() ? error : name;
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
  std::string commit_ = kCommit;
  bool has_ranges_ = true;
  size_t breaks_after_ = std::string::npos;  // bytes of each body from storage
  LoopbackServer storage_{
      [this](const std::string& path, const std::string& head) { return from_storage(path, head); }};
  std::string storage_url_ = storage_.url();
  LoopbackServer hub_{[this](const std::string& path, const std::string&) { return answer(path); }};

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(Hub, FillsTheStandardCacheAndReportsProgress) {
  std::map<std::string, uint64_t> finished;
  open_model(kName, [&](std::string_view file, uint64_t done, uint64_t total) {
    if (done == total) finished[std::string(file)] += done;
  });
  for (const auto& [name, contents] : files_) {
    EXPECT_EQ(fs::read_symlink(snapshot_ / name), "../../blobs/" + tag(name));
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
  for (const std::string host : {"127.0.0.1", "localhost"}) {
    storage_url_ = "http://" + host + storage_.url().substr(storage_.url().rfind(':'));
    add_gguf(host + ".gguf");
    breaks_after_ = 200;
    EXPECT_EQ(chosen(":" + host + ".gguf"), host + ".gguf");
    EXPECT_THAT(hub_.take_requests(), Each(HasSubstr("Authorization: Bearer made-up\r\n")));
    EXPECT_THAT(storage_.take_requests(), AllOf(testing::SizeIs(2), Each(Not(HasSubstr("made-up")))));
  }
}

TEST_F(Hub, FollowsARenamedModel) { EXPECT_EQ(refusal("owner/older"), "no error"); }

TEST_F(Hub, AFailedDownloadEntersNoSnapshotAndCanBeRepeated) {
  for (const auto& [bad, cause] : std::map<std::string, std::string>{
           {reply(200, "", files_["model.safetensors"]).substr(0, 500), "can't download"},
           {"HTTP/1.1 200 X\r\n\r\nshort", "5 bytes arrived"},
           {reply(200, "", std::string(files_["model.safetensors"].size(), 'x')), "checksum"},
           {reply(200, "", files_["model.safetensors"] + "x"), "more than its"},
           {reply(503), "503"}}) {
    forced_from_storage_ = bad;
    EXPECT_THAT(refusal(), HasSubstr(cause));
    EXPECT_FALSE(fs::exists(cache_ / "blobs" / tag("model.safetensors")));
    EXPECT_FALSE(fs::exists(snapshot_ / "model.safetensors"));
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
  EXPECT_FALSE(fs::exists(snapshot_));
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

TEST_F(Hub, ChecksASmallFileAgainstGitsName) {
  const std::string headers = fmt::format("X-Repo-Commit: 1\r\nX-Linked-ETag: {}\r\n", tag("config.json"));
  forced_["config.json"] = reply(307, headers + "Location: /api/resolve/1/moved\r\n");
  forced_["moved"] = reply(200, "", std::string(files_["config.json"].size(), ' '));
  EXPECT_THAT(refusal(), HasSubstr("checksum"));
}

TEST_F(Hub, TakesUpABrokenConnectionWhereItBroke) {
  add_gguf("m.gguf");
  breaks_after_ = 150;
  EXPECT_EQ(chosen(), "m.gguf");
  EXPECT_THAT(storage_.take_requests(),
              ElementsAre(Not(HasSubstr("Range")), HasSubstr("bytes=150-"), HasSubstr("bytes=300-")));
}

TEST_F(Hub, ResumesWhatAnEarlierRunLeft) {
  add_gguf("m.gguf");
  const std::string whole = files_["m.gguf"];
  const fs::path partial = cache_ / "blobs" / (tag("m.gguf") + ".quern.incomplete");
  has_ranges_ = false;
  breaks_after_ = 100;
  EXPECT_THAT(chosen(), HasSubstr("can't download"));
  EXPECT_EQ(fs::file_size(partial), 100);

  breaks_after_ = std::string::npos;
  const auto requests_after = [&](const std::string& left) {
    fs::remove_all(cache_);
    fs::create_directories(partial.parent_path());
    std::ofstream(partial) << left;
    storage_.take_requests();
    EXPECT_EQ(chosen(), "m.gguf");
    EXPECT_FALSE(fs::exists(partial));
    return storage_.take_requests();
  };
  const auto all = Not(HasSubstr("Range"));
  EXPECT_EQ(requests_after(whole.substr(0, 100)).size(), 1);
  has_ranges_ = true;
  EXPECT_THAT(requests_after(whole.substr(0, 100)), ElementsAre(HasSubstr("bytes=100-")));
  EXPECT_THAT(requests_after("damaged"), ElementsAre(HasSubstr("bytes=7-"), all));
  EXPECT_THAT(requests_after(whole + "x"), ElementsAre(all));
  EXPECT_THAT(requests_after(whole), IsEmpty());
}

TEST_F(Hub, DownloadsOnlyTheChosenGguf) {
  for (const char* file : {"m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"}) add_gguf(file);
  EXPECT_EQ(chosen(), "m-Q4_K_M.gguf");
  EXPECT_EQ(fs::read_symlink(snapshot_ / "m-Q4_K_M.gguf"), "../../blobs/" + tag("m-Q4_K_M.gguf"));
  EXPECT_EQ(storage_.take_requests().size(), 1);
  EXPECT_THAT(chosen(":Q2_K"), AllOf(HasSubstr("Q2_K"), HasSubstr("m-Q4_K_M.gguf, m-Q8_0.gguf")));
  EXPECT_EQ(open_model("hf:owner/older").metadata.get<std::string>("name"), "m-Q4_K_M.gguf");

  commit_ = "later";
  EXPECT_EQ(chosen(":q8_0"), "m-Q8_0.gguf");
  hub_.take_requests();
  EXPECT_EQ(chosen() + chosen(":Q8_0"), "m-Q4_K_M.ggufm-Q8_0.gguf");
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
}

TEST_F(Hub, WithoutTheHubItTakesTheBestCachedGguf) {
  for (const char* file : {"m-Q8_0.gguf", "m-Q5_K_M.gguf"}) add_gguf(file);
  EXPECT_EQ(chosen(":Q8_0"), "m-Q8_0.gguf");
  hub_.take_requests();
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(chosen(), "m-Q8_0.gguf");
  EXPECT_THAT(chosen(":Q5_K_M"), HasSubstr("HF_HUB_OFFLINE"));
  EXPECT_THAT(hub_.take_requests(), IsEmpty());
  set("HF_HUB_OFFLINE", "");
  set("HF_ENDPOINT", hub_.url() + "/broken");
  EXPECT_EQ(chosen(), "m-Q8_0.gguf");
  set("HF_ENDPOINT", hub_.url());
  EXPECT_EQ(chosen(), "m-Q5_K_M.gguf");
}

TEST_F(Hub, DownloadsEveryShard) {
  const std::string second = "Q6_K/m-Q6_K-00002-of-00002.gguf";
  files_["Q6_K/m-Q6_K-00001-of-00002.gguf"] = shard(0, 2, "a").bytes();
  EXPECT_THAT(chosen(), HasSubstr("lacks the shard " + second));
  EXPECT_THAT(storage_.take_requests(), IsEmpty());
  files_[second] = shard(1, 2, "b").bytes();
  for (int run = 0; run < 2; ++run) {
    EXPECT_EQ(open_model("hf:owner/tiny:Q6_K").tensors.size(), 2);
    EXPECT_TRUE(fs::remove(snapshot_ / second));
  }
}

TEST_F(Hub, ThePrefixAlsoNamesSafetensors) {
  EXPECT_EQ(refusal("hf:owner/tiny"), "no error");
  EXPECT_THAT(refusal("hf:owner/tiny:Q8_0"), HasSubstr("no GGUF"));
  EXPECT_THAT(refusal("hf:owner/absent"), HasSubstr("HF_TOKEN"));
  for (const char* source : {"hf:", "hf:tiny", "hf:../tiny", "hf:owner/tiny:"}) {
    EXPECT_THAT(refusal(source), HasSubstr("write hf:owner/repo"));
  }
  set("HF_HUB_OFFLINE", "1");
  EXPECT_EQ(refusal("hf:owner/tiny"), "no error");
}

TEST(GgufChoice, TellsLookAlikesApart) {
  const std::vector<std::string> files = {
      "README.md",        "m-BF16.gguf",    "m-IQ4_XS.gguf", "m-Q4_0_4_8.gguf", "m-Q4_0.gguf",
      "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf",  "m.f16.gguf",    "mmproj-F32.gguf", "m-q8_0-00001-of-00002.gguf",
      "m-q8_0.gguf",      "1.7B-Q6_K.gguf", "7B-Q6_K.gguf",  "imatrix.gguf"};
  for (const auto& [wanted, file] : std::map<std::string, std::string>{{"", "m-Q4_K_M.gguf"},
                                                                       {"F16", "m.f16.gguf"},
                                                                       {"q4_0", "m-Q4_0.gguf"},
                                                                       {"Q8_0", "m-q8_0.gguf"},
                                                                       {"UD-Q4_K_M", "m-UD-Q4_K_M.gguf"},
                                                                       {"7B-Q6_K.gguf", "7B-Q6_K.gguf"}}) {
    EXPECT_THAT(choose_gguf(files, wanted).shards, ElementsAre(file)) << wanted;
  }
  for (const char* wanted : {"Q4_K", "Q4_XS", "F32", "Q6_K"}) EXPECT_THAT(choose_gguf(files, wanted).shards, IsEmpty());
  EXPECT_THAT(choose_gguf(files, "Q6_K").others, ElementsAre("1.7B-Q6_K.gguf", "7B-Q6_K.gguf"));
  EXPECT_THAT(choose_gguf({"model.gguf", "mmproj.gguf"}, "").shards, ElementsAre("model.gguf"));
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
