# The folder that `./dev gpu-check` runs. Sourced after portable.sh.
# shellcheck shell=bash disable=SC2154

gpu_archive=build/gpu-check.tar.xz

# The portable tree with the program that checks the kernels, a Slurm for the sandbox, and pytest.
pack_gpu_check() {
  install_packages "${build_packages[@]}" "${sandbox_packages[@]}" procps xz-utils
  install_python_tools
  configure_portable
  cmake --build build/portable --parallel "$(nproc)" --target programs gpu-check
  local folder=$PWD/build/portable/gpu-check
  rm -rf "$folder"
  cmake --install build/portable --component main --strip --prefix "$folder/sgang" >/dev/null
  install -D --strip build/portable/tests/gpu/gpu-check "$folder/sgang/tests/gpu/gpu-check"
  python3 -B tools/bundle.py "$folder/sgang" "$toolchain" "$pmix"
  python3 -B tools/pack_slurm.py "$folder/slurm" "$toolchain/bin/patchelf"
  grep -E '^(pytest|safetensors)=' tests/requirements.txt |
    xargs "$venv/bin/pip" install --quiet --no-compile --target "$folder/python"
  tar --create --use-compress-program='xz -1 --threads=0' --file "$gpu_archive" --directory "$folder" .
  local mebibytes=$(($(stat --format=%s "$gpu_archive") >> 20))
  echo "$gpu_archive: $mebibytes MiB"
  ((mebibytes < 64))
}

# Where the archive is, this needs only tar, xz and Python.
gpu_check() {
  if [[ ${1:-} == --pack ]]; then
    pack_gpu_check
    return
  fi
  [[ -f $gpu_archive ]] || pack_gpu_check
  rm -rf build/gpu-check
  mkdir build/gpu-check
  tar --extract --no-same-owner --file "$gpu_archive" --directory build/gpu-check
  python3 -B tests/gpu/stages.py build/gpu-check "$@"
}
