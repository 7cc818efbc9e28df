"""A real Jupyter kernel trains, is interrupted, and goes on."""

from pathlib import Path

from jupyter_client.manager import start_new_kernel


def test_a_notebooks_stop_button_saves_the_run_and_the_next_cell_resumes_it(config_file):
    kernel, client = start_new_kernel()
    printed = []

    def stop_at_the_first_step(message):
        printed.append(message["content"].get("text", ""))
        if "the first step" in printed[-1]:
            kernel.interrupt_kernel()

    try:
        cell = f"""
import shardwise
first = lambda log: log["step"] == 1 and print("the first step", flush=True)
shardwise.train({config_file!r}, {{"max_steps": 1000000, "save_steps": 0}}, ranks=2, on_log=first)
"""
        reply = client.execute_interactive(cell, output_hook=stop_at_the_first_step, timeout=120)
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        (checkpoint,) = Path("out").glob("checkpoint-*")
        steps = int(checkpoint.name.split("-")[1]) + 1
        cell = f"""print("reached", shardwise.train({config_file!r}, {{"max_steps": {steps}}}).step)"""
        client.execute_interactive(cell, output_hook=stop_at_the_first_step, timeout=120)
        assert "resuming" in "".join(printed)
        assert f"reached {steps}" in "".join(printed)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
