from kcoral_jupyter.client.cancellation import Action, Cancellation
from kcoral_jupyter.display import notices


def actions(stopper, presses=(), silent_from=99):
    found = {}
    for tick in range(100):
        now = tick / 10
        if now in presses:
            stopper.press()
        if action := stopper.step(now, max(now - silent_from, 0), is_running=True):
            found[now] = action
        if action is Action.GIVE_UP:
            break
    return found


def test_an_impatient_second_press_does_not_kill():
    assert actions(Cancellation(), [0, 1]) == {
        0: Action.INTERRUPT,
        1: Action.INTERRUPT,
        2: Action.OFFER_KILL,
    }


def test_a_press_after_the_offer_kills():
    assert actions(Cancellation(), [0, 5]) == {
        0: Action.INTERRUPT,
        2: Action.OFFER_KILL,
        5: Action.INTERRUPT,
        6: Action.KILL,
    }


def test_a_timeout_interrupts_and_then_kills():
    stopper = Cancellation()
    stopper.set_timeout(2, now=0)
    assert actions(stopper) == {2: Action.INTERRUPT, 5: Action.KILL}


def test_silence_alone_ends_nothing():
    assert actions(Cancellation(), silent_from=0) == {}
    assert actions(Cancellation(), [4], silent_from=0) == {4: Action.INTERRUPT, 4.1: Action.GIVE_UP}


def test_a_timeout_stands_still_until_both_the_gpu_and_the_packages_are_there():
    stopper = Cancellation()
    stopper.set_timeout(2, now=0)
    stopper.set_waiting(True, now=0.5)
    stopper.note_output(notices.installing("torch").content("line"), now=1)
    stopper.set_waiting(False, now=2)
    stopper.note_output(notices.quiet("Another notice").content("other"), now=3)
    assert actions(stopper) == {}
    stopper.note_output(notices.NOTHING.content("line"), now=4)
    assert actions(stopper) == {5.5: Action.INTERRUPT, 8.5: Action.KILL}
