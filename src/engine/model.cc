#include "quern/model.h"

#include "engine/model_contents.h"

namespace quern {

Model::Model(const std::string& source, const DownloadProgress& progress) : Model(open_model(source, progress)) {}

Model::Model(ModelFile file) {
  PlannedModel planned = build_plan(file);
  contents_ = std::make_shared<Contents>(Contents{std::move(planned), std::move(file.metadata)});
}

int Model::vocabulary() const { return contents_->planned.plan.vocabulary(); }

int Model::trained_context() const { return contents_->planned.trained_context; }

Tokenizer Model::tokenizer() const { return Tokenizer(contents_->metadata); }

}  // namespace quern
