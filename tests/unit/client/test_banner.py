from types import SimpleNamespace

from kcoral_jupyter.client.banner import LiveBanner
from kcoral_jupyter.display.status import Facts, Link
from kcoral_jupyter.link.environment import Environment
from kcoral_jupyter.link.packets import Gauge, Usage, Welcome


def usage(busy):
    return Usage([Gauge("GPU 0: <H100>", 20 << 30, 80 << 30, busy)], 0, "box")


def shown():
    updates = []
    page = SimpleNamespace(has_page=True, notify=id, pin=lambda: updates.append)
    banner = LiveBanner()
    banner.show(Facts("tcp://box:1", Welcome("id"), Environment("3.12", {}), usage(0), 0, ""), page)
    return banner, updates


def test_gpus_are_read_only_during_and_just_after_a_long_cell():
    banner, _ = shown()
    running = {*range(3, 4), *range(10, 16)}
    assert [now for now in range(30) if banner.wants_usage(now in running, now)] == [12, 14, 16]


def test_only_a_change_is_sent_and_an_old_reading_is_not_shown():
    banner, updates = shown()
    for busy in (0, 93, 93):
        banner.set_usage(usage(busy))
        banner.set_link(Link.CONNECTED)
    banner.set_link(Link.SAVED)
    busy, saved = (each.content["data"] for each in updates)
    assert "20.0 GiB of 80.0 GiB in use, 93% busy" in busy["text/plain"]
    assert "93.0%" in busy["text/html"] and "&lt;H100&gt;" in busy["text/html"]
    assert "Saved" in saved["text/plain"] and "busy" not in saved["text/plain"]
