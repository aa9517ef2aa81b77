find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
target_link_libraries(_core PRIVATE tensorferry_objects)
target_compile_options(_core PRIVATE ${TENSORFERRY_WARNINGS})
compile_together(_core)
add_dependencies(_core tensorferry_plugins)
install(TARGETS _core LIBRARY DESTINATION tensorferry)
