complete -c rucx-run -n __fish_is_first_arg -s h -l help -d 'Print help'
complete -c rucx-run -xa '(__fish_complete_subcommand)'
