#!/bin/sh
# Runs several tasks at once, each in a sandbox and on a branch of its own, and prints their summaries.
# Usage: parallel.sh TASK...
set -eu
for task; do berth run --detach "$task. Commit your work."; done
berth wait --all
