shardwise_folder(offload batch.cpp optimizer.cpp transfer.cpp)
target_link_libraries(shardwise_offload PUBLIC shardwise_runtime)
