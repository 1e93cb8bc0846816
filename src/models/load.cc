#include "models/load.h"

namespace quern {

ModelFile open_model(const std::string& source, const DownloadProgress& /*progress*/) { return read_gguf(source); }

Metadata open_metadata(const std::string& source, const DownloadProgress& /*progress*/) {
  return read_gguf(source).metadata;
}

}  // namespace quern
