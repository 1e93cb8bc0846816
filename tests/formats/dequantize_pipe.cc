// Lets Python call dequantize. With a GGUF type id, turns blocks on standard input into floats on standard output.
// Without one, lists the type ids.
#include <iostream>
#include <string>
#include <vector>

#include "formats/formats.h"

int main(int argc, char** argv) {
  using namespace quern;
  if (argc < 2) {
    for (const FormatInfo& info : all_formats()) std::cout << static_cast<uint32_t>(info.format) << '\n';
    return 0;
  }
  const FormatInfo& info = format_info(static_cast<Format>(std::stoul(argv[1])));
  std::vector<std::byte> block(info.block_bytes);
  std::vector<float> weights(info.block_weights);
  while (std::cin.read(reinterpret_cast<char*>(block.data()), info.block_bytes)) {
    dequantize(info.format, block.data(), weights);
    std::cout.write(reinterpret_cast<const char*>(weights.data()), info.block_weights * sizeof(float));
  }
}
