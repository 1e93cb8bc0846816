#include <sys/stat.h>

#include "gguf/gguf_bytes.h"

namespace quern {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

Gguf small_model() {
  return {.entries = {entry("name", kString, text("small")),
                      entry("words", kArray, array_of(kString, 2) + text("a") + text("bc"))},
          .tensors = {tensor("matrix", {32, 2}, Q8_0::kFormat, 32), tensor("vector", {2}, F32::kFormat, 0)},
          .data = bytes_of(1.5F) + bytes_of(-2.0F) + std::string(24 + 68, '\0')};
}

class ReadGguf : public testing::Test {
 protected:
  ModelFile read(const std::string& bytes) { return read_gguf(folder_.write("model.gguf", bytes)); }
  std::string refusal(const std::string& bytes) {
    return error_of([&] { read(bytes); });
  }
  std::string refusal(const Gguf& file) { return refusal(file.bytes()); }

  ScratchFolder folder_;
};

TEST_F(ReadGguf, ReadsVersionsTwoAndThree) {
  for (const uint32_t version : {2, 3}) {
    Gguf file = small_model();
    file.version = version;
    const ModelFile model = read(file.bytes());
    EXPECT_EQ(model.metadata.get<std::string>("name"), "small");
    EXPECT_THAT(model.metadata.get<std::vector<std::string>>("words"), ElementsAre("a", "bc"));
    EXPECT_THAT(model.tensors.at("matrix").shape, ElementsAre(32, 2));
    EXPECT_EQ(model.tensors.at("matrix").data.size(), 68);
    std::array<float, 2> values{};
    dequantize(F32::kFormat, model.tensors.at("vector").data.data(), values);
    EXPECT_THAT(values, ElementsAre(1.5F, -2.0F));
  }
}

TEST_F(ReadGguf, WidensEveryKindOfNumber) {
  const Gguf file{.entries = {entry("u8", kU8, "\xff"), entry("i8", kI8, "\xff"), entry("u16", kU16, "\xff\xff"),
                              entry("i16", kI16, "\xff\xff"), entry("u32", kU32, bytes_of(~0U)),
                              entry("i32", kI32, bytes_of(-1)), entry("u64", kU64, bytes_of(uint64_t{1} << 40)),
                              entry("i64", kI64, bytes_of(int64_t{-1})), entry("f32", kF32, bytes_of(0.5F)),
                              entry("f64", kF64, bytes_of(0.1)), entry("bool", kBool, "\1"),
                              entry("floats", kArray, array_of(kF32, 1) + bytes_of(2.0F)),
                              entry("flags", kArray, array_of(kBool, 1) + "\1")}};
  const Metadata::Entries expected = {{"u8", 255},
                                      {"i8", -1},
                                      {"u16", 65535},
                                      {"i16", -1},
                                      {"u32", 4294967295},
                                      {"i32", -1},
                                      {"u64", int64_t{1} << 40},
                                      {"i64", -1},
                                      {"f32", 0.5},
                                      {"f64", 0.1},
                                      {"bool", true},
                                      {"floats", std::vector{2.0}},
                                      {"flags", std::vector<int64_t>{1}}};
  EXPECT_EQ(read(file.bytes()).metadata.entries(), expected);
}

TEST_F(ReadGguf, OpensAVocabularyWithNoPaddingAfterIt) {
  const ModelFile model = read(Gguf{.entries = small_model().entries, .alignment = 1, .data = ""}.bytes());
  EXPECT_EQ(model.metadata.entries().size(), 2);
  EXPECT_TRUE(model.tensors.empty());
}

TEST_F(ReadGguf, HonoursTheFilesAlignment) {
  const ModelFile model = read(Gguf{.entries = {entry("general.alignment", kU32, bytes_of(4096))},
                                    .tensors = {tensor("t", {1}, F32::kFormat, 0)},
                                    .alignment = 4096}
                                   .bytes());
  EXPECT_EQ(model.tensors.at("t").data[0], std::byte{1});
}

TEST_F(ReadGguf, NamesWhatAFileIsInstead) {
  EXPECT_THAT(refusal(""), AllOf(HasSubstr("model.gguf"), HasSubstr("empty")));
  EXPECT_THAT(refusal("\n<!DOCTYPE html><title>404</title>"), HasSubstr("HTML page"));
  EXPECT_THAT(refusal("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("Git LFS pointer"));
  EXPECT_THAT(refusal(bytes_of(0x67676a74) + bytes_of(3)), HasSubstr("old GGML"));
  EXPECT_THAT(refusal("PK\3\4 an archive"), HasSubstr("not a GGUF file"));
  EXPECT_THAT(refusal(Gguf{.version = 3U << 24}), HasSubstr("big-endian"));
  EXPECT_THAT(refusal(Gguf{.version = 1}), HasSubstr("version 1"));
  EXPECT_THAT(refusal(Gguf{.entries = {entry("split.count", kU16, bytes_of<uint16_t>(3))}}), HasSubstr("split into 3"));
}

TEST_F(ReadGguf, RefusesWhatIsNotAFile) {
  EXPECT_THAT(error_of([&] { read_gguf(folder_.path() / "absent"); }), HasSubstr("No such file"));
  ASSERT_EQ(mkfifo((folder_.path() / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(error_of([&] { read_gguf(folder_.path() / "pipe"); }), HasSubstr("not a regular file"));
}

TEST_F(ReadGguf, RefusesBadMetadata) {
  const auto with = [&](const std::string& bad) { return refusal(Gguf{.entries = {entry("good", kU8, "\1"), bad}}); };
  EXPECT_THAT(with(entry("k", kString, bytes_of(~uint64_t{0}))), AllOf(HasSubstr("key k"), HasSubstr("a string")));
  EXPECT_THAT(with(entry("k", kArray, array_of(kU64, uint64_t{1} << 61))), HasSubstr("an array"));
  EXPECT_THAT(with(entry("k", kArray, array_of(kArray, 1))), HasSubstr("arrays of arrays"));
  EXPECT_THAT(with(entry("k", 13, "")), HasSubstr("value type 13"));
  EXPECT_THAT(with(entry("good", kU8, "\2")), HasSubstr("good appears twice"));
  EXPECT_THAT(with(entry("\x1b[2J", kU8, "\1")), HasSubstr("no valid name"));
  EXPECT_THAT(with(entry("general.alignment", kU32, bytes_of(0))), HasSubstr("general.alignment is 0"));
  EXPECT_THAT(with(entry("general.alignment", kU32, bytes_of(3))), HasSubstr("general.alignment is 3"));
}

TEST_F(ReadGguf, RefusesAHugeCountInAHugeFile) {
  const auto path =
      folder_.write("sparse.gguf", Gguf{.entries = {entry("k", kArray, array_of(kU8, 1U << 30))}}.bytes());
  std::filesystem::resize_file(path, uint64_t{2} << 30);
  EXPECT_THAT(error_of([&] { read_gguf(path); }), HasSubstr("limit of 256 MiB"));
}

TEST_F(ReadGguf, RefusesBadTensors) {
  const auto with = [&](const std::vector<uint64_t>& shape, Format format, uint64_t offset,
                        const std::string& name = "t") {
    return refusal(Gguf{.tensors = {tensor("good", {16}, F32::kFormat, 0), tensor(name, shape, format, offset)}});
  };
  EXPECT_EQ(with({48}, F32::kFormat, 64), "no error");
  EXPECT_THAT(with({49}, F32::kFormat, 64), HasSubstr("cut off: tensor t"));
  EXPECT_THAT(with({8}, F32::kFormat, ~uint64_t{31}), HasSubstr("cut off: tensor t"));
  EXPECT_THAT(with({uint64_t{1} << 62}, F32::kFormat, 64), HasSubstr("impossible shape [4611686018427387904]"));
  EXPECT_THAT(with({uint64_t{1} << 32, uint64_t{1} << 32}, F32::kFormat, 64), HasSubstr("impossible shape"));
  EXPECT_THAT(with({0, 1}, F32::kFormat, 64), HasSubstr("impossible shape"));
  EXPECT_THAT(with({1, 1, 1, 1, 1}, F32::kFormat, 64), HasSubstr("5 dimensions"));
  EXPECT_THAT(with({16, 2}, Q8_0::kFormat, 64), HasSubstr("not a multiple of Q8_0's block"));
  EXPECT_THAT(with({1}, F32::kFormat, 68), HasSubstr("not aligned"));
  EXPECT_THAT(with({1}, F32::kFormat, 32), HasSubstr("overlaps"));
  EXPECT_THAT(with({1}, F32::kFormat, 64, "good"), HasSubstr("good appears twice"));
  EXPECT_THAT(with({32}, Format{31}, 64), HasSubstr("type Q4_0_4_4"));
  EXPECT_THAT(with({32}, Format{9999}, 64), HasSubstr("type 9999"));
}

TEST_F(ReadGguf, RefusesAFileCutAtAnyByte) {
  const std::string whole = small_model().bytes();
  for (size_t size = 1; size < whole.size(); ++size)
    EXPECT_THAT(refusal(whole.substr(0, size)), HasSubstr("cut off")) << size;
}

TEST_F(ReadGguf, AnyDamagedByteGivesAnErrorOrTensorsInsideTheFile) {
  const std::string whole = small_model().bytes();
  for (size_t bit = 0; bit < whole.size() * 8; ++bit) {
    std::string damaged = whole;
    damaged[bit / 8] ^= 1 << bit % 8;
    error_of([&] {
      const ModelFile model = read(damaged);
      const auto* start = static_cast<const std::byte*>(model.storage.get());
      for (const auto& [name, stored] : model.tensors) {
        EXPECT_GE(stored.data.data(), start) << bit;
        EXPECT_LE(stored.data.data() + stored.data.size(), start + whole.size()) << bit;
      }
    });
  }
}

TEST(Metadata, NamesAMissingOrMistypedKey) {
  Metadata metadata;
  metadata.set("count", int64_t{3});
  EXPECT_EQ(metadata.get_or<int64_t>("count", 5), 3);
  EXPECT_EQ(metadata.get_or<int64_t>("other", 5), 5);
  EXPECT_EQ(error_of([&] { return metadata.get<bool>("other"); }), "metadata key other is missing");
  EXPECT_EQ(error_of([&] { return metadata.find<std::string>("count"); }),
            "metadata key count holds an integer, not a string");
}

TEST_F(ReadGguf, JoinsShardsFromAnyOfThem) {
  Gguf first = shard(0, 2, "a");
  first.entries.push_back(entry("name", kString, text("split")));
  for (const auto& path : {folder_.write("m-00001-of-00002.gguf", first.bytes()),
                           folder_.write("m-00002-of-00002.gguf", shard(1, 2, "b").bytes())}) {
    const ModelFile model = read_gguf(path);
    EXPECT_EQ(model.metadata.get<std::string>("name"), "split");
    for (const char* name : {"a", "b"}) EXPECT_EQ(static_cast<char>(model.tensors.at(name).data[0]), name[0]);
  }
}

TEST_F(ReadGguf, NamesAMissingOrInconsistentShard) {
  const std::string second = "m-00002-of-00002.gguf";
  const auto first = folder_.write("m-00001-of-00002.gguf", shard(0, 2, "a").bytes());
  EXPECT_THAT(error_of([&] { read_gguf(first); }), AllOf(HasSubstr("is missing"), HasSubstr(second)));
  const auto with_second = [&](const std::string& bytes) {
    folder_.write(second, bytes);
    return error_of([&] { read_gguf(first); });
  };
  EXPECT_THAT(with_second(shard(0, 2, "b").bytes()), AllOf(HasSubstr(second), HasSubstr("split.no is 0, not 1")));
  EXPECT_THAT(with_second(shard(1, 3, "b").bytes()), HasSubstr("split.count is 3, not 2"));
  EXPECT_THAT(with_second(small_model().bytes()), HasSubstr("split.no is missing"));
  EXPECT_THAT(with_second(shard(1, 2, "a").bytes()), HasSubstr("tensor a is in an earlier shard"));
  EXPECT_THAT(with_second(Gguf{.entries = shard(1, 2, "b").entries}.bytes()), HasSubstr("1 tensors instead of 2"));
  EXPECT_THAT(with_second(shard(1, 2, "b").bytes().substr(0, 130)), AllOf(HasSubstr(second), HasSubstr("cut off")));
}

}  // namespace
}  // namespace quern
