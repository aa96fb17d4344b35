#!/usr/bin/env bash
# The two programs behind steps.mk. Each runs a command, and exits with its status.
#
#   steps.sh step LABEL COMMAND...     keeps its output in a log, and shows that it is alive
#   steps.sh verdict GOALS COMMAND...  runs make, and then says how its steps went
set -u

duration() {
  if ((SECONDS < 60)); then echo "$SECONDS s"; else echo "$((SECONDS / 60)) min $((SECONDS % 60)) s"; fi
}

file_name() {
  local name=${1//[^[:alnum:]]/-}
  echo "${name:0:100}"
}

# In the background, because a shell can pass a signal on only while it waits for such a command.
start() {
  (trap - INT QUIT && exec env "$@") <&0 &
  child=$!
  trap 'kill "$child" 2>/dev/null; wait "$child"; exit 143' TERM
  trap 'wait "$child"; exit 130' INT
}

# Until its input closes. pytest's lines end in the share of the tests that it has run.
pulse() {
  local share
  while read -r -t "${STEP_PULSE_SECONDS:-30}"; (($? > 128)); do
    share=$(grep -aEo '\[ *[0-9]+%\]' "$log" | tail -n 1 | tr -d '[] ')
    echo "  ... $label: $(duration)${share:+, $share}"
  done
}

step() {
  local status
  label=$1 log=$STEP_LOGS/$(file_name "$1").log
  shift
  mkdir -p "$STEP_LOGS" && : >"$log" || exit
  echo "$label"
  # A make that the command starts is none of this one's.
  start -u STEP_LOGS "$@" </dev/null >>"$log" 2>&1
  wait "$child" 9> >(pulse)
  status=$?
  if ((status)); then
    echo "  FAILED: $label. Its output is in ${log#"$PWD"/}"
    { echo "==== $label: exit status $status ===="; echo "$*"; cat "$log"; echo; } >"$log.failure"
    echo "$label" >>"$STEP_LOGS/failed"
  else
    if grep -aq 'warning: ' "$log"; then echo "  $label: there are warnings in ${log#"$PWD"/}"; fi
    # The counts of a test program, as it gave them.
    grep -aE '[0-9]+ (passed|skipped)' "$log" | tail -n 1 >>"$STEP_LOGS/counts"
  fi
  exit "$status"
}

verdict() {
  local goals=$1 status failed
  shift
  export STEP_LOGS=$PWD/build/logs/$(file_name "$goals")
  rm -rf "$STEP_LOGS"
  start "$@"
  wait "$child"
  status=$?
  # Not sooner, because steps that ran beside these would have printed over them.
  cat "$STEP_LOGS/counts" "$STEP_LOGS"/*.failure 2>/dev/null
  if ((status)); then
    failed=$(paste -s -d ';' "$STEP_LOGS/failed" 2>/dev/null)
    echo "make $goals: FAILED after $(duration)${failed:+, in: ${failed//;/; }}"
  else
    echo "make $goals: succeeded in $(duration)"
  fi
  exit "$status"
}

"$@"
