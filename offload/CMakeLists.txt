shardwise_folder(offload batch.cpp disk_staging.cpp gradient_store.cpp optimizer.cpp transfer.cpp)
target_link_libraries(shardwise_offload PUBLIC shardwise_runtime)
