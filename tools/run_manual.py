"""Runs the `sh` and `python` blocks of the READMEs and the quick start, in order and in one shell, as a reader would.

A block that another page repeats runs once. Blocks that need a card or a large model are marked `text`, and
tests/test_manual.py checks only that their flags parse.
"""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "README.zh-CN.md", "docs/quick-start.md")
PROLOGUE = """
set -ex
server=
stop() { if [ -n "$server" ]; then kill $server; wait $server || true; fi; }
trap stop EXIT
curl() { command curl --fail-with-body --silent --show-error "$@"; }
ready() { until command curl -sf 127.0.0.1:10002/health; do kill -0 $server; sleep 1; done; }
"""


def as_shell(language: str, block: str) -> str:
    if language == "python":
        return f"python <<'END'\n{block}END"
    # The reader leaves the server in a terminal of its own. CI runs the tests itself, after this.
    block = re.sub(r"(?m)^(hetero-moe serve .*)$", r"stop; \1 & server=$!; { set +x; ready; set -x; }", block)
    return re.sub(r"(?m)^make test$", "", block)


def main() -> None:
    found = (
        block for page in PAGES for block in re.findall(r"(?s)```(sh|python)\n(.*?)```", (ROOT / page).read_text())
    )
    blocks = dict.fromkeys((language, re.sub(r"(?m) +# .*$", "", block)) for language, block in found)
    script = "\n".join([PROLOGUE, *(as_shell(*each) for each in blocks)])
    subprocess.run(["bash", "-c", script], cwd=ROOT, stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main()
