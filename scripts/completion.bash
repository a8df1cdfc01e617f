#!/bin/bash
# Bash completion for tpd. The commands and flags are those that the program's own help lists.

_tpd() {
    local program=$1 word=$2 before=$3 words
    if ((COMP_CWORD == 1)); then
        words="$("$program" --help 2>/dev/null | sed -n 's/^  \([a-z]*\) .*/\1/p') --help --version"
    elif [[ $word == -* && $before != = ]]; then
        words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -n 's/^  \(--[a-z-]*\) .*/\1/p')
    fi
    # With no match, the shell offers the names of files.
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _tpd tpd
