# shellcheck shell=bash
# Completion of the kbit command. Commands and options are read from its --help.

# Prints the values of an option, and fails if it takes a path or none.
_kbit_values() {
    case $2 in
    --type) echo nf4 fp4 int8 ;;
    --dtype) echo bf16 f16 f32 ;;
    --block-size) echo 32 64 128 256 512 1024 2048 4096 ;;
    --format) echo nf4 fp4 mxfp4 int4 nvfp4 fp8 int8 ;;
    --backend) echo auto cpu cuda hip xpu ;;
    --against | --merge-lora) return 1 ;;
    --*) [[ $1 == *"  $2 "[A-Z]* ]] ;;
    *) return 1 ;;
    esac
}

_kbit() {
    local program=${1/#\~\//$HOME/} word=$2 option=$3 help words
    # Bash splits --type=nf4 into three words.
    if [[ $option == = ]]; then option=${COMP_WORDS[COMP_CWORD - 2]}; fi
    if [[ $word == = ]]; then word=; fi
    COMPREPLY=()
    if [[ $COMP_CWORD -eq 1 || ${COMP_WORDS[1]} == help ]]; then
        words=$("$program" --help 2>/dev/null | sed -n 's/^  \([a-z-]*\) .*/\1/p')
        if [[ $word == -* ]]; then words='--help --version'; fi
    elif ! help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null); then
        return
    elif words=$(_kbit_values "$help" "$option"); then
        :
    elif [[ $word == -* || $help == "Usage: kbit ${COMP_WORDS[1]} [OPTION]"* ]]; then
        words=$(sed -n 's/^  \(--[a-z0-9-]*\) .*/\1/p' <<<"$help")
    else
        mapfile -t COMPREPLY < <(compgen -f -- "$word")
        return
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o filenames -F _kbit kbit
