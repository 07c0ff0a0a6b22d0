# cmake -S . -B build -DCMAKE_PREFIX_PATH=<LibTorch> -DMIRGEMM_DIR=<the mirgemm package>

cmake_minimum_required(VERSION 3.24)
project(generate LANGUAGES CXX)

find_package(Torch REQUIRED)

set(MIRGEMM_DIR "" CACHE PATH "The folder of the mirgemm package")
if(NOT EXISTS "${MIRGEMM_DIR}/_C.abi3.so")
  message(FATAL_ERROR "Set MIRGEMM_DIR to the folder of the mirgemm package, which has _C.abi3.so")
endif()

add_executable(generate generate.cpp)
target_compile_features(generate PRIVATE cxx_std_20)
target_link_directories(generate PRIVATE "${MIRGEMM_DIR}")
# The library registers its operators as it loads. The program names none of its symbols, so a
# linker that drops unused libraries has to be told to keep this one.
target_link_libraries(
  generate PRIVATE ${TORCH_LIBRARIES} -Wl,--push-state,--no-as-needed -l:_C.abi3.so -Wl,--pop-state)
# The linker checks LibTorch against the toolkit's NCCL, which may be older than the one it loads.
target_link_options(generate PRIVATE LINKER:--allow-shlib-undefined)
