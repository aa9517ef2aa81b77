// libFuzzer's entry points. The seeds hold this process's addresses, so each run writes them into the corpus anew.
#include <fstream>

#include "targets.h"

extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::string corpus = (*arguments)[*count - 1];
  const std::vector<std::string> seeds = tensorferry::fuzz::seeds();
  for (size_t i = 0; i < seeds.size(); ++i) std::ofstream(corpus + "/seed" + std::to_string(i)) << seeds[i];
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t length) {
  tensorferry::fuzz::parse({bytes, length});
  return 0;
}
