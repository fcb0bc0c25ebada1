"""Every change that we make to the user's process, with its reason, and the way back.

Code that hooks into the shell, into Python or into a library names a `Patch`, and makes the change
through a `Patches`. So this page is the whole list, and `%unload_ext` can undo all of it:

    patches.of(shell).replace(Patch.TRACEBACKS, shell, "showtraceback", ours)
    patches.of(shell).undo()

A worker makes most of these patches too, and more of its own in `kcoral_jupyter.worker`. It never
undoes them, since it is our process. We register nothing with `copyreg`, so the user's own pickles
are as without us.

Two changes cannot be undone:

- Python has no way to remove an audit hook. That of `files.access_hook` stays, and tells nobody.
- A TensorBoard writer that has travelled keeps the log that `values.libraries.event_writers` gave
  it in place of its thread. It goes on working.

Only the main thread undoes patches. Another thread may add one, as it imports a library.
"""

import enum
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patch(enum.Enum):
    """A change to the process. Its value says what is changed, and why."""

    # The shell
    MAGICS = "The magics, `%config KCoral`, and the input transformer for `# @kcoral`."
    LOCAL_CELLS = (
        "An AST transformer, three event handlers, `user_expressions` and a listener for file "
        "access, to fetch what a local cell reads before it runs."
    )
    CLASS_DECORATORS = "An AST transformer, to record the decorators of a class statement."
    TRACEBACKS = "`showtraceback` and its display, to leave out our frames and to add hints."
    AUTOMAGIC = "A prefilter checker, so that a variable on the worker is not taken for a magic."
    COMPLETION = "A completion matcher and `do_inspect`, to ask the worker about its values."
    SPYDER_VIEW = "Spyder's copy of the namespace, to show which values are on the worker."
    COMMS = "The kernel's handler of `comm_open`, to pass widgets' messages to the worker."
    INTERRUPTS = (
        "The kernel's `pre_handler_hook` and an AST transformer, so that Stop raises only in a "
        "cell, and not in the kernel's work around the cell."
    )

    # Python
    BUILD_CLASS = "`builtins.__build_class__`, to record the body of a class statement."
    IMPORTS = (
        "A finder in `sys.meta_path`, to fetch a module's files before its import, and to apply "
        "the settings that wait for it afterwards."
    )
    STAT = "`os.stat`, `lstat` and `access`, which raise no audit event, to fetch a file first."
    WINDOWS_JOIN = "`ntpath.join`, to learn which strings with a backslash are paths."

    # Libraries
    LIGHTNING_PATHS = "`ModelCheckpoint.load_state_dict`, to translate the other side's paths."
    TRITON_EDITS = "A launch hook on each kernel, to compile it again when a helper is redefined."
    WANDB_RUN = "`wandb.run`, `wandb.log` and the like, to stand for the other side's run."

    # Libraries, on a worker only
    MLFLOW_STORES = "MLflow's stores, to translate paths and to refuse the notebook's `localhost`."
    MLFLOW_EXIT = "An exit handler, so that a worker's end does not end the notebook's run."
    TORCH_LOAD_MPS = "A deserializer of torch's, to load a file that was saved from a Mac's GPU."


class Patches:
    """Patches that have been made, and are undone together."""

    def __init__(self) -> None:
        self._made: list[tuple[Patch, Callable[[], object]]] = []

    def __contains__(self, patch: Patch) -> bool:
        return any(made is patch for made, _ in self._made)

    def add(self, patch: Patch, undo: Callable[[], object]) -> None:
        """Record a patch that the caller makes itself, with the function that undoes it."""
        self._made.append((patch, undo))

    def replace(self, patch: Patch, owner: object, name: str, new: object) -> None:
        """Set an attribute of a module, a class or an instance."""
        old = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not new:
                return  # Another package has patched over ours, and must not lose its own.
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        setattr(owner, name, new)
        self.add(patch, undo)

    def insert(self, patch: Patch, owner: object, name: str, hook: object, *, first: bool) -> None:
        """Put a hook first or last in a list that is an attribute of `owner`."""

        def undo() -> None:
            hooks = getattr(owner, name)  # Others may have assigned a new list since.
            if hook in hooks:
                hooks.remove(hook)

        hooks = getattr(owner, name)
        hooks.insert(0 if first else len(hooks), hook)
        self.add(patch, undo)

    def listen(self, patch: Patch, events: Any, event: str, handler: object) -> None:
        """Register a handler for one of a shell's `events`."""
        events.register(event, handler)
        self.add(patch, lambda: events.unregister(event, handler))

    def undo(self) -> None:
        """Undo all of the patches, the latest first."""
        while self._made:
            _, undo = self._made.pop()
            undo()


of_process = Patches()
"""The patches that all shells share, which stay until the last has unloaded the extension."""
_of_shells: dict[Any, Patches] = {}


def of(shell: Any) -> Patches:
    """Return the patches that serve one shell."""
    return _of_shells.setdefault(shell, Patches())
