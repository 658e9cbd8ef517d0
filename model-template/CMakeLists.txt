cmake_minimum_required(VERSION 3.20)
project(model LANGUAGES CXX)

find_package(sgang REQUIRED)
sgang_add_model(model model.cpp)
