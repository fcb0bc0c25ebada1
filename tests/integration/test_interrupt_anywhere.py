"""An interrupt at any function call in a remote cell's request costs no reply and no kernel."""

import pytest

# In the next request, Stop is pressed at the first call of the chosen function. Functions are
# counted in the order in which they first run, so each gets its turn.
TRAP = """
def arm(chosen):
    import signal, sys
    seen, state = set(), []
    def trap(frame, event, _):
        name = frame.f_code.co_name
        if event == "call" and name == "dispatch_shell" and not state:
            state.append("begun")
        elif event == "call" and name == "_publish_status" and len(state) > 1:
            sys.setprofile(None)
            open(marks, "w").write(str(len(seen)))
        elif event == "call" and state:
            state.extend(["ending"] * (name == "post_handler_hook"))
            if frame.f_code not in seen:
                seen.add(frame.f_code)
                if len(seen) == chosen:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGINT)
    sys.setprofile(trap)
"""


@pytest.mark.system
@pytest.mark.parametrize("side", ["", "%%kcoral\n"], ids=["notebook", "worker"])
def test_an_interrupt_at_any_call(notebook, side, tmp_path):
    marks, log = tmp_path / "functions", tmp_path / "log"
    notebook.run(f"marks = {str(marks)!r}\nitems = alias = []\n{TRAP}")
    # One call of C code logs and appends, so that no interrupt can come between the two.
    code = f"%%kcoral\nitems.extend(map(open({str(log)!r}, 'ab', 0).write, [b'.']))"
    notebook.run(code)
    notebook.run(f"{side}arm(0)")
    notebook.run(code)
    notebook.remote("pass")
    functions = int(marks.read_text())
    assert functions > 200
    errors = set()
    for chosen in range(1, functions + 1):
        notebook.run(f"{side}arm({chosen})")
        errors.add(notebook.attempt(code, stop_on_error=False).reply.get("ename"))
        notebook.attempt(f"{side}__import__('sys').setprofile(None)", stop_on_error=False)
    assert errors == {None, "KeyboardInterrupt"}
    answer = f"({len(log.read_text())}, True)"
    check = "len(items), items is alias"
    assert notebook.run(check).result == notebook.remote(check).result == answer
