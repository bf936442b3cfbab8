#!/bin/sh
# Runs calls.c bare, and then while recorders come, are suspended and are killed at random.
# Fails unless the two runs print the same. It needs no more than BusyBox.
#
# The kind `descriptors_awaited` cannot be repaired. Each portable recorder may spoil one such call
# before it has seen any, and must then leave the thread alone.
#
# Usage: compare.sh STACKLOOM CALLS CAPTURE SECONDS [KIND...]
stackloom=$1 calls=$2 capture=$3 seconds=$4
shift 4
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

# Sleeps for up to $1 milliseconds, which is less than 1000.
pause() {
    sleep "$(printf 0.%03d $(($(od -An -N2 -tu2 /dev/urandom) % $1)))"
}

"$calls" 0.02 "$@" >"$folder/bare"
("$calls" "$seconds" "$@" >"$folder/recorded"; : >"$folder/done") &
program=$!
recorders=0
until [ -e "$folder/done" ]; do
    rm -f "$folder/trace.loom"
    "$stackloom" record -q --capture "$capture" --rate 4000 -o "$folder/trace.loom" --pid $program \
        2>>"$folder/errors" &
    recorder=$!
    until [ -s "$folder/trace.loom" ] || ! kill -0 $recorder 2>/dev/null; do sleep 0.01; done
    [ -s "$folder/trace.loom" ] && recorders=$((recorders + 1))
    for signal in STOP CONT STOP CONT $([ $((recorders % 2)) = 0 ] && echo TERM || echo KILL); do
        pause 150
        kill -"$signal" $recorder 2>/dev/null
    done
    wait $recorder 2>/dev/null
done

cat "$folder/recorded"
echo "$recorders recorders"
if [ $recorders = 0 ]; then
    cat "$folder/errors"
    exit 1
fi
spoilt=$(sed -n 's/^descriptors_awaited: \([0-9]*\) spoilt$/\1/p' "$folder/recorded")
if [ "$capture" = portable ] && [ -n "$spoilt" ] && [ "$spoilt" -le $recorders ]; then
    sed -i /^descriptors_awaited/d "$folder/bare" "$folder/recorded"
fi
if ! cmp -s "$folder/bare" "$folder/recorded"; then
    echo "but the bare run gave:"
    cat "$folder/bare"
    exit 1
fi
