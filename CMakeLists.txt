cmake_minimum_required(VERSION 3.26)
project(jaxops LANGUAGES CXX)

# sm_80 code also runs on sm_86 and sm_89. A later card without code of its own compiles the PTX.
set(targets 80-real 90)
if("$ENV{JAXOPS_ARCH}" STREQUAL "all")
  list(APPEND targets 100-real 120-real)
elseif("$ENV{JAXOPS_ARCH}" MATCHES "^([89][0-9]|[1-9][0-9][0-9])(-virtual)?$")
  string(REGEX REPLACE "^[0-9]+$" "\\0-real" targets "$ENV{JAXOPS_ARCH}")
elseif(NOT "$ENV{JAXOPS_ARCH}" STREQUAL "")
  message(FATAL_ERROR "JAXOPS_ARCH must be 'all', or one compute capability from 80 on without its "
    "dot, such as 86 for 8.6, but got '$ENV{JAXOPS_ARCH}'.")
else()
  # This machine's Blackwell cards get the code of their generation.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE cards ERROR_QUIET)
  foreach(generation 10 11 12)
    if(cards MATCHES "(^|\n)${generation}[.]")
      list(APPEND targets ${generation}0-real)
    endif()
  endforeach()
endif()
# A value from the command line wins, but not the one that an earlier run left in the cache.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES OR JAXOPS_CHOSE_TARGETS)
  set(CMAKE_CUDA_ARCHITECTURES ${targets})
  set(JAXOPS_CHOSE_TARGETS ON CACHE INTERNAL "")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)

# Sets `variable` to the folder of a Python package in the build environment, or to nothing.
function(find_python_package variable package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package} as p; print(list(p.__path__)[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nanobind_folder nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_folder}/cmake")
find_python_package(jaxlib_folder jaxlib)
find_python_package(toolkit_folder nvidia.cu13)
if(EXISTS "${toolkit_folder}/bin/nvcc" AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${toolkit_folder}/bin/nvcc")
  string(APPEND CMAKE_CUDA_FLAGS " -L${toolkit_folder}/lib")
endif()
string(APPEND CMAKE_CUDA_FLAGS " -isystem \"${PROJECT_SOURCE_DIR}/cuda/common/glibc\"")
enable_language(CUDA)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cc cuda/*.cu)
set(hopper_sources ${sources})
list(FILTER hopper_sources INCLUDE REGEX "_sm90a[.]cu$")
list(FILTER sources EXCLUDE REGEX "_sm90a[.]cu$")

include_directories(cuda)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

nanobind_add_module(_cuda BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_cuda SYSTEM PRIVATE
  "${jaxlib_folder}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)

foreach(entry IN LISTS CMAKE_CUDA_ARCHITECTURES)
  string(REGEX MATCH "^[0-9]+" number "${entry}")
  if(NOT entry MATCHES "-virtual$")
    list(APPEND cubins ${number})
    list(APPEND architectures "sm_${number}")
  endif()
  if(NOT entry MATCHES "-real$")
    list(APPEND ptx ${number})
    list(APPEND architectures "PTX for sm_${number} and later")
  endif()
endforeach()

# wgmma exists on sm_90a alone, whose code runs on no other GPU. Handlers read JAXOPS_SM90A.
set(has_hopper false)
if(90 IN_LIST cubins)
  set(has_hopper true)
  add_library(hopper OBJECT ${hopper_sources})
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(_cuda PRIVATE hopper)
endif()
target_compile_definitions(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:JAXOPS_SM90A=${has_hopper}>)

list(JOIN architectures ", " architectures)
list(JOIN cubins "," cubins)
list(JOIN ptx "," ptx)
set_property(SOURCE cuda/module.cc PROPERTY COMPILE_DEFINITIONS
  "JAXOPS_ARCHITECTURES=\"${architectures}\"" "JAXOPS_CUBINS=${cubins}" "JAXOPS_PTX=${ptx}")

# The tokenizer's table of words, which has no CUDA in it.
nanobind_add_module(_word_table BACKEND_MODULE nanobind_backend NOMINSIZE NB_SUPPRESS_WARNINGS
  native/word_table.cc)
target_compile_options(_word_table PRIVATE -Wall -Wextra)

install(TARGETS _cuda _word_table LIBRARY DESTINATION jaxops)
