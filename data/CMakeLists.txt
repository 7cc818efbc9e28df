shardwise_folder(data
  answer_set.cpp bpe.cpp byte_tokenizer.cpp cache.cpp chat.cpp dataset.cpp megatron.cpp order.cpp own_samples.cpp
  pattern.cpp row_files.cpp row_formats.cpp row_set.cpp subset.cpp text_file.cpp token_file.cpp token_stream.cpp
  tokenize.cpp tokenizer.cpp unicode.cpp)
target_link_libraries(shardwise_data PUBLIC shardwise_runtime PRIVATE pcre2 utf8proc)
