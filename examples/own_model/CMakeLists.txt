cmake_minimum_required(VERSION 3.22)
project(own_model LANGUAGES CXX)

find_package(shardwise 0.1 REQUIRED)
add_executable(own_model own_model.cpp)
target_link_libraries(own_model PRIVATE shardwise::shardwise)
