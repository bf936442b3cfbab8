#!/bin/sh
# Stands in for a C compiler and an archiver in type checks: it leaves each output empty.
for argument; do
    case $argument in
        -Fo*) : > "${argument#-Fo}" ;;
        -out:*) : > "${argument#-out:}" ;;
        /*.o | /*.a) : > "$argument" ;;
    esac
done
