#!/usr/bin/env bash
# Train a table of tasks by algorithms, and report it. Run it again to go on after an interruption.
# usage: reproduce.sh PYTHON OUT 'TASK ...' 'ALGO ...' 'SEED ...' [OVERRIDE ...]
set -u
python=$1 out=$2 tasks=${3// /,} algos=$4 seeds=${5// /,}
shift 5

status=0
for algo in $algos; do
    if [ "$algo" = dt ]; then
        # Published runs read whole episodes. One seed at a time, because the batches take gigabytes each.
        own=("seed=$seeds")
    else
        own=("seeds=[$seeds]" data.qlearning_dataset=true)
    fi
    "$python" -m rlpipe.train -m "task=$tasks" "algo=$algo" "${own[@]}" "out=$out" "$@" || status=$?
    if [ "$status" -gt 1 ]; then exit "$status"; fi # interrupted; a failed run only costs its own cell
done
"$python" -m rlpipe.report "$out" --html "$out/report.html" --markdown "$out/report.md" \
    --csv "$out/report.csv" --latex "$out/report.tex" || exit
exit "$status"
