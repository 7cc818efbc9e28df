shardwise_folder(sharding
  bucket_storage.cpp engine.cpp gradient_check.cpp layout.cpp loss_sums.cpp packing.cpp prefixes.cpp read_rows.cpp warm_up.cpp
  optimizer/adamw.cpp optimizer/matrix_owners.cpp optimizer/matrix_updates.cpp optimizer/momentum.cpp
  optimizer/muon.cpp optimizer/parameter_groups.cpp optimizer/update_writer.cpp
  planner/dimensions.cpp planner/fitting.cpp planner/lower_bounds.cpp planner/planner.cpp planner/tiers.cpp
  schedule/gathers.cpp schedule/gradient_policies.cpp schedule/gradients.cpp schedule/micro_batches.cpp
  schedule/passes.cpp
  schedule/plan_builder.cpp schedule/schedule.cpp schedule/step_totals.cpp schedule/weights_io.cpp
  training/checkpoint.cpp training/checkpoint_pieces.cpp training/checkpoint_writer.cpp training/learning_rate.cpp
  training/loss_scale.cpp training/training.cpp)
target_link_libraries(shardwise_sharding PUBLIC shardwise_runtime shardwise_offload)
if(SHARDWISE_SANITIZE MATCHES fuzzer)
  target_compile_options(shardwise_sharding PRIVATE -fno-sanitize=fuzzer-no-link)  # no parser runs any of it
endif()
