shardwise_folder(sharding
  checkpoint.cpp draft.cpp engine.cpp fit.cpp gathers.cpp gradient_check.cpp gradients.cpp layout.cpp learning_rate.cpp
  loss_scale.cpp passes.cpp planner.cpp schedule.cpp training.cpp weights_io.cpp)
target_link_libraries(shardwise_sharding PUBLIC shardwise_runtime shardwise_offload)
