shardwise_folder(data
  answer_set.cpp open.cpp order.cpp own_samples.cpp row_set.cpp subset.cpp token_stream.cpp
  files/cache.cpp files/megatron.cpp files/row_files.cpp files/row_formats.cpp files/text_file.cpp files/token_file.cpp
  files/tokenize.cpp
  tokenizer/bpe.cpp tokenizer/byte_tokenizer.cpp tokenizer/chat.cpp tokenizer/pattern.cpp tokenizer/tokenizer.cpp
  tokenizer/unicode.cpp)
target_link_libraries(shardwise_data PUBLIC shardwise_runtime PRIVATE pcre2 utf8proc)
