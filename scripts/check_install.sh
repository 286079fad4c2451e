#!/usr/bin/env bash
# Install rlpipe from a wheel and from a git URL (the last commit), and train with each outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export RLPIPE_OFFLINE=1 RLPIPE_HOME=$scratch/cache

site() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }

check() {
    "$tools" -m venv --without-pip "$1"
    local python=$scratch/$1/bin/python
    "$tools" -m pip --python "$python" install --quiet --no-deps "$2"
    # Borrow the dependencies, which take gigabytes. A path given this way does not bring the editable install along.
    site "$tools" > "$(site "$python")/dependencies.pth"
    "$python" -m rlpipe.train train.steps=20 eval.episodes=1 eval.video=false "out=$1-run"
    "$scratch/$1/bin/rlpipe" report "$1-run" --html "$1.html" > /dev/null
    "$python" -c "
import rlpipe
assert rlpipe.__file__.startswith('$(site "$python")'), rlpipe.__file__
assert rlpipe.load_policy('$1-run').inputs == {'observation': (17,)}"
}

"$tools" -m build --outdir dist "$checkout" > build.log 2>&1 || { cat build.log; exit 1; }
check wheel dist/*.whl
check git "git+file://$checkout"
echo "rlpipe trains when installed from a wheel and from a git URL"
