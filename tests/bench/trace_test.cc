#include "bench/trace/read.h"
#include "tests/support/files.h"
#include "tests/support/fixture.h"

namespace millpond::test {
namespace {

using bench::Trace;

Trace ReadTraceText(const std::string& text) {
  return bench::ReadTrace(TemporaryFile(text).path());
}

TEST(TraceReaderTest, CsvDialectsParseToSameTrace) {
  for (const char* text : {
           "op,id,bytes,stream\nalloc,7,100,0\nuse,7,,3\nstep,,,\nalloc,2,50,3\nfree,7,,0\n",
           "\xEF\xBB\xBFOP;Id;Bytes;Stream\r\nALLOC;7;100;0\r\nUse;7;;3\r\nstep\r\n;;;\r\n"
           "alloc;2;50;3\r\nfree;7;;0",
           "My run, today\r\rop\tid\tbytes\tstream\ralloc\t7\t100.0\t0\ruse\t7\t\t3\rstep\t\t\t\r"
           "alloc\t2\t50\t3\rfree\t7\t\t0\r\r",
           "note, \"stream\", op, id, bytes,\n\"a, b\",0,\"alloc\",7, 100\n,3,use,7\n,,step\n"
           ",3,alloc,2,50,\n,0,free,7,100\n",
       }) {
    SCOPED_TRACE(text);
    const Trace trace = ReadTraceText(text);
    ASSERT_EQ(trace.rows.size(), 5);
    EXPECT_EQ(trace.peak_live_bytes, 150);
    EXPECT_EQ(trace.stream_count, 2);
    EXPECT_TRUE(trace.rows[0].is_shared);
    EXPECT_EQ(trace.rows[4].bytes, 100);
    EXPECT_THAT(trace.trailing_frees, ElementsAre(::testing::Field(&bench::Row::bytes, 50)));
  }
}

TEST(TraceReaderTest, InvalidRowErrorHasLineAndCause) {
  for (const auto& [rows, expected_message] : {
           std::pair("alloc,1,5,0\nfree,1,,0\nfree,1,,0", "line 4: block 1 is not live"),
           {"use,1,,0", "line 2: block 1 is not live"},
           {"alloc,1,5,0\r\n\r\nalloc,1,5,0", "line 4: block 1 is allocated again"},
           {"alloc,1,-5,0", "line 2: the bytes field is '-5'"},
           {"alloc,1,1.2E+09,0", "the bytes field is '1.2E+09'"},
           {"alloc,1,99999999999999999999,0", "not an unsigned decimal integer"},
           {"alloc,1,999999999999999,0", "exceed the maximum"},
           {"alloc,1,5", "the stream field is empty"},
           {"alloc,1,1,024,0", "5 fields, but the header has 4"},
           {"\x1b[2J,1,5,0", "the op is '\\x1b[2J'"},
           {"step,,,", "has no allocations"},
       }) {
    const std::string text = std::string("op,id,bytes,stream\n") + rows;
    EXPECT_THAT([&] { ReadTraceText(text); },
                ThrowsError(ErrorCode::kInvalidArgument, expected_message));
  }
}

TEST(TraceReaderTest, NonTraceInputIsRejected) {
  const auto throws_with = [](const char* expected_message) {
    return ThrowsError(ErrorCode::kInvalidArgument, expected_message);
  };
  EXPECT_THAT([] { ReadTraceText(""); }, throws_with("no header"));
  EXPECT_THAT([] { ReadTraceText("alloc,1,5,0\n"); }, throws_with("line 1: no header"));
  EXPECT_THAT([] { ReadTraceText("op,id,id,bytes,stream\n"); }, throws_with("two columns"));
  EXPECT_THAT([] { ReadTraceText(std::string("\xFF\xFEo\0p\0\n", 7)); }, throws_with("UTF-16"));
  EXPECT_THAT([] { bench::ReadTrace("/dev/zero"); }, throws_with("longer than 64 KiB"));
  EXPECT_THAT([] { bench::ReadTrace("/"); }, throws_with("directory"));
  EXPECT_THAT([] { bench::ReadTrace("no-such.csv"); }, throws_with("No such file"));
  const TemporaryFile huge("op,id,bytes,stream\n");
  std::filesystem::resize_file(huge.path(), 5 * kGiB);
  EXPECT_THAT([&] { bench::ReadTrace(huge.path()); }, throws_with("at most 4 GiB"));
}

TEST(TraceReaderTest, LineNumberIsCorrectAcrossChunks) {
  for (std::size_t padding = 0; padding < 6; ++padding) {
    std::string text = "op,id,bytes,stream" + std::string(padding, ' ') + "\r\n";
    for (int i = 0; i < 100'000; ++i) text += "step\r\n";
    EXPECT_THAT([&] { ReadTraceText(text + "oops"); },
                ThrowsError(ErrorCode::kInvalidArgument, "line 100002:"));
  }
}

TEST(TraceReaderTest, SecondHalfStartsAtMiddleStepOrRow) {
  const std::string prefix =
      "op,id,bytes,stream\nalloc,1,1,0\nalloc,2,1,0\nalloc,3,1,0\nstep\nstep\n";
  EXPECT_EQ(ReadTraceText(prefix + "step\n").second_half_row, 3);
  EXPECT_EQ(ReadTraceText(prefix + "step\nstep\n").second_half_row, 5);
}

}  // namespace
}  // namespace millpond::test
