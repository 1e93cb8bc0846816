quern_library(models SOURCES architecture.cc build_plan.cc hyperparameters.cc load.cc USES quern_gguf)
