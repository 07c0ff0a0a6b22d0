// A program that the build runs: it writes the CUDA source that defines a share of one back end's
// catalogued kernels. A template cannot spell a function's name, and this way a profile shows each
// kernel by its name in the catalogue.
//
//   instantiate FOLDER SHARD SHARDS OUTPUT
#include <fstream>
#include <string>

#include "config/catalogue.h"
#include "config/name.h"

int main(int count, char** arguments) {
  using namespace mirgemm;
  if (count != 5) return 2;
  const std::string folder = arguments[1];
  const int shard = std::stoi(arguments[2]);
  const int shards = std::stoi(arguments[3]);

  std::ofstream source(arguments[4]);
  source << "#include \"cuda/define_kernel.cuh\"\n"
         << "#include \"" << folder << "/params.h\"\n"
         << "#ifdef __CUDA_ARCH__\n#include \"" << folder << "/kernel.cuh\"\n#endif\n\n";
  // Neighbours in the catalogue take about as long to compile, so they are dealt out in turn.
  for (int id = 0, turn = 0; id < std::ssize(kKernels); ++id) {
    const std::string name = name_of(kKernels.at(id));
    if (name.starts_with(folder) && turn++ % shards == shard) {
      const char* bounds = kKernels.at(id).is_lean() ? "MIRGEMM_LEAN" : "MIRGEMM_BY_BLOCKS";
      source << "MIRGEMM_DEFINE_KERNEL(" << folder << ", " << id << ", " << bounds << ", " << name
             << ")\n";
    }
  }
  source.close();
  return source ? 0 : 1;
}
