#!/bin/sh
# Runs the supervisor under the image's own Python. The arguments are the user's command.
library=${0%/trainer_sidecar/supervisor/start.sh}

case $1 in
  */*) beside=${1%/*}/python3 ;;
  *) beside= ;;
esac

for python in "$beside" python3 python; do
  if command -v "$python" >/dev/null 2>&1; then
    exec "$python" -I -S -c '
import sys
if sys.version_info < (3, 10):
    sys.exit("rtj: the image has Python %d.%d, and 3.10 or newer is needed" % sys.version_info[:2])
sys.path.insert(0, sys.argv.pop(1))
from trainer_sidecar.supervisor.main import main
main()' "$library" "$@"
  fi
done

echo "rtj: the image has no python3 or python on its PATH" >&2
exit 127
