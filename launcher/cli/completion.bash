# Completion for sgang. Commands, options and templates come from sgang's own help.
# shellcheck shell=bash

_sgang_job_names() {
  local path
  for path in "${SGANG_HOME:-$HOME/.sgang}"/{jobs,arrays}/*/; do
    path=${path%/}
    [[ -d $path ]] && echo "${path##*/}"
  done
}

_sgang_subcommands() {
  "$@" --help 2>/dev/null | sed -n '/^S[Uu][Bb][Cc]/,/^$/s/^  \([a-z][a-z-]*\) .*/\1/p'
}

_sgang() {
  local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} choices
  local command=("${COMP_WORDS[@]:0:2}")
  [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}
  [[ $word == = ]] && word=
  [[ ${command[1]} == submit && ${COMP_WORDS[2]-} != *[-./]* ]] && ((COMP_CWORD > 2)) &&
    command+=("${COMP_WORDS[2]}")
  [[ ${command[1]} =~ ^(checkpoint|data|top|zoo)$ ]] && ((COMP_CWORD > 2)) && command+=("${COMP_WORDS[2]}")

  if ((COMP_CWORD == 1)); then
    choices=$(_sgang_subcommands "$1")
  elif [[ $before == --framework ]]; then
    choices='pytorch tensorflow deepspeed horovod mpi lightning jax'
  elif [[ $word == -* ]]; then
    choices=$("${command[@]}" --help 2>/dev/null | grep -E '^ +-' | grep -oE -- '--[a-z][a-z_-]*')
  elif ((COMP_CWORD == 2)); then
    case ${command[1]} in
      checkpoint | data | top | zoo) choices=$(_sgang_subcommands "${command[@]}") ;;
      new) choices=$("$1" new | sed '1d; s/ .*//') ;;
      get | logs | logviewer | attach | cancel | delete | suspend | resume | scale) choices=$(_sgang_job_names) ;;
    esac
  fi
  mapfile -t COMPREPLY < <(compgen -W "${choices-}" -- "$word")
}

complete -o default -F _sgang sgang
