#!/usr/bin/env bash
# with-service.sh COMMAND...
# Runs one node's part of a job beside a service that Prometheus can find. Slurm ends whatever a step leaves behind,
# so the service is stopped here, where it has time to report how the job ended.
set -uo pipefail

export MEMWATCH_DIR=${MEMWATCH_DIR:-${XDG_STATE_HOME:-$HOME/.local/state}/memwatch}
export MEMWATCH_NODE=${MEMWATCH_NODE:-$(uname -n)} MEMWATCH_SERVE=0
# A free port on every interface. Only /metrics and /healthz are open without the token.
export MEMWATCH_LISTEN=${MEMWATCH_LISTEN:-0.0.0.0:0}
target=$MEMWATCH_DIR/targets/$MEMWATCH_NODE.json
published=${PROMETHEUS_TARGETS:?}/${SLURM_JOB_ID:?}-$MEMWATCH_NODE.json

# Another job of yours on this node may own the service. Then its address is published, and ours follows when it ends.
keep_service() {
  local service='' round=0 wanted=1
  trap 'wanted=' TERM
  while [[ $wanted ]]; do
    if ((round++ % 15 == 0)) && ! kill -0 "$service" 2>/dev/null; then
      memwatch serve &>"$log" &
      service=$!
    fi
    # MEMWATCH_DIR is private, so Prometheus gets a copy.
    if [[ -e $target ]] && ! cmp -s "$target" "$published"; then
      install -m 644 "$target" "$published"
    fi
    sleep 1
  done
  kill "$service" 2>/dev/null
  while kill -0 "$service" 2>/dev/null; do wait "$service"; done
  [[ -e $published ]] || cat "$log" >&2
  rm -f "$published" "$log"
}

log=$(mktemp)
keep_service &
keeper=$!

trap : TERM # Slurm signals every process of the step, and this one must stay to clean up
"$@"
status=$?

kill "$keeper" 2>/dev/null
wait "$keeper"
exit "$status"
