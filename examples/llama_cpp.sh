#!/usr/bin/env bash
# kvsift picks what to repeat, and a llama.cpp server answers.
# usage: llama_cpp.sh FILE QUESTION MODEL [URL]
set -euo pipefail
kvsift repeat "$1" "$2" --model "$3" --format messages |
  { echo '{"temperature": 0, "max_tokens": 32, "messages":'; cat; echo '}'; } |
  curl --silent --show-error --fail-with-body --header 'Content-Type: application/json' \
    --data-binary @- "${4:-http://127.0.0.1:8080}/v1/chat/completions"
