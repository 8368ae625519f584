// lanecheck-rewrite: GCC runs each of its stages through this under `-no-integrated-cpp -wrapper`. Rewriting
// between preprocessor and compiler covers a user's headers and macros too, and touches none of their files.
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>

#include "kernels/device/emu/rewrite/rewrite.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): GCC reports the abort
  if (argc < 2) {
    std::fputs("lanecheck-rewrite is run by the compiler; see lanecheck_add_plugin()\n", stderr);
    return 2;
  }
  for (int i = 2; i + 1 < argc; ++i) {
    if (std::string_view(argv[i]) != "-fpreprocessed") continue;
    std::ostringstream source;
    source << std::ifstream(argv[i + 1]).rdbuf();
    if (!source ||
        !(std::ofstream(argv[i + 1]) << lanecheck::rewrite_for_emulator(source.view()) << std::flush)) {
      std::perror(argv[i + 1]);
      return 1;
    }
  }
  execvp(argv[1], argv + 1);
  std::perror(argv[1]);
  return 1;
}
