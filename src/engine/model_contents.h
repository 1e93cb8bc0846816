#pragma once

#include "models/load.h"
#include "quern/model.h"

namespace quern {

struct Model::Contents {
  PlannedModel planned;
  Metadata metadata;
};

}  // namespace quern
