attnc_library(attnc_runtime_call
  CallPlan.cpp GroupedHeadView.cpp LaunchParameters.cpp NamedInputs.cpp RandomState.cpp
  SequenceLayout.cpp Tensor.cpp ValidatedInputs.cpp ValidatedOperands.cpp)
target_link_libraries(attnc_runtime_call
  PUBLIC attnc_runtime_device attnc_schedule attnc_spec)
