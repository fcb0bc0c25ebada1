from kcoral_jupyter.link.jupyter import Message
from kcoral_jupyter.link.widgets import Widgets


def note(widgets, kind, comm_id, size):
    data = {"state": {"text": "x" * size}, "buffer_paths": [["image"]]}
    message = Message.new(kind, {"comm_id": comm_id, "target_name": "jupyter.widget", "data": data})
    message.buffers = [bytes(size)]
    widgets.note(message)


def test_only_a_widgets_present_state_counts_against_the_limit():
    widgets = Widgets(limit=50_000)
    for comm_id in "ab":
        note(widgets, "comm_open", comm_id, 10_000)
    for _ in range(10):
        note(widgets, "comm_msg", "b", 10_000)
    assert "a" in widgets and "b" in widgets
    note(widgets, "comm_msg", "b", 20_000)
    assert "a" not in widgets and "b" in widgets
