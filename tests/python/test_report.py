"""The page that `shardwise report` writes, in headless Chromium."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

NAME = "<img src=x onerror=document.body.remove()> &amp; <b>"


@pytest.mark.skipif(shutil.which("chromium") is None, reason="there is no Chromium")
def test_the_page_draws_every_run_without_a_network_and_keeps_names_as_text(cli, config_file):
    cli("train", config_file, "--output_dir", f"runs/{NAME}", "--data.eval_fraction", "0.1")
    Path("runs/long").mkdir()
    Path("runs/long/resolved_config.json").write_text(json.dumps({"note": "</script><!--"}))
    lines = [
        {"step": step, "loss": None if step == 5 else 3.0, "grad_norm": 99 if step == 777 else 1}
        for step in range(1, 100_001)
    ]
    Path("runs/long/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    cli("report", "runs", "--output", "report.html")

    # Any host name fails to resolve.
    browser = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--user-data-dir=profile",
    ]
    page = subprocess.check_output(
        [*browser, "--dump-dom", Path("report.html").resolve().as_uri()], text=True, timeout=120
    )
    data = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    body = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    titles = [
        "Training loss",
        "Evaluation loss",
        "Learning rate",
        "Gradient norm",
        "Tokens a second",
        "Memory of a rank, by its plan",
    ]
    assert re.findall("<h2>(.*?)</h2>", body) == [*titles, "Settings that differ"]
    assert body.count('class="trace scatter') == 7 and body.count('class="trace bars') == 1
    assert html.escape(NAME) in body and "<img" not in body and "&lt;/script&gt;" in body

    curves = data["runs"][1]["curves"]
    assert len(curves["loss"]["y"]) <= 800 and set(curves["loss"]["y"]) == {3.0} and max(curves["grad_norm"]["y"]) == 99
