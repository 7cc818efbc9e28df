cmake_minimum_required(VERSION 3.22)
project(extending LANGUAGES CXX)

find_package(shardwise 0.1 REQUIRED)
foreach(example own_layer own_loss own_optimizer own_unit)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE shardwise::shardwise)
endforeach()
