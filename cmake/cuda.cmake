# Builds the CUDA half if it is wanted, and says in `cuda_build` what happened and why.
# It is a project of its own, built in a child process, so that nothing that a broken nvcc does can
# fail this one.
function(build_cuda_half)
  set(choice "$ENV{LIGHTSPLAT_CUDA}")
  if(NOT choice MATCHES "^[01]?$")
    message(FATAL_ERROR "LIGHTSPLAT_CUDA is '${choice}'. Set it to 1 or 0, or leave it unset.")
  endif()
  if(choice STREQUAL "0")
    set(cuda_build "not built, as LIGHTSPLAT_CUDA was 0" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listed RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  set(architectures "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${listed}")
    string(REPLACE "." "" architectures "${architectures}")
    list(REMOVE_DUPLICATES architectures)
  endif()
  if(choice)
    set(reason "LIGHTSPLAT_CUDA was 1")
  elseif(architectures)
    set(reason "a GPU and a working nvcc were found")
  else()
    set(cuda_build "not built, as no GPU was found" PARENT_SCOPE)
    return()
  endif()
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(architectures "$ENV{CUDAARCHS}")
  elseif(NOT architectures)
    set(architectures 80 90)
  endif()

  set(folder "${CMAKE_BINARY_DIR}/cuda")
  list(JOIN architectures ", sm_" listed)
  message(STATUS "Compiling the CUDA kernels for sm_${listed}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_SOURCE_DIR}/csrc/cuda" -B "${folder}"
            -G "${CMAKE_GENERATOR}" "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
            -DCMAKE_BUILD_TYPE=Release "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
            "-DPython_EXECUTABLE=${Python_EXECUTABLE}" "-DCMAKE_CUDA_ARCHITECTURES=${architectures}"
            "-DLIGHTSPLAT_WERROR=${LIGHTSPLAT_WERROR}" "-DCHECKED=$ENV{LIGHTSPLAT_CUDA_CHECKED}"
    RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(status EQUAL 0)
    cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
    execute_process(COMMAND "${CMAKE_COMMAND}" --build "${folder}" --parallel ${cores}
                    RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  file(WRITE "${CMAKE_BINARY_DIR}/cuda.log" "${log}")

  if(status EQUAL 0)
    file(GLOB module "${folder}/_core_cuda*")
    install(PROGRAMS ${module} DESTINATION lightsplat/_native)
    if("$ENV{LIGHTSPLAT_CUDA_CHECKED}")
      string(APPEND listed " with every index checked")
    endif()
    set(cuda_build "built for sm_${listed}, as ${reason}" PARENT_SCOPE)
  elseif(choice)
    message(FATAL_ERROR "${log}\nThe CUDA kernels did not compile. Put a working nvcc on the PATH "
                        "or name it in CUDACXX, or leave LIGHTSPLAT_CUDA unset.")
  else()
    set(cuda_build "not built, as a GPU was found but no working nvcc (LIGHTSPLAT_CUDA=1 shows why)"
        PARENT_SCOPE)
  endif()
endfunction()
