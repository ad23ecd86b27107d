#!/bin/bash
# Photographs the dashboard just after a node has failed in a synthetic workload.
# Usage: dashboard.sh OUT.png, with keelrack and chromium on PATH.
set -eu
journal=$(mktemp -d)/synthetic.jsonl
keelrack simulate --racks 32 --days 4 --journal "$journal" >/dev/null
coproc SERVER { exec keelrack replay "$journal" --serve --port 0 --since 2026-01-04T03:31:45Z 2>&1; }
trap 'kill "$SERVER_PID"; rm -r "${journal%/*}"' EXIT
address=$(grep --max-count 1 --only-matching 'http://.*' <&"${SERVER[0]}")
chromium --headless --no-sandbox --blink-settings=preferredColorScheme=0 --window-size=1400,850 \
    --hide-scrollbars --virtual-time-budget=10000 --screenshot="$1" "$address" 2>/dev/null
