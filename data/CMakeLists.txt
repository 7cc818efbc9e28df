shardwise_folder(data byte_tokenizer.cpp dataset.cpp json_rows.cpp order.cpp token_file.cpp token_stream.cpp)
target_link_libraries(shardwise_data PUBLIC shardwise_runtime)
