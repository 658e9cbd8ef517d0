"""What `sgang zoo` does with any CMake project."""

import json

from harness.paths import BUILD

PROJECT = """cmake_minimum_required(VERSION 3.20)
project(tiny NONE)
add_custom_target(tiny ALL "${CMAKE_COMMAND}" -E echo "${CMAKE_BUILD_TYPE} ${CMAKE_PREFIX_PATH}"
                  > tiny.so)
"""


def test_build_prints_only_the_libraries_and_list_finds_them(workspace):
    workspace.write_program("my zoo/CMakeLists.txt", PROJECT)
    workspace.write_program("venv/lib/other.so", "")
    library = workspace.path / "my zoo/build/tiny.so"
    result = workspace.run("sgang", "zoo", "build", "--image=elasticdl:mnist", "my zoo")
    assert result.out == f"{library}\n"
    assert "no image is made" in result.err
    assert library.read_text() == f"Release {BUILD.resolve()}\n"

    built_in = [{"name": name, "path": None} for name in ("mlp", "cnn", "bert")]
    for directory in ("my zoo", "."):
        listed = json.loads(workspace.run("sgang", "zoo", "list", directory, "--json").out)
        assert listed == [*built_in, {"name": "tiny", "path": str(library)}]


def test_build_says_what_is_missing_or_has_failed(workspace):
    assert "`sgang zoo init`" in workspace.run("sgang", "zoo", "build", status=2).err
    workspace.write_program("CMakeLists.txt", 'message(FATAL_ERROR "broken")')
    failure = workspace.run("sgang", "zoo", "build", status=1).err
    assert "broken" in failure
    assert "cmake exited with status 1" in failure
