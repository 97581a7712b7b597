# A scripted station for the `command` backend. $0 is the station's name, and stdin is its brief.
brief=$(cat)
task=${brief#*, task }
task=${task%%:*}
printf '%s\n' "$brief" > "$HOME/$0.$task.brief"

if [ -n "$BLOCK_STATIONS" ]; then
  case $0/$task in
    build/killed-in-build | review/killed-in-review)
      echo "Written before SIGKILL." > "uncommitted-$0.txt"
      touch "$HOME/$task.blocked"
      exec sleep 60;;
  esac
fi

print_verdict() {
  printf '```json\n{"verdict": "%s", "summary": "Reviewed.", "findings": [%s]}\n```\n' "$1" "$2"
}

case $0 in
  build)
    case $task/$brief in
      stuck/*REMOVE_BUG*) echo fixed > "$task.txt";;
      stuck/*) echo BUG > "$task.txt";;
      shipped/*"Rename the value"*) echo renamed > "$task.txt";;
      *) echo "$task" > "$task.txt";;
    esac
    case $task in
      shipped | at-gate) echo "test -f $task.txt" > "tests/test_$task.sh";;
    esac
    echo "Wrote $task.txt.";;
  review | verify)
    if [ "$task" = shipped ] && ! grep -q renamed shipped.txt; then
      print_verdict fail '{"severity": "blocking", "message": "Rename the value", "path": "shipped.txt", "line": 1}'
    else
      print_verdict pass
    fi;;
  ship) echo "Add $task.txt";;
esac
