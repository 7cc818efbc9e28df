shardwise_folder(data
  answer_set.cpp binned_set.cpp joined_set.cpp mixture.cpp open.cpp order.cpp own_samples.cpp random_tokens.cpp row_set.cpp
  scored_set.cpp subset.cpp token_stream.cpp
  chat/forms.cpp chat/jinja.cpp chat/template.cpp
  files/byte_stream.cpp files/cache.cpp files/cache_folder.cpp files/glob.cpp files/megatron.cpp files/row_files.cpp files/table.cpp
  files/splits.cpp files/text_file.cpp files/token_file.cpp files/tokenize.cpp files/write.cpp
  rows/columns.cpp rows/column_advice.cpp rows/conversation.cpp rows/encoder.cpp rows/fields.cpp rows/formats.cpp
  rows/id_rows.cpp rows/scored_rows.cpp
  tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/byte_tokenizer.cpp tokenizer/charsmap.cpp tokenizer/decoder.cpp
  tokenizer/normalizer.cpp tokenizer/pattern.cpp tokenizer/pre_tokenizer.cpp tokenizer/subwords.cpp
  tokenizer/tokenizer.cpp tokenizer/tokenizer_config.cpp tokenizer/trie.cpp tokenizer/unicode.cpp tokenizer/unigram.cpp)
target_link_libraries(shardwise_data PUBLIC shardwise_runtime PRIVATE pcre2 utf8proc zlib zstd)

shardwise_embed(chat/render.py ${PROJECT_BINARY_DIR}/include/data/render_script.inc)
shardwise_embed(files/table.py ${PROJECT_BINARY_DIR}/include/data/table_script.inc)
