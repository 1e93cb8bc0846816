quern_library(engine
  SOURCES capacity.cc engine.cc model.cc page_pool.cc penalty_window.cc sequence.cc session.cc
  USES quern_backends quern_models quern_text)
