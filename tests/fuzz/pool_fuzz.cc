// Fuzzes sequences of pool operations, checked against the same model as the seeded random tests.
#include <span>

#include "tests/support/random_program.h"

namespace millpond::test {
namespace {

class PoolFuzzer : public RandomProgramFixture {
 public:
  void RunProgram(std::span<const std::uint8_t> bytes) {
    const RandomSource next_random = [&](std::size_t bound) {
      std::size_t number = 0;
      for (std::size_t range = 1; range < bound && !bytes.empty(); range <<= 8) {
        number = number << 8 | bytes.front();
        bytes = bytes.subspan(1);
      }
      return number % bound;
    };
    StartScenario(next_random(1 << 16), 1);
    if (statistics().backing == Backing::kVirtualMemory && next_random(8) == 1) EnableHostMemory();
    for (RandomProgram program(*this, next_random); !bytes.empty();) program.RunStep();
    FinishScenario();
  }

 private:
  void TestBody() override {}
};

}  // namespace
}  // namespace millpond::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  GTEST_FLAG_SET(break_on_failure, true);
  millpond::test::PoolFuzzer().RunProgram({data, size});
  return 0;
}
